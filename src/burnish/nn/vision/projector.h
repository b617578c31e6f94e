#pragma once

#include "burnish/nn/layers/linear.h"
#include "burnish/nn/layers/norm.h"
#include "burnish/nn/vision/image_tokens.h"

namespace burnish::nn {

/// Projects the vision tower's hidden states to the language model's token embeddings.
class Projector {
 public:
  /// The spec must outlive it.
  Projector(Parameters& parameters, const VisionSpec& spec);

  /// Returns one row per image token, with the results of all of the spec's outputs concatenated.
  [[nodiscard]] Tensor forward(const Tensor& states, std::span<const data::Image> images,
                               const ForwardContext& ctx) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();

 private:
  struct Step {
    ProjectorStep::Kind kind;
    std::optional<Norm> norm;
    std::optional<Linear> linear;
  };

  [[nodiscard]] Tensor merge_frames(const Tensor& x, std::span<const data::Image> images) const;
  /// Adds a dropout key for each merge block, before or after frames are `merged`.
  [[nodiscard]] ForwardContext with_dropout_keys(ForwardContext ctx,
                                                 std::span<const data::Image> images, bool merged,
                                                 at::Device device) const;

  const VisionSpec& spec_;
  std::vector<std::vector<Step>> outputs_;
};

}  // namespace burnish::nn
