#pragma once

#include <string>
#include <vector>

#include "burnish/nn/peft/adapter.h"
#include "burnish/nn/spec.h"

namespace burnish::nn {

/// One or more projections of the same input, held as one matrix and computed in one GEMM.
class Linear : public Adaptable {
 public:
  /// `widths` are the projections' output sizes. Under a single name they are one module.
  /// Cut by rows, a tensor rank gives some of the outputs. Cut by columns, it takes some of the
  /// inputs, and gives a share of each output.
  Linear(Parameters& parameters, const LinearSpec& spec, int64_t in,
         const std::vector<int64_t>& widths, Sharding cut = Sharding::kReplicated);

  /// Unless `value_wanted`, the result serves only to send a gradient back.
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx,
                               bool value_wanted = true) const;

  [[nodiscard]] Tensor forward_in_fp32(const Tensor& x, const ForwardContext& ctx) const;
  /// The matrix with its adapters added in. Records no gradient.
  [[nodiscard]] Tensor merged(at::ScalarType type) const { return weights({}).merged(type); }
  /// For one module with no bias, `forward` is input * matrix', and both record gradients. An
  /// adapter adds columns to each. The matrix is fp32.
  struct Factors {
    Tensor input;
    Tensor matrix;
  };
  [[nodiscard]] Factors factors(const Tensor& x, const ForwardContext& ctx) const;

  [[nodiscard]] std::vector<LoraTarget> lora_targets() const override;
  void add_adapters(Parameters& parameters, const LoraSpecs& specs) override;
  [[nodiscard]] MergeFns merge_fns() const override;
  [[nodiscard]] const std::vector<ParamSlice>& modules() const { return modules_; }
  /// Has adapters take it for the bare weight of a module that is not a linear one.
  void adapt_as_weight_of(const std::string& module) { owner_ = module; }
  /// Allows only adapters that `merged` and `factors` can take in.
  void require_low_rank_adapters() { needs_low_rank_ = true; }

 private:
  [[nodiscard]] ops::LinearWeights weights(const ForwardContext& ctx) const;

  std::vector<ParamSlice> modules_;
  std::string owner_;
  int64_t in_features_;
  Sharding sharding_;
  int64_t first_input_;
  bool is_module_;
  bool needs_low_rank_ = false;
  const ops::Weight* weight_ = nullptr;  // one of these two
  const QuantizedWeight* quantized_ = nullptr;
  StageOwnership ownership_;
  const ops::Weight* bias_ = nullptr;
  std::vector<std::shared_ptr<const Adapter>> adapters_;
};

}  // namespace burnish::nn
