#pragma once

#include "burnish/nn/moe/router.h"
#include "burnish/ops/moe/experts.h"

namespace burnish::nn {

/// A router and its experts. A tensor rank has some of them, and gives their share of the sum.
class Experts : public Adaptable {
 public:
  /// Those of pictures are given the layer's experts `for_text`.
  Experts(Parameters& parameters, const MoeSpec& spec, int64_t width, int64_t layer,
          const Experts* for_text = nullptr);

  /// Adds what `shared` gives, if that is defined. It runs while tokens travel to other ranks.
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx,
                               const std::function<Tensor()>& shared, bool value_wanted) const;

  [[nodiscard]] std::vector<LoraTarget> lora_targets() const override;
  void add_adapters(Parameters& parameters, const LoraSpecs& specs) override;
  [[nodiscard]] MergeFns merge_fns() const override;
  [[nodiscard]] Router& router() { return router_; }
  [[nodiscard]] const Router& router() const { return router_; }

 private:
  /// One linear layer of all experts. Only the weight is cut over ranks.
  struct Stack {
    int64_t in_features = 0;
    int64_t out_features = 0;
    const ops::Weight* weight = nullptr;  // one of these two
    const QuantizedWeight* quantized = nullptr;
    const ops::Weight* bias = nullptr;
    const ops::Weight* lora_a = nullptr;  // PEFT's A and B
    const ops::Weight* lora_b = nullptr;
    LoraSpec lora;
  };

  [[nodiscard]] Stack declare(Parameters& parameters, size_t which, int64_t in, int64_t out) const;
  /// Those that a stack holds of each expert.
  [[nodiscard]] std::span<const std::string> matrices_of(size_t which) const;
  [[nodiscard]] std::string name_of(int64_t expert, const std::string& matrix) const;
  /// Tokens of the other kind go to no expert.
  [[nodiscard]] Routing route(const Tensor& x, const ForwardContext& ctx) const;
  [[nodiscard]] ops::StackedLinear local_weights(const Stack& stack, const comm::Range& own) const;
  [[nodiscard]] Tensor apply(const Tensor& x, const Routing& routing, const ForwardContext& ctx,
                             bool value_wanted) const;

  MoeSpec spec_;
  bool for_images_;
  StageOwnership ownership_;
  Router router_;
  std::array<Stack, 2> stacks_;
};

/// The names of the two stacks, in transformers and in checkpoints that hold them whole.
constexpr std::array<const char*, 2> kStackNames{".gate_up_proj", ".down_proj"};

}  // namespace burnish::nn
