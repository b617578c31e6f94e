#include "burnish/nn/vision/projector.h"

#include <ATen/ops/cat.h>

#include "burnish/ops/runtime/device.h"

namespace burnish::nn {

Projector::Projector(Parameters& parameters, const VisionSpec& spec) : spec_(spec) {
  for (const VisionOutput& output : spec.outputs) {
    std::vector<Step>& steps = outputs_.emplace_back();
    int64_t in_features = spec.hidden_size;
    for (const ProjectorStep& step_spec : output.steps) {
      Step& step = steps.emplace_back(step_spec.kind);
      if (step_spec.kind == ProjectorStep::kNorm) {
        step.norm.emplace(parameters, step_spec.norm, std::vector{in_features});
      } else if (step_spec.kind == ProjectorStep::kLinear) {
        step.linear.emplace(parameters, step_spec.linear,
                            std::exchange(in_features, step_spec.out_features),
                            std::vector{step_spec.out_features});
      } else if (step_spec.kind != ProjectorStep::kGelu) {
        in_features *= step_spec.kind == ProjectorStep::kMergePatches
                           ? spec.spatial_merge_size * spec.spatial_merge_size
                           : 2;
      }
    }
  }
}

Tensor Projector::merge_frames(const Tensor& x, std::span<const data::Image> images) const {
  std::vector<int64_t> rows;
  int64_t first = 0;
  for (const data::Image& image : images) {
    const PatchGrid grid = PatchGrid::of(spec_, image);
    const int64_t area = grid.area() / (spec_.spatial_merge_size * spec_.spatial_merge_size);
    for (int64_t token = 0; token < grid.tokens(spec_); ++token) {
      const int64_t earlier = first + token / area * area + token;
      rows.insert(rows.end(), {earlier, grid.frames > 1 ? earlier + area : earlier});
    }
    first += grid.frames * area;
  }
  return x.index_select(0, ops::to_tensor(rows, x.device())).view({-1, 2 * x.size(1)});
}

ForwardContext Projector::with_dropout_keys(ForwardContext ctx, std::span<const data::Image> images,
                                            bool merged, at::Device device) const {
  std::vector<int32_t> keys;
  for (const data::Image& image : images) {
    const PatchGrid grid = PatchGrid::of(spec_, image);
    image.add_dropout_keys(
        0,
        merged ? grid.tokens(spec_)
               : grid.patches() / (spec_.spatial_merge_size * spec_.spatial_merge_size),
        keys);
  }
  if (!keys.empty()) ctx.dropout_keys = ops::to_tensor(keys, device);
  return ctx;
}

Tensor Projector::forward(const Tensor& states, std::span<const data::Image> images,
                          const ForwardContext& ctx) const {
  Tensors results = outputs_.size() > 1 ? states.chunk(std::ssize(outputs_), 1) : Tensors{states};
  for (size_t output = 0; output < outputs_.size(); ++output) {
    Tensor& x = results[output] = results[output].contiguous();
    ForwardContext step_ctx = with_dropout_keys(ctx, images, false, x.device());
    for (const Step& step : outputs_[output]) {
      if (step.norm) {
        x = step.norm->forward(x);
      } else if (step.linear) {
        x = step.linear->forward(x, step_ctx);
      } else if (step.kind == ProjectorStep::kGelu) {
        x = ops::activation(x, ops::Activation::kGelu, false);
      } else if (step.kind == ProjectorStep::kMergePatches) {
        x = x.reshape({-1, x.size(1) * spec_.spatial_merge_size * spec_.spatial_merge_size});
      } else {
        x = merge_frames(x, images);
        step_ctx = with_dropout_keys(ctx, images, true, x.device());
      }
    }
  }
  return results.size() > 1 ? at::cat(results, 1) : results[0];
}

std::vector<Adaptable*> Projector::adaptables() {
  std::vector<Adaptable*> all;
  for (std::vector<Step>& steps : outputs_) {
    for (Step& step : steps) {
      if (step.linear) all.push_back(&*step.linear);
    }
  }
  return all;
}

}  // namespace burnish::nn
