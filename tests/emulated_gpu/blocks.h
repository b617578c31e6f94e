#pragma once

#include <functional>

/// Emulates CUDA's blocks, barriers and warp shuffles on one CPU thread.
namespace burnish::emulated {

struct dim3 {  // NOLINT(readability-identifier-naming)
  dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

extern dim3 threadIdx;
extern dim3 blockIdx;
extern dim3 gridDim;

/// Runs `kernel` once for each thread of each block. Returns false for an invalid launch
/// configuration.
bool run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);

/// These abort unless every thread of the block, or of the warp, makes the call.
void barrier();
float shuffle_xor(unsigned mask, float value, int gap);

/// Reverses the order of blocks, warps and lanes. Each warp runs as far as it can before the next
/// one starts, so a missing barrier or a dependency between blocks changes the results.
void run_backwards(bool backwards);

}  // namespace burnish::emulated
