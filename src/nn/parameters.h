#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "burnish/nn/placement.h"
#include "burnish/nn/shards.h"
#include "burnish/ops/quantized.h"

namespace burnish::nn {

/// Some rows of a parameter that checkpoints hold under a name of their own.
struct Part {
  std::string name;
  int64_t rows = 0;
  std::vector<int64_t> blocks;  // if the rows are several projections, each is cut on its own
  Traits traits;

  /// The rows that a rank of the tensor axis has.
  [[nodiscard]] std::vector<comm::Range> rows_on(const comm::Group& tensor) const;
};

/// Refuses parts that would make absurdly many weights, with the number `before` them.
void require_countable(const std::vector<Part>& parts, int64_t columns, int64_t before = 0);

/// Before the name of a base's tensor, it names an idle copy.
constexpr const char* kIdlePrefix = "idle.";

/// How a parameter is cut along the tensor axis. One that is not is the same on all its ranks, each
/// of which finds a part of its gradient. Experts are dealt out whole, over the expert axis too.
enum class Cut : uint8_t { kNone, kRows, kColumns, kExperts };

inline Cut only(Cut wanted, Cut cut) { return cut == wanted ? cut : Cut::kNone; }

/// This rank's stretch of experts, or of their rows. With `peer`, that of another on the expert
/// axis.
comm::Range own_experts(int64_t total, const comm::Group& experts, const comm::Group& tensor,
                        std::optional<int64_t> peer = {});

/// Parameters of one kind, end to end in one buffer, with their gradients in another. On a mesh,
/// the buffers hold only this rank's stage, its cut of each tensor, and what ZeRO leaves it.
class FlatGroup {
 public:
  FlatGroup() : FlatGroup(comm::Mesh::solo(), 0) {}
  FlatGroup(comm::MeshPtr mesh, int64_t most_zero_stage, bool of_experts = false);

  /// Says whether this pipeline stage has the parameters that are declared from here on.
  void declare_as(Holding holding) { holding_ = holding; }
  /// Likewise, whether they are fixed.
  void declare_fixed(bool fixed) { fixed_ = fixed; }
  [[nodiscard]] Holding holding() const { return holding_; }
  [[nodiscard]] bool declares_fixed() const { return fixed_; }
  /// Declares a parameter made of `parts`: a matrix, or with no `columns` a vector. The result is
  /// kept pointing at the buffers.
  const ops::Weight* add(const std::vector<Part>& parts, int64_t columns = 0,
                         bool transposed = false, Cut cut = Cut::kNone);
  const ops::Weight* add_table(const std::string& name, int64_t rows, int64_t columns,
                               Cut cut = Cut::kNone);
  /// Declares a copy of each of `from`'s parameters that has a tensor among the keys of `names`.
  /// Blocks then compute with the copy. Its tensors get those names, and any others are idle.
  void stand_in_for(FlatGroup& from, const std::map<std::string, std::string>& names);
  /// The names of the tensors that are held together with each.
  [[nodiscard]] std::vector<std::vector<std::string>> parameter_names() const;
  /// A parameter as one process would hold it.
  struct Outline {
    int64_t unit, rows, columns, stacked;
    Cut cut;
  };
  [[nodiscard]] std::vector<Outline> outlines() const;
  /// Ends a unit of ZeRO, and returns its number.
  int64_t end_unit();

  /// Makes zeroed memory for all that was declared. With `exact`, narrow weights keep all bits.
  void allocate(at::ScalarType type, at::Device device, bool exact);
  /// Changes the type that is computed with, and loses no bit.
  void convert(at::ScalarType type);
  /// Exchanges the values that are computed with for a copy that was taken of them.
  void swap_values(Tensor& other);
  /// Makes zeroed gradients of a type, or frees them. Ops add to a gradient only while it exists.
  void set_gradients(std::optional<at::ScalarType> type);
  /// Keys the rounding of bf16 gradients from here on.
  void reseed(uint64_t key);
  /// Completes the sums of an update's gradients over the tensor and pipeline axes.
  void sum_repeated_gradients() const;
  void drop_idle_gradients() const;

  /// A copy of the weights. Unless `exact`, it has only the values that are computed with.
  [[nodiscard]] ops::MasterWeight copy_weights(bool exact) const;

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] const ops::MasterWeight& weights() const { return weights_; }
  [[nodiscard]] const Tensor& grads() const { return grads_; }
  /// The blocks of tensors that this rank computes with.
  [[nodiscard]] const std::vector<NamedTensor>& tensors() const { return tensors_; }
  /// All tensors, as one process would lay them out.
  [[nodiscard]] const std::vector<NamedTensor>& wholes() const { return wholes_; }
  [[nodiscard]] int64_t whole_size() const { return whole_size_; }
  [[nodiscard]] const comm::Mesh& mesh() const { return *mesh_; }
  [[nodiscard]] Shards& shards() const { return *shards_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }

  /// What this rank must square for each gradient to count once in the norm.
  [[nodiscard]] Tensors counted_gradients() const;
  /// Adds the values that are computed with to a hash, to the same effect on any mesh.
  void add_values_to(Hash& hash) const;

 private:
  struct Parameter {
    NamedTensor place;
    ops::Weight weight;
    int64_t unit = 0;
    ops::Weight* shown_in = &weight;  // null once a copy stands in for it
  };
  struct Declaration {
    std::vector<Part> parts;
    int64_t columns;
    bool transposed;
    Cut cut;
    Holding holding;
    int64_t unit;
    Parameter* own = nullptr;
  };

  void point_at_buffers();
  [[nodiscard]] ops::MasterWeight zeros(const at::TensorOptions& options, bool exact) const;
  void make_exact(ops::MasterWeight& weights) const;
  [[nodiscard]] Tensors gradients_where(const std::function<bool(const NamedTensor&)>& test) const;

  comm::MeshPtr mesh_;
  std::unique_ptr<Shards> shards_;
  Placement placement_;
  Holding holding_ = Holding::kOwn;
  bool fixed_ = false;
  std::deque<Parameter> parameters_;
  std::vector<Declaration> declarations_;
  std::vector<NamedTensor> tensors_;
  std::vector<NamedTensor> wholes_;
  int64_t size_ = 0;
  int64_t whole_size_ = 0;
  ops::MasterWeight weights_;
  Tensor grads_;
  ops::Dither dither_;
};

/// A frozen matrix that is held as codes. Each replica has all of it.
struct CodedMatrix {
  std::vector<Part> parts;
  int64_t columns = 0;
  bool transposed = false;  // checkpoints hold its transpose
  bool is_held = true;      // by this pipeline stage
  int64_t unit = 0;
  bool of_experts = false;
  std::optional<ops::QuantizedMatrix> values;
};

/// Refuses a layout that would cut such matrices.
void require_coded_layout(const comm::Layout& layout);

/// All of a model's parameters. Blocks point into it, so it is neither copied nor moved.
struct Parameters {
  FlatGroup matrices;  // in the compute type
  FlatGroup vectors;   // norms and biases: always fp32, never decayed, and too few to shard
  FlatGroup adapters;  // in the compute type. If there are any, nothing else trains.
  FlatGroup experts;   // matrices too, which fewer ranks may repeat
  FlatGroup adapter_vectors;
  /// If set, linear modules and experts are held in `coded`, and not in the groups.
  std::optional<ops::QuantFormat> format;
  std::deque<CodedMatrix> coded;
  /// Parts beside the language model, such as a vision tower. They use only `matrices` and
  /// `vectors`, are never cut or quantised, and shard no more than their optimizer's state.
  std::vector<std::unique_ptr<Parameters>> sides;
  /// What adapters that are more than two factors add, for each token.
  struct {
    int64_t kept = 0;      // elements, for the backward pass
    int64_t repeated = 0;  // weights of the base that it meets twice
  } adapter_extras;
  bool frozen = false;  // Nothing in it trains, be it by an adapter. It says nothing of its sides.

  Parameters() = default;
  explicit Parameters(const comm::MeshPtr& mesh, bool is_side = false)
      : matrices(mesh, is_side ? 1 : 3),
        vectors(mesh, 0),
        adapters(mesh, 1),
        experts(mesh, 3, true),
        adapter_vectors(mesh, 0),
        shared_mesh_(mesh),
        is_side_(is_side) {}
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;
  ~Parameters() = default;

  Parameters& add_side(Holding holding);
  [[nodiscard]] bool is_side() const { return is_side_; }
  /// That blocks are cut over.
  [[nodiscard]] const comm::Mesh& mesh() const;
  [[nodiscard]] bool has_adapters() const { return adapters.whole_size() > 0; }
  [[nodiscard]] bool holds_vectors(const FlatGroup* group) const;
  [[nodiscard]] bool has_experts() const { return experts.whole_size() > 0; }
  [[nodiscard]] std::vector<FlatGroup*> all();
  [[nodiscard]] std::vector<const FlatGroup*> all() const;
  [[nodiscard]] std::vector<FlatGroup*> base() { return base_groups(true); }
  /// The groups that have a unit for each layer.
  [[nodiscard]] std::vector<const FlatGroup*> layered() const {
    return has_experts() ? std::vector{&matrices, &experts} : std::vector{&matrices};
  }
  /// Calls one of Shards' methods for each of those.
  template <class Method, class... Args>
  void for_units(Method method, const Args&... args) const {
    (matrices.shards().*method)(args...);
    if (has_experts()) (experts.shards().*method)(args...);
  }
  int64_t end_unit() {
    experts.end_unit();
    return matrices.end_unit();
  }
  [[nodiscard]] std::vector<FlatGroup*> trainable() {
    if (!has_adapters()) return base_groups(false);
    return adapter_vectors.whole_size() > 0 ? std::vector{&adapters, &adapter_vectors}
                                            : std::vector{&adapters};
  }
  const CodedMatrix* add_coded(std::vector<Part> parts, int64_t columns, bool transposed,
                               bool of_experts = false);
  /// Makes zeroed memory for some groups, in `type` unless they hold vectors.
  void allocate(const std::vector<FlatGroup*>& groups, at::ScalarType type, at::Device device,
                bool exact) const;
  void allocate_coded(at::Device device);
  void declare_as(Holding holding) {
    for (FlatGroup* group : {&matrices, &vectors, &experts}) group->declare_as(holding);
  }
  void reseed(uint64_t key) {
    for (FlatGroup* group : trainable()) group->reseed(key);
  }
  /// Comes after an update's last backward pass. Each rank's shares then hold the whole gradient.
  void finish_gradients() const;
  void require_trainable() const;

 private:
  [[nodiscard]] std::vector<FlatGroup*> base_groups(bool with_frozen);

  comm::MeshPtr shared_mesh_ = comm::Mesh::solo();
  bool is_side_ = false;
};

/// Holds gradients for all that trains, while it lives. Those of vectors are always fp32.
class GradientScope {
 public:
  explicit GradientScope(Parameters& parameters, at::ScalarType type = at::kFloat);
  ~GradientScope();
  GradientScope(const GradientScope&) = delete;
  GradientScope& operator=(const GradientScope&) = delete;

 private:
  std::vector<FlatGroup*> groups_;
};

}  // namespace burnish::nn
