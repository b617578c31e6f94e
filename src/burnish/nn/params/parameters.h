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

/// Rows of a fused parameter that checkpoints store under their own name.
struct ParamSlice {
  std::string name;
  int64_t rows = 0;
  std::vector<int64_t> blocks;  // for fused projections: the sizes that are each sharded separately
  ParamTraits traits;

  /// The rows that this tensor-parallel rank holds.
  [[nodiscard]] std::vector<comm::Range> local_rows(const comm::Group& tensor) const;
};

/// Rejects slices that would bring the model to an absurd size, given the elements `before` them.
void require_sane_size(const std::vector<ParamSlice>& parts, int64_t columns, int64_t before = 0);

/// Marks the copy of a base tensor that exists only because it is fused with a trainable one.
constexpr const char* kUnusedPrefix = "idle.";

/// How a parameter is sharded under tensor parallelism, in Megatron-LM's terms. Weights are [out,
/// in], so column-parallel splits their rows (the outputs) and row-parallel their columns (the
/// inputs). A replicated parameter gets a partial gradient on each rank. Experts are assigned
/// whole, over the expert-parallel axis too.
enum class Sharding : uint8_t { kReplicated, kColumnParallel, kRowParallel, kExpertParallel };

inline Sharding sharding_if(Sharding wanted, Sharding sharding) {
  return sharding == wanted ? sharding : Sharding::kReplicated;
}

/// This rank's range of `total` experts, or of their rows. With `peer`, that expert-parallel rank's
/// range.
comm::Range local_experts(int64_t total, const comm::Group& experts, const comm::Group& tensor,
                          std::optional<int64_t> peer = {});

/// Parameters of one kind, contiguous in one buffer, with their gradients in another. On a mesh,
/// the buffers hold only this rank's pipeline stage, tensor-parallel slice and ZeRO shard.
class FlatBuffer {
 public:
  FlatBuffer() : FlatBuffer(comm::Mesh::single_process(), 0) {}
  FlatBuffer(comm::MeshPtr mesh, int64_t max_zero_stage, bool is_expert = false);

  /// Sets whether this pipeline stage owns the parameters that are declared next.
  void set_ownership(StageOwnership ownership) { ownership_ = ownership; }
  /// Sets whether they are frozen.
  void set_frozen(bool frozen) { frozen_ = frozen; }
  [[nodiscard]] StageOwnership ownership() const { return ownership_; }
  [[nodiscard]] bool declares_frozen() const { return frozen_; }
  /// Declares a parameter made of `parts`: a matrix, or a vector if `columns` is 0. The returned
  /// Weight always views the current buffers.
  const ops::Weight* add(const std::vector<ParamSlice>& parts, int64_t columns = 0,
                         bool transposed = false, Sharding sharding = Sharding::kReplicated);
  const ops::Weight* add_embedding(const std::string& name, int64_t rows, int64_t columns,
                                   Sharding sharding = Sharding::kReplicated);
  /// For PEFT's modules_to_save: copies each parameter of `from` that has a tensor among the keys
  /// of `names`, and redirects blocks to the copy. Those tensors get the mapped names. Any that are
  /// fused with them are marked unused.
  void add_trainable_copies(FlatBuffer& from, const std::map<std::string, std::string>& names);
  /// For each trainable parameter, the names of the tensors that are fused in it.
  [[nodiscard]] std::vector<std::vector<std::string>> parameter_names() const;
  /// A parameter's unsharded shape.
  struct ParamShape {
    int64_t unit, rows, columns, stacked;
    Sharding sharding;
  };
  [[nodiscard]] std::vector<ParamShape> shapes() const;
  /// Ends a ZeRO unit, and returns its index.
  int64_t end_unit();

  /// Allocates zeroed memory for all declared parameters. With `exact`, low-precision weights also
  /// keep the bits of an fp32 master weight.
  void allocate(at::ScalarType dtype, at::Device device, bool exact);
  /// Changes the compute dtype without losing any bits.
  void cast(at::ScalarType dtype);
  /// Swaps the compute weights with a copy from `copy_weights`.
  void swap_values(Tensor& other);
  /// Allocates zeroed gradients, or frees them. Ops accumulate only into gradients that exist.
  void set_gradients(std::optional<at::ScalarType> dtype);
  /// Seeds the stochastic rounding of bf16 gradients.
  void reseed(uint64_t key);
  /// Sums the gradients of replicated parameters over the tensor axis, and of tied embeddings
  /// between the first and last pipeline stages.
  void all_reduce_replicated_gradients() const;
  void zero_unused_gradients() const;

  /// A copy of the weights. Without `exact`, it has only the compute dtype's bits.
  [[nodiscard]] ops::MasterWeight copy_weights(bool exact) const;

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] const ops::MasterWeight& weights() const { return weights_; }
  [[nodiscard]] const Tensor& grads() const { return grads_; }
  /// This rank's tensor-parallel slices.
  [[nodiscard]] const std::vector<NamedTensor>& local_tensors() const { return local_tensors_; }
  /// All tensors, unsharded, as a single process would lay them out.
  [[nodiscard]] const std::vector<NamedTensor>& full_tensors() const { return full_tensors_; }
  [[nodiscard]] int64_t full_size() const { return full_size_; }
  [[nodiscard]] const comm::Mesh& mesh() const { return *mesh_; }
  [[nodiscard]] ZeroSharding& zero() const { return *zero_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }

  /// This rank's gradients, chosen so that each element counts once in the global norm.
  [[nodiscard]] Tensors gradients_for_norm() const;
  /// Hashes the compute weights. The first rank's result is the same on any mesh.
  void hash_values(Hash& hash) const;

 private:
  struct Parameter {
    NamedTensor place;
    ops::Weight weight;
    int64_t unit = 0;
    ops::Weight* bound_to = &weight;  // null once a trainable copy replaces it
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

/// A frozen, quantized matrix. ZeRO does not shard it.
struct QuantizedWeight {
  std::vector<ParamSlice> parts;
  int64_t columns = 0;
  bool transposed = false;  // checkpoints hold its transpose
  bool on_this_stage = true;
  int64_t unit = 0;
  bool is_expert = false;
  std::optional<ops::QuantizedMatrix> values;
};

/// Rejects a layout that would shard quantized matrices.
void require_quantized_layout(const comm::ParallelDims& dims);

/// All of a model's parameters. Blocks point into it, so it is neither copied nor moved.
struct Parameters {
  FlatBuffer matrices;  // in the compute dtype
  FlatBuffer vectors;   // norms and biases: always fp32, no weight decay, too small to shard
  FlatBuffer adapters;  // in the compute dtype. If there are any, nothing else trains.
  FlatBuffer experts;   // apart, since expert parallelism leaves them fewer replicas
  FlatBuffer adapter_vectors;
  /// If set, linear modules and experts are held in `quantized`, and not in the flat buffers.
  std::optional<ops::QuantFormat> quant_format;
  std::deque<QuantizedWeight> quantized;
  /// Models beside the language model, such as a vision tower. They use only `matrices` and
  /// `vectors`, are never tensor-parallel or quantized, and use at most ZeRO stage 1.
  std::vector<std::unique_ptr<Parameters>> submodels;
  /// The per-token cost of adapters other than plain LoRA, for the planner.
  struct {
    int64_t kept = 0;      // elements saved for the backward pass
    int64_t repeated = 0;  // base weights that are multiplied twice
  } adapter_extras;
  bool frozen =
      false;  // Nothing trains, not even through an adapter. Submodels have their own flag.

  Parameters() = default;
  explicit Parameters(const comm::MeshPtr& mesh, bool is_submodel = false)
      : matrices(mesh, is_submodel ? 1 : 3),
        vectors(mesh, 0),
        adapters(mesh, 1),
        experts(mesh, 3, true),
        adapter_vectors(mesh, 0),
        shared_mesh_(mesh),
        is_submodel_(is_submodel) {}
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;
  ~Parameters() = default;

  Parameters& add_submodel(StageOwnership ownership);
  [[nodiscard]] bool is_submodel() const { return is_submodel_; }
  /// The mesh that blocks are sharded over. A submodel's has one rank.
  [[nodiscard]] const comm::Mesh& mesh() const;
  [[nodiscard]] bool has_adapters() const { return adapters.full_size() > 0; }
  [[nodiscard]] bool holds_vectors(const FlatBuffer* buffer) const;
  [[nodiscard]] bool has_experts() const { return experts.full_size() > 0; }
  [[nodiscard]] std::vector<FlatBuffer*> all();
  [[nodiscard]] std::vector<const FlatBuffer*> all() const;
  [[nodiscard]] std::vector<FlatBuffer*> base() { return base_buffers(true); }
  /// The buffers that have one ZeRO unit per layer.
  [[nodiscard]] std::vector<const FlatBuffer*> per_layer_buffers() const {
    return has_experts() ? std::vector{&matrices, &experts} : std::vector{&matrices};
  }
  /// Calls a method of ZeroSharding on each of those buffers.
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
                                       bool transposed, bool is_expert = false);
  /// Allocates zeroed memory for `buffers`, in `dtype` unless they hold vectors.
  void allocate(const std::vector<FlatBuffer*>& buffers, at::ScalarType dtype, at::Device device,
                bool exact) const;
  void allocate_quantized(at::Device device);
  void set_ownership(StageOwnership ownership) {
    for (FlatBuffer* buffer : {&matrices, &vectors, &experts}) buffer->set_ownership(ownership);
  }
  void reseed(uint64_t key) {
    for (FlatBuffer* buffer : trainable()) buffer->reseed(key);
  }
  /// Call after a step's last backward pass. Each rank's shards then hold the fully reduced
  /// gradient.
  void finish_gradients() const;
  void require_trainable() const;

 private:
  [[nodiscard]] std::vector<FlatBuffer*> base_buffers(bool with_frozen);

  comm::MeshPtr shared_mesh_ = comm::Mesh::single_process();
  bool is_submodel_ = false;
};

/// Owns the gradient buffers of all trainable parameters. Those of vectors are always fp32.
class GradientScope {
 public:
  explicit GradientScope(Parameters& parameters, at::ScalarType dtype = at::kFloat);
  ~GradientScope();
  GradientScope(const GradientScope&) = delete;
  GradientScope& operator=(const GradientScope&) = delete;

 private:
  std::vector<FlatBuffer*> buffers_;
};

}  // namespace burnish::nn
