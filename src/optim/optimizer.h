#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "burnish/nn/parameters.h"
#include "burnish/optim/moment.h"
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
  at::ScalarType grad_type = at::kFloat;  // of matrices: fp32 or bf16
  Offload offload;
  // LoRA+: the learning rates of an adapter's second factors and vectors, and of its embeddings,
  // over the usual one.
  double quick_ratio = 1;
  double embedding_ratio = 1;
};

/// Refuses a layout that the optimizer cannot work under.
void require_layout(const OptimizerOptions& options, const comm::Layout& layout);

/// fp32 rows of one tensor's moments. Under Muon there is no variance.
struct MomentRows {
  Tensor mean;
  Tensor variance;
};

/// One tensor's state, as checkpoints hold it.
struct TensorState {
  std::string name;
  std::vector<int64_t> shape;
  /// Each reads rows [first, first + count) from the live state.
  store::Rows mean;
  store::Rows variance;    // may be empty
  store::Parcels parcels;  // on a mesh, what those two read instead
  comm::Range wanted;      // the rows that `restore` asks for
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
  void discard();

  [[nodiscard]] std::vector<TensorState> state() const;
  /// `read` passes a tensor's wanted rows to `take`, in order. In one process, those are all.
  using Take = std::function<void(const MomentRows&)>;
  void restore(const std::function<void(const TensorState&, const Take& take)>& read);

 private:
  /// Adjacent shares of a group that are updated by one rule. It counts as a share's `own` does.
  struct Stretch {
    nn::FlatGroup* group;
    int64_t first;
    int64_t size;
    bool decays;
    bool is_muon;
    bool is_coded;
    double pace;  // its learning rate over the usual one

    [[nodiscard]] bool has(const nn::Share& share) const {
      return share.own >= first && share.own < first + size;
    }
    [[nodiscard]] std::vector<nn::Piece> pieces() const;
  };
  struct Segment : Stretch {
    Moment mean;
    std::optional<Moment> variance;
  };

  static std::vector<Stretch> stretches(nn::Parameters& parameters,
                                        const OptimizerOptions& options);
  [[nodiscard]] TensorState state_of(const nn::FlatGroup& group, int64_t whole) const;
  void adamw(const Segment& segment, int64_t number, double rate, const Tensor& grad_scale) const;
  void muon(const Segment& segment, double rate, const Tensor& grad_scale) const;

  OptimizerOptions options_;
  nn::GradientScope gradients_;
  std::vector<nn::FlatGroup*> groups_;
  std::vector<Segment> segments_;
  Tensor fault_;  // fp32 [1]: 0, or NaN from the first fault on
};

}  // namespace burnish::optim
