#pragma once

#include <string>
#include <vector>

#include "burnish/nn/peft/adapter.h"
#include "burnish/nn/spec.h"

namespace burnish::nn {

/// One or more projections of the same input, held as one matrix and computed in one GEMM.
class Linear : public Adaptable {
 public:
  /// `out_features` has each projection's output size. Projections with the same name are one
  /// module. Column-parallel, a tensor rank computes a slice of the outputs. Row-parallel, it takes
  /// a slice of the inputs, and computes a partial sum of every output.
  Linear(Parameters& parameters, const LinearSpec& spec, int64_t in_features,
         const std::vector<int64_t>& out_features, Sharding sharding = Sharding::kReplicated);

  /// Without `needs_output` the GEMM is skipped, and the result serves only for backward.
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx,
                               bool needs_output = true) const;

  [[nodiscard]] Tensor forward_in_fp32(const Tensor& x, const ForwardContext& ctx) const;
  /// The weight with its adapters merged in. Records no gradient.
  [[nodiscard]] Tensor merged(at::ScalarType dtype) const { return weights({}).merged(dtype); }
  /// For a single module without bias, `forward` equals input * matrix'. Both are differentiable,
  /// and an adapter appends columns to each. The matrix is fp32.
  struct Factors {
    Tensor input;
    Tensor matrix;
  };
  [[nodiscard]] Factors factors(const Tensor& x, const ForwardContext& ctx) const;

  [[nodiscard]] std::vector<LoraTarget> lora_targets() const override;
  void add_adapters(Parameters& parameters, const LoraSpecs& specs) override;
  [[nodiscard]] MergeFns merge_fns() const override;
  [[nodiscard]] const std::vector<ParamSlice>& modules() const { return modules_; }
  /// Exposes the weight to adapters as a raw parameter of `module`, which is not an nn.Linear in
  /// transformers.
  void adapt_as_weight_of(const std::string& module) { owner_ = module; }
  /// Allows only adapters that `merged` and `factors` can represent.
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
  const ops::Weight* weight_ = nullptr;  // exactly one of these two is set
  const QuantizedWeight* quantized_ = nullptr;
  StageOwnership ownership_;
  const ops::Weight* bias_ = nullptr;
  std::vector<std::shared_ptr<const Adapter>> adapters_;
};

}  // namespace burnish::nn
