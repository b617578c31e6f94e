#include "burnish/nn/projector.h"

#include <ATen/ops/cat.h>

#include "burnish/ops/device.h"

namespace burnish::nn {

Projector::Projector(Parameters& parameters, const VisionSpec& spec) : spec_(spec) {
  for (const Tap& tap : spec.taps) {
    std::vector<Step>& steps = taps_.emplace_back();
    int64_t width = spec.width;
    for (const ProjectorStep& given : tap.steps) {
      Step& step = steps.emplace_back(given.kind);
      if (given.kind == ProjectorStep::kNorm) {
        step.norm.emplace(parameters, given.norm, std::vector{width});
      } else if (given.kind == ProjectorStep::kLinear) {
        step.linear.emplace(parameters, given.linear, std::exchange(width, given.width),
                            std::vector{given.width});
      } else if (given.kind != ProjectorStep::kGelu) {
        width *= given.kind == ProjectorStep::kJoinBlocks ? spec.block * spec.block : 2;
      }
    }
  }
}

Tensor Projector::join_frames(const Tensor& x, std::span<const data::Picture> pictures) const {
  std::vector<int64_t> rows;
  int64_t first = 0;
  for (const data::Picture& picture : pictures) {
    const Grid grid = Grid::of(spec_, picture);
    const int64_t area = grid.area() / (spec_.block * spec_.block);
    for (int64_t token = 0; token < grid.tokens(spec_); ++token) {
      const int64_t earlier = first + token / area * area + token;
      rows.insert(rows.end(), {earlier, grid.frames > 1 ? earlier + area : earlier});
    }
    first += grid.frames * area;
  }
  return x.index_select(0, ops::to_tensor(rows, x.device())).view({-1, 2 * x.size(1)});
}

Pass Projector::with_noise(Pass pass, std::span<const data::Picture> pictures, bool joined,
                           at::Device device) const {
  std::vector<int32_t> keys;
  for (const data::Picture& picture : pictures) {
    const Grid grid = Grid::of(spec_, picture);
    picture.add_noise_keys(
        0, joined ? grid.tokens(spec_) : grid.patches() / (spec_.block * spec_.block), keys);
  }
  if (!keys.empty()) pass.noise_keys = ops::to_tensor(keys, device);
  return pass;
}

Tensor Projector::forward(const Tensor& states, std::span<const data::Picture> pictures,
                          const Pass& pass) const {
  Tensors results = taps_.size() > 1 ? states.chunk(std::ssize(taps_), 1) : Tensors{states};
  for (size_t tap = 0; tap < taps_.size(); ++tap) {
    Tensor& x = results[tap] = results[tap].contiguous();
    Pass own = with_noise(pass, pictures, false, x.device());
    for (const Step& step : taps_[tap]) {
      if (step.norm) {
        x = step.norm->forward(x);
      } else if (step.linear) {
        x = step.linear->forward(x, own);
      } else if (step.kind == ProjectorStep::kGelu) {
        x = ops::activation(x, ops::Activation::kGelu, false);
      } else if (step.kind == ProjectorStep::kJoinBlocks) {
        x = x.reshape({-1, x.size(1) * spec_.block * spec_.block});
      } else {
        x = join_frames(x, pictures);
        own = with_noise(pass, pictures, true, x.device());
      }
    }
  }
  return results.size() > 1 ? at::cat(results, 1) : results[0];
}

std::vector<Adaptable*> Projector::adaptables() {
  std::vector<Adaptable*> all;
  for (std::vector<Step>& steps : taps_) {
    for (Step& step : steps) {
      if (step.linear) all.push_back(&*step.linear);
    }
  }
  return all;
}

}  // namespace burnish::nn
