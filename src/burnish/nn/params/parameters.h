#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "burnish/nn/params/placement.h"
#include "burnish/nn/params/zero.h"
#include "burnish/ops/quant/quantized.h"

namespace burnish::nn {

/// Some rows of a parameter that checkpoints hold under a name of their own.
struct ParamSlice {
  std::string name;
  int64_t rows = 0;
  std::vector<int64_t> blocks;  // if the rows are several projections, each is cut on its own
  ParamTraits traits;

  /// The rows that a rank of the tensor axis has.
  [[nodiscard]] std::vector<comm::Range> local_rows(const comm::Group& tensor) const;
};

/// Refuses parts that would make absurdly many weights, with the number `before` them.
void require_sane_size(const std::vector<ParamSlice>& parts, int64_t columns, int64_t before = 0);

/// Before the name of a base's tensor, it names an idle copy.
constexpr const char* kUnusedPrefix = "idle.";

/// How a parameter is cut along the tensor axis. One that is not is the same on all its ranks, each
/// of which finds a part of its gradient. Experts are dealt out whole, over the expert axis too.
enum class Sharding : uint8_t { kReplicated, kColumnParallel, kRowParallel, kExpertParallel };

inline Sharding sharding_if(Sharding wanted, Sharding cut) {
  return cut == wanted ? cut : Sharding::kReplicated;
}

/// This rank's stretch of experts, or of their rows. With `peer`, that of another on the expert
/// axis.
comm::Range local_experts(int64_t total, const comm::Group& experts, const comm::Group& tensor,
                          std::optional<int64_t> peer = {});

/// Parameters of one kind, end to end in one buffer, with their gradients in another. On a mesh,
/// the buffers hold only this rank's stage, its cut of each tensor, and what ZeRO leaves it.
class FlatBuffer {
 public:
  FlatBuffer() : FlatBuffer(comm::Mesh::single_process(), 0) {}
  FlatBuffer(comm::MeshPtr mesh, int64_t most_zero_stage, bool of_experts = false);

  /// Says whether this pipeline stage has the parameters that are declared from here on.
  void set_ownership(StageOwnership holding) { ownership_ = holding; }
  /// Likewise, whether they are fixed.
  void set_frozen(bool fixed) { frozen_ = fixed; }
  [[nodiscard]] StageOwnership ownership() const { return ownership_; }
  [[nodiscard]] bool declares_frozen() const { return frozen_; }
  /// Declares a parameter made of `parts`: a matrix, or with no `columns` a vector. The result is
  /// kept pointing at the buffers.
  const ops::Weight* add(const std::vector<ParamSlice>& parts, int64_t columns = 0,
                         bool transposed = false, Sharding cut = Sharding::kReplicated);
  const ops::Weight* add_embedding(const std::string& name, int64_t rows, int64_t columns,
                                   Sharding cut = Sharding::kReplicated);
  /// Declares a copy of each of `from`'s parameters that has a tensor among the keys of `names`.
  /// Blocks then compute with the copy. Its tensors get those names, and any others are idle.
  void add_trainable_copies(FlatBuffer& from, const std::map<std::string, std::string>& names);
  /// The names of the tensors that are held together with each.
  [[nodiscard]] std::vector<std::vector<std::string>> parameter_names() const;
  /// A parameter as one process would hold it.
  struct ParamShape {
    int64_t unit, rows, columns, stacked;
    Sharding sharding;
  };
  [[nodiscard]] std::vector<ParamShape> shapes() const;
  /// Ends a unit of ZeRO, and returns its number.
  int64_t end_unit();

  /// Makes zeroed memory for all that was declared. With `exact`, narrow weights keep all bits.
  void allocate(at::ScalarType type, at::Device device, bool exact);
  /// Changes the type that is computed with, and loses no bit.
  void cast(at::ScalarType type);
  /// Exchanges the values that are computed with for a copy that was taken of them.
  void swap_values(Tensor& other);
  /// Makes zeroed gradients of a type, or frees them. Ops add to a gradient only while it exists.
  void set_gradients(std::optional<at::ScalarType> type);
  /// Keys the rounding of bf16 gradients from here on.
  void reseed(uint64_t key);
  /// Completes the sums of an update's gradients over the tensor and pipeline axes.
  void all_reduce_replicated_gradients() const;
  void zero_unused_gradients() const;

  /// A copy of the weights. Unless `exact`, it has only the values that are computed with.
  [[nodiscard]] ops::MasterWeight copy_weights(bool exact) const;

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] const ops::MasterWeight& weights() const { return weights_; }
  [[nodiscard]] const Tensor& grads() const { return grads_; }
  /// The blocks of tensors that this rank computes with.
  [[nodiscard]] const std::vector<NamedTensor>& local_tensors() const { return local_tensors_; }
  /// All tensors, as one process would lay them out.
  [[nodiscard]] const std::vector<NamedTensor>& full_tensors() const { return full_tensors_; }
  [[nodiscard]] int64_t full_size() const { return full_size_; }
  [[nodiscard]] const comm::Mesh& mesh() const { return *mesh_; }
  [[nodiscard]] ZeroSharding& zero() const { return *zero_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }

  /// What this rank must square for each gradient to count once in the norm.
  [[nodiscard]] Tensors gradients_for_norm() const;
  /// Adds the values that are computed with to a hash, to the same effect on any mesh.
  void hash_values(Hash& hash) const;

 private:
  struct Parameter {
    NamedTensor place;
    ops::Weight weight;
    int64_t unit = 0;
    ops::Weight* bound_to = &weight;  // null once a copy stands in for it
  };
  struct Declaration {
    std::vector<ParamSlice> parts;
    int64_t columns;
    bool transposed;
    Sharding sharding;
    StageOwnership ownership;
    int64_t unit;
    Parameter* local = nullptr;
  };

  void rebind_views();
  [[nodiscard]] ops::MasterWeight zeros(const at::TensorOptions& options, bool exact) const;
  void add_master_bits(ops::MasterWeight& weights) const;
  [[nodiscard]] Tensors gradients_where(const std::function<bool(const NamedTensor&)>& test) const;

  comm::MeshPtr mesh_;
  std::unique_ptr<ZeroSharding> zero_;
  Placement placement_;
  StageOwnership ownership_ = StageOwnership::kOwned;
  bool frozen_ = false;
  std::deque<Parameter> parameters_;
  std::vector<Declaration> declarations_;
  std::vector<NamedTensor> local_tensors_;
  std::vector<NamedTensor> full_tensors_;
  int64_t size_ = 0;
  int64_t full_size_ = 0;
  ops::MasterWeight weights_;
  Tensor grads_;
  ops::StochasticRounding rounding_;
};

/// A frozen matrix that is held as codes. Each replica has all of it.
struct QuantizedWeight {
  std::vector<ParamSlice> parts;
  int64_t columns = 0;
  bool transposed = false;    // checkpoints hold its transpose
  bool on_this_stage = true;  // by this pipeline stage
  int64_t unit = 0;
  bool is_expert = false;
  std::optional<ops::QuantizedMatrix> values;
};

/// Refuses a layout that would cut such matrices.
void require_quantized_layout(const comm::ParallelDims& layout);

/// All of a model's parameters. Blocks point into it, so it is neither copied nor moved.
struct Parameters {
  FlatBuffer matrices;  // in the compute type
  FlatBuffer vectors;   // norms and biases: always fp32, never decayed, and too few to shard
  FlatBuffer adapters;  // in the compute type. If there are any, nothing else trains.
  FlatBuffer experts;   // matrices too, which fewer ranks may repeat
  FlatBuffer adapter_vectors;
  /// If set, linear modules and experts are held in `coded`, and not in the groups.
  std::optional<ops::QuantFormat> quant_format;
  std::deque<QuantizedWeight> quantized;
  /// Parts beside the language model, such as a vision tower. They use only `matrices` and
  /// `vectors`, are never cut or quantised, and shard no more than their optimizer's state.
  std::vector<std::unique_ptr<Parameters>> submodels;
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
        is_submodel_(is_side) {}
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;
  ~Parameters() = default;

  Parameters& add_submodel(StageOwnership holding);
  [[nodiscard]] bool is_submodel() const { return is_submodel_; }
  /// That blocks are cut over.
  [[nodiscard]] const comm::Mesh& mesh() const;
  [[nodiscard]] bool has_adapters() const { return adapters.full_size() > 0; }
  [[nodiscard]] bool holds_vectors(const FlatBuffer* group) const;
  [[nodiscard]] bool has_experts() const { return experts.full_size() > 0; }
  [[nodiscard]] std::vector<FlatBuffer*> all();
  [[nodiscard]] std::vector<const FlatBuffer*> all() const;
  [[nodiscard]] std::vector<FlatBuffer*> base() { return base_buffers(true); }
  /// The groups that have a unit for each layer.
  [[nodiscard]] std::vector<const FlatBuffer*> per_layer_buffers() const {
    return has_experts() ? std::vector{&matrices, &experts} : std::vector{&matrices};
  }
  /// Calls one of Shards' methods for each of those.
  template <class Method, class... Args>
  void for_each_zero(Method method, const Args&... args) const {
    (matrices.zero().*method)(args...);
    if (has_experts()) (experts.zero().*method)(args...);
  }
  int64_t end_unit() {
    experts.end_unit();
    return matrices.end_unit();
  }
  [[nodiscard]] std::vector<FlatBuffer*> trainable() {
    if (!has_adapters()) return base_buffers(false);
    return adapter_vectors.full_size() > 0 ? std::vector{&adapters, &adapter_vectors}
                                           : std::vector{&adapters};
  }
  const QuantizedWeight* add_quantized(std::vector<ParamSlice> parts, int64_t columns,
                                       bool transposed, bool of_experts = false);
  /// Makes zeroed memory for some groups, in `type` unless they hold vectors.
  void allocate(const std::vector<FlatBuffer*>& groups, at::ScalarType type, at::Device device,
                bool exact) const;
  void allocate_quantized(at::Device device);
  void set_ownership(StageOwnership holding) {
    for (FlatBuffer* group : {&matrices, &vectors, &experts}) group->set_ownership(holding);
  }
  void reseed(uint64_t key) {
    for (FlatBuffer* group : trainable()) group->reseed(key);
  }
  /// Comes after an update's last backward pass. Each rank's shares then hold the whole gradient.
  void finish_gradients() const;
  void require_trainable() const;

 private:
  [[nodiscard]] std::vector<FlatBuffer*> base_buffers(bool with_frozen);

  comm::MeshPtr shared_mesh_ = comm::Mesh::single_process();
  bool is_submodel_ = false;
};

/// Holds gradients for all that trains, while it lives. Those of vectors are always fp32.
class GradientScope {
 public:
  explicit GradientScope(Parameters& parameters, at::ScalarType type = at::kFloat);
  ~GradientScope();
  GradientScope(const GradientScope&) = delete;
  GradientScope& operator=(const GradientScope&) = delete;

 private:
  std::vector<FlatBuffer*> buffers_;
};

}  // namespace burnish::nn
