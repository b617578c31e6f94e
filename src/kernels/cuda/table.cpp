#include "burnish/kernels/cuda/host.h"
#include "burnish/kernels/cuda/kernels.h"

namespace burnish::kernels::cuda {

const Table* table() {
  static constexpr Table kTable{.name = "cuda",
                                .takes_f16 = true,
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
                                .add_rounded = add_rounded,
                                .encode_moment = encode_moment,
                                .decode_moment = decode_moment,
                                .decode_weights = decode_weights};
  return &kTable;
}

}  // namespace burnish::kernels::cuda
