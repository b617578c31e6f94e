#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "burnish/nn/params/parameters.h"
#include "burnish/optim/moment_buffer.h"
#include "burnish/optim/muon.h"
#include "burnish/store/safetensors.h"

namespace burnish::optim {

struct OptimizerOptions {
  /// Muon takes the layers' matrices, and leaves the rest to AdamW.
  enum Kind : uint8_t { kAdamW, kAdamW8Bit, kMuon };
  Kind kind = kAdamW;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;  // 0 is no clipping
  MuonOptions muon;
  at::ScalarType grad_dtype = at::kFloat;  // of matrices: fp32 or bf16
  Offload offload;
  // LoRA+: the learning rates of an adapter's second factors and vectors, and of its embeddings,
  // over the usual one.
  double loraplus_lr_ratio = 1;
  double loraplus_embedding_lr_ratio = 1;
};

/// Refuses a layout that the optimizer cannot work under.
void require_supported_layout(const OptimizerOptions& options, const comm::ParallelDims& layout);

/// fp32 rows of one tensor's moments. Under Muon there is no variance.
struct MomentRows {
  Tensor exp_avg;
  Tensor exp_avg_sq;
};

/// One tensor's state, as checkpoints hold it.
struct TensorState {
  std::string name;
  std::vector<int64_t> shape;
  /// Each reads rows [first, first + count) from the live state.
  store::RowReader exp_avg;
  store::RowReader exp_avg_sq;      // may be empty
  store::GatheredTensors gathered;  // on a mesh, what those two read instead
  comm::Range local_rows;           // the rows that `restore` asks for
};

/// Clips by the global norm, and updates this rank's shares of all that trains. The gradients exist
/// while it does.
class Optimizer {
 public:
  Optimizer(nn::Parameters& parameters, const OptimizerOptions& options);

  /// Applies the update of this number, counted from 1, and zeroes the gradients, which are
  /// `loss_scale` times too large. Returns their true norm before clipping, as fp32 [1] on the
  /// device, which is not read here. Once a norm or a `fault` is not finite, neither that update
  /// nor any later one changes anything.
  Tensor step(int64_t number, double rate, const Tensor& fault = {}, double loss_scale = 1);
  /// Forgets a fault, and the gradients.
  void discard_step();

  [[nodiscard]] std::vector<TensorState> state() const;
  /// `read` passes a tensor's wanted rows to `take`, in order. In one process, those are all.
  using RowSink = std::function<void(const MomentRows&)>;
  void restore(const std::function<void(const TensorState&, const RowSink& take)>& read);

 private:
  /// Adjacent shares of a group that are updated by one rule. It counts as a share's `own` does.
  struct ParamRange {
    nn::FlatBuffer* group;
    int64_t first;
    int64_t size;
    bool decays;
    bool is_muon;
    bool is_quantized;
    double lr_scale;  // its learning rate over the usual one

    [[nodiscard]] bool contains(const nn::Shard& share) const {
      return share.local_offset >= first && share.local_offset < first + size;
    }
    [[nodiscard]] std::vector<nn::ShardSlice> pieces() const;
  };
  struct Segment : ParamRange {
    MomentBuffer exp_avg;
    std::optional<MomentBuffer> exp_avg_sq;
  };

  static std::vector<ParamRange> param_ranges(nn::Parameters& parameters,
                                              const OptimizerOptions& options);
  [[nodiscard]] TensorState state_of(const nn::FlatBuffer& group, int64_t whole) const;
  void adamw(const Segment& segment, int64_t number, double rate, const Tensor& grad_scale) const;
  void muon(const Segment& segment, double rate, const Tensor& grad_scale) const;

  OptimizerOptions options_;
  nn::GradientScope gradients_;
  std::vector<nn::FlatBuffer*> groups_;
  std::vector<Segment> segments_;
  Tensor non_finite_;  // fp32 [1]: 0, or NaN from the first fault on
};

}  // namespace burnish::optim
