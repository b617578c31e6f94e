#pragma once

#include <map>
#include <optional>

#include "burnish/optim/optimizer.h"
#include "burnish/plan/parameter_counts.h"
#include "burnish/plan/workload.h"

namespace burnish::plan {

/// The ops whose plain twins run, and take more memory than a kernel would.
struct Fallbacks {
  bool activation = false;
  bool attention = false;
  bool sparse_attention = false;
  bool scan = false;
  bool cross_entropy = false;

  [[nodiscard]] bool applies_to(const nn::AttentionSpec& mixer, at::Device device) const;
  /// For a device that is here.
  static Fallbacks on(at::Device device, at::ScalarType type, const nn::DecoderSpec& model);
};

/// All that a run's cost depends on, but for its layout and the hardware's speed.
struct Job {
  ParameterCounts model;
  WorkloadStats stats;
  at::Device device = at::kCPU;  // which need not be here
  at::ScalarType dtype = at::kFloat;
  Fallbacks fallbacks;
  optim::OptimizerOptions optimizer;
  bool fp8 = false;
  // Those that are not yet loaded.
  std::optional<ParameterCounts> teacher;
  std::optional<ParameterCounts> reward_model;
  std::optional<ParameterCounts> reference;
  double program_bytes = 0;  // all else that a rank holds
  std::optional<double> limit_bytes;

  [[nodiscard]] double element_bytes() const {
    return static_cast<double>(c10::elementSize(dtype));
  }
  [[nodiscard]] double gradient_bytes() const {
    return static_cast<double>(c10::elementSize(optimizer.grad_dtype));
  }
  [[nodiscard]] double logit_chunk_bytes() const;
  [[nodiscard]] int64_t default_micro_batch_tokens() const {
    return nn::default_micro_batch_tokens(model.spec, device);
  }
};

/// How updates are carried out. It changes no result.
struct MemoryPolicy {
  int64_t micro_batch_tokens = 0;
  nn::Recompute recompute;
};

/// The micro-batches of the rank that has most.
struct MicroBatchShape {
  double count = 0;      // in the mean update
  double imbalance = 1;  // its work over the mean rank's
  // In the largest.
  double tokens = 0;
  double targets = 0;
  double patches = 0;
};

/// A token's bytes in a layer's saved activations, on one rank.
struct SavedBytes {
  double mlp = 0;
  double rest = 0;

  /// Unless the MLP `trains`, its products do not keep their inputs.
  static SavedBytes of(const nn::LayerSpec& layer, int64_t width, double element_bytes,
                       const comm::ParallelDims& layout, bool trains);
};

/// A job under one layout.
class ShardedJob {
 public:
  /// The job must outlive it.
  ShardedJob(const Job& job, const comm::ParallelDims& layout);

  /// What a rank of one pipeline stage holds, before ZeRO.
  struct Stage {
    std::vector<int64_t> layers;
    bool is_first = false;
    bool is_last = false;
    double dense = 0;
    double embeddings = 0;  // of those
    double experts = 0;
    double quantized = 0;
    double adapters = 0;
    double largest_unit = 0;
    double largest_experts = 0;
    double largest_matrix = 0;
  };

  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] const comm::ParallelDims& layout() const { return layout_; }
  [[nodiscard]] const std::vector<Stage>& stages() const { return stages_; }
  [[nodiscard]] const SavedBytes& saved(int64_t layer) const { return saved_[layer]; }
  [[nodiscard]] const MicroBatchShape& micro_batches(int64_t budget) const;
  /// The elements of a stage that one of its ranks updates.
  [[nodiscard]] double optimized_elements(const Stage& stage) const;

 private:
  [[nodiscard]] MicroBatchShape split(const Work& update, double budget) const;

  const Job& job_;
  comm::ParallelDims layout_;
  std::vector<Stage> stages_;
  std::vector<SavedBytes> saved_;
  double tokens_per_patch_;
  mutable std::map<int64_t, MicroBatchShape> micro_batches_;
};

}  // namespace burnish::plan
