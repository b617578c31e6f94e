#pragma once

#include <map>
#include <optional>

#include "burnish/optim/optimizer.h"
#include "burnish/plan/inventory.h"
#include "burnish/plan/load.h"

namespace burnish::plan {

/// The ops whose plain twins run, and take more memory than a kernel would.
struct Twins {
  bool activation = false;
  bool attention = false;
  bool sparse_attention = false;
  bool scan = false;
  bool cross_entropy = false;

  [[nodiscard]] bool attends(const nn::AttentionSpec& mixer, at::Device device) const;
  /// For a device that is here.
  static Twins on(at::Device device, at::ScalarType type, const nn::DecoderSpec& model);
};

/// All that a run's cost depends on, but for its layout and the hardware's speed.
struct Job {
  Inventory model;
  Load load;
  at::Device device = at::kCPU;  // which need not be here
  at::ScalarType type = at::kFloat;
  Twins twins;
  optim::OptimizerOptions optimizer;
  bool fp8 = false;
  // Those that are not yet loaded.
  std::optional<Inventory> teacher;
  std::optional<Inventory> rewarder;
  std::optional<Inventory> reference;
  double program_bytes = 0;  // all else that a rank holds
  std::optional<double> limit_bytes;

  [[nodiscard]] double element_bytes() const { return static_cast<double>(c10::elementSize(type)); }
  [[nodiscard]] double gradient_bytes() const {
    return static_cast<double>(c10::elementSize(optimizer.grad_type));
  }
  [[nodiscard]] double logit_chunk_bytes() const;
  [[nodiscard]] int64_t pass_tokens() const { return nn::pass_tokens_for(model.spec, device); }
};

/// How updates are carried out. It changes no result.
struct Way {
  int64_t micro_batch_tokens = 0;
  nn::Recompute recompute;
};

/// The micro-batches of the rank that has most.
struct Batching {
  double count = 0;  // in the mean update
  double skew = 1;   // its work over the mean rank's
  // In the largest.
  double tokens = 0;
  double targets = 0;
  double patches = 0;
};

/// A token's bytes in a layer's saved activations, on one rank.
struct Saved {
  double mlp = 0;
  double others = 0;

  /// Unless the MLP `trains`, its products do not keep their inputs.
  static Saved by(const nn::LayerSpec& layer, int64_t width, double element_bytes,
                  const comm::Layout& layout, bool trains);
};

/// A job under one layout.
class Arrangement {
 public:
  /// The job must outlive it.
  Arrangement(const Job& job, const comm::Layout& layout);

  /// What a rank of one pipeline stage holds, before ZeRO.
  struct Stage {
    std::vector<int64_t> layers;
    bool is_first = false;
    bool is_last = false;
    double dense = 0;
    double tables = 0;  // of those
    double experts = 0;
    double coded = 0;
    double adapters = 0;
    double largest_unit = 0;
    double largest_experts = 0;
    double largest_matrix = 0;
  };

  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] const comm::Layout& layout() const { return layout_; }
  [[nodiscard]] const std::vector<Stage>& stages() const { return stages_; }
  [[nodiscard]] const Saved& saved(int64_t layer) const { return saved_[layer]; }
  [[nodiscard]] const Batching& batching(int64_t budget) const;
  /// The elements of a stage that one of its ranks updates.
  [[nodiscard]] double updated(const Stage& stage) const;

 private:
  [[nodiscard]] Batching split(const Work& update, double budget) const;

  const Job& job_;
  comm::Layout layout_;
  std::vector<Stage> stages_;
  std::vector<Saved> saved_;
  double tokens_a_patch_;
  mutable std::map<int64_t, Batching> batchings_;
};

}  // namespace burnish::plan
