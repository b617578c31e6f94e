#include "burnish/kernels/cuda/host.h"
#include "burnish/kernels/cuda/kernels.h"

namespace burnish::kernels::cuda {

const KernelTable* table() {
  static constexpr KernelTable kTable{.name = "cuda",
                                      .supports_f16 = true,
                                      .column_sum = column_sum,
                                      .norm = norm,
                                      .norm_grad = norm_grad,
                                      .rope = rope,
                                      .activation = activation,
                                      .dropout = dropout,
                                      .cross_entropy = cross_entropy,
                                      .divergence = divergence,
                                      .adamw = adamw,
                                      .sum_of_squares = sum_of_squares,
                                      .stochastic_add = stochastic_add,
                                      .quantize_moment = quantize_moment,
                                      .dequantize_moment = dequantize_moment,
                                      .dequantize_weights = dequantize_weights};
  return &kTable;
}

}  // namespace burnish::kernels::cuda
