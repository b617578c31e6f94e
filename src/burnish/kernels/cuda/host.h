#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "burnish/kernels/arguments.h"
#include "burnish/kernels/quantized.h"

/// What the host side of the kernels shares.
namespace burnish::kernels::cuda {

cudaStream_t current_stream();

/// Device memory that is not initialised. It may be let go while kernels on the current stream
/// still use it, since the allocator hands it out again only to later work on that stream.
std::shared_ptr<float> scratch(int64_t floats);

void column_sum(const ColumnSumArgs& args);
void norm(const NormArgs& args);
void norm_grad(const NormGradArgs& args);
void rope(const RopeArgs& args);
void activation(const ActivationArgs& args);
void dropout(const DropoutArgs& args);
void cross_entropy(const CrossEntropyArgs& args);
void divergence(const DivergenceArgs& args);
void adamw(const AdamWArgs& args);
void sum_of_squares(const SumOfSquaresArgs& args);
void stochastic_add(const StochasticAddArgs& args);
void quantize_moment(const QuantizeMomentArgs& args);
void dequantize_moment(const QuantizeMomentArgs& args);
void dequantize_weights(const QuantizeArgs& args);

}  // namespace burnish::kernels::cuda
