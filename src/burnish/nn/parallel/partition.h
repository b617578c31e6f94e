#pragma once

#include <vector>

#include "burnish/comm/group.h"
#include "burnish/comm/parallel_dims.h"
#include "burnish/nn/spec.h"

/// How a model fits a layout.
namespace burnish::nn {

/// Multiply-adds of a forward pass, by which work is shared out.
struct ForwardMacs {
  double per_token = 0;
  double per_pair = 0;  // of a query and a key
  double per_target = 0;

  static ForwardMacs of(const DecoderSpec& model);
  static ForwardMacs of(std::span<const LayerSpec> layers, int64_t width);
  [[nodiscard]] double document(int64_t tokens, int64_t targets) const;
};

/// Refuses a layout that the model cannot be cut for, and names one that it can.
void require_layout(const DecoderSpec& model, const comm::ParallelDims& layout);
/// For the model that trains, as against a teacher, it also refuses an axis with nothing to do.
void require_trained_layout(const DecoderSpec& model, const comm::ParallelDims& layout);

/// The layers of each chunk of a pipeline, in the order of a pass. Chunk c is on stage
/// c % layout.pipeline. The last has fewer, to make up for the head.
std::vector<comm::Range> partition_layers(const DecoderSpec& model,
                                          const comm::ParallelDims& layout);

}  // namespace burnish::nn
