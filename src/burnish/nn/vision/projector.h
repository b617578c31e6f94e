#pragma once

#include "burnish/nn/layers/linear.h"
#include "burnish/nn/layers/norm.h"
#include "burnish/nn/vision/image_tokens.h"

namespace burnish::nn {

/// Turns a tower's states into the language model's tokens.
class Projector {
 public:
  /// The spec must outlive it.
  Projector(Parameters& parameters, const VisionSpec& spec);

  /// From what the tower gave for the pictures: a row for each of their tokens, with each tap's
  /// result side by side.
  [[nodiscard]] Tensor forward(const Tensor& states, std::span<const data::Image> pictures,
                               const ForwardContext& ctx) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();

 private:
  struct Step {
    ProjectorStep::Kind kind;
    std::optional<Norm> norm;
    std::optional<Linear> linear;
  };

  [[nodiscard]] Tensor merge_frames(const Tensor& x, std::span<const data::Image> pictures) const;
  /// With a dropout key for each block, before or after frames are `joined`.
  [[nodiscard]] ForwardContext with_dropout_keys(ForwardContext ctx,
                                                 std::span<const data::Image> pictures, bool joined,
                                                 at::Device device) const;

  const VisionSpec& spec_;
  std::vector<std::vector<Step>> outputs_;
};

}  // namespace burnish::nn
