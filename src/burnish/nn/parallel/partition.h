#pragma once

#include <vector>

#include "burnish/comm/group.h"
#include "burnish/comm/parallel_dims.h"
#include "burnish/nn/spec.h"

/// Checks a model against the parallel dimensions, and partitions its layers for pipeline
/// parallelism.
namespace burnish::nn {

/// Multiply-accumulates of a forward pass, for load balancing.
struct ForwardMacs {
  double per_token = 0;
  double per_pair = 0;  // of a query and a key
  double per_target = 0;

  static ForwardMacs of(const DecoderSpec& model);
  static ForwardMacs of(std::span<const LayerSpec> layers, int64_t hidden_size);
  [[nodiscard]] double document(int64_t tokens, int64_t targets) const;
};

/// Rejects a layout that the model cannot be sharded over, and suggests one that works.
void check_parallel_dims(const DecoderSpec& model, const comm::ParallelDims& dims);
/// For the trained model, as opposed to a teacher, also rejects an axis that would be idle.
void check_training_parallel_dims(const DecoderSpec& model, const comm::ParallelDims& dims);

/// The layers of each pipeline chunk, in forward order. Chunk c runs on stage c % stages. The last
/// chunk has fewer layers, to make up for the LM head.
std::vector<comm::Range> partition_layers(const DecoderSpec& model, const comm::ParallelDims& dims);

}  // namespace burnish::nn
