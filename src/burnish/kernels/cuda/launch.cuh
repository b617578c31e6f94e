#pragma once

// Picks a kernel's types and pack size on the host, and launches it.

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>

#include "burnish/kernels/cuda/device.cuh"
#include "burnish/kernels/cuda/host.h"

namespace burnish::kernels::cuda {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The smallest team that gives each member one pack of a row, or else a whole block.
inline Team team_for(int64_t packs) {
  Team team{0};
  while ((1 << team.log_size) < std::min<int64_t>(packs, kBlock)) ++team.log_size;
  return team;
}

inline int64_t blocks_for(int64_t rows, Team team) {
  return divide_up(rows, kBlock >> team.log_size);
}

/// Columns are counted in 32 bits, with room for a block's step past the last.
inline int narrow_width(int64_t width) {
  if (width > std::numeric_limits<int>::max() / 2) {
    throw std::invalid_argument("CUDA kernels take rows of at most 2^30 elements");
  }
  return static_cast<int>(width);
}

/// A vector or flat buffer, for `aligned`.
inline Matrix flat(const void* data) { return {const_cast<void*>(data)}; }

/// Whether all rows start on 16 bytes.
inline bool aligned(std::initializer_list<Matrix> matrices) {
  return std::all_of(matrices.begin(), matrices.end(), [](const Matrix& matrix) {
    const int64_t row_bytes = matrix.stride * (matrix.dtype == Dtype::kF32 ? 4 : 2);
    return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && row_bytes % 16 == 0;
  });
}

/// How a kernel is built: its element type, a second type that is either the same or narrower, and
/// its pack size.
template <class First, class Second, int kSize>
struct Variant {
  using Wide = First;
  using Type = Second;
  static constexpr int kCount = kSize;
};

template <class Wide, class Type, class Body>
void with_packs(bool in_packs, const Body& body) {
  if (in_packs) {
    body(Variant<Wide, Type, kPack>{});
  } else {
    body(Variant<Wide, Type, 1>{});
  }
}

template <class Body>
void with_variant(Dtype type, bool in_packs, const Body& body) {
  switch (type) {
    case Dtype::kF32: return with_packs<float, float>(in_packs, body);
    case Dtype::kBf16: return with_packs<__nv_bfloat16, __nv_bfloat16>(in_packs, body);
    case Dtype::kF16: return with_packs<__half, __half>(in_packs, body);
  }
}

/// `wide` is fp32 or `type`.
template <class Body>
void with_variant(Dtype wide, Dtype type, bool in_packs, const Body& body) {
  if (wide == type) return with_variant(type, in_packs, body);
  if (wide != Dtype::kF32) throw std::invalid_argument("a kernel got two different 16-bit types");
  if (type == Dtype::kBf16) return with_packs<float, __nv_bfloat16>(in_packs, body);
  with_packs<float, __half>(in_packs, body);
}

template <class... Parameters, class... Arguments>
void launch(const char* name, int64_t blocks, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaError_t error = cudaErrorInvalidConfiguration;
  if (blocks <= std::numeric_limits<int>::max()) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(kBlock);
    config.stream = current_stream();
    error = cudaLaunchKernelEx(&config, kernel, arguments...);
  }
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears it, so that it is not laid on a later call
  throw std::runtime_error(std::string("The CUDA kernel ") + name +
                           " could not start: " + cudaGetErrorString(error));
}

}  // namespace burnish::kernels::cuda
