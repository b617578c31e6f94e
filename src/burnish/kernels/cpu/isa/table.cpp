#include "burnish/kernels/cpu/isa/common.h"
#include "burnish/kernels/cpu/kernels.h"

#define BURNISH_QUOTE_TEXT(text) #text
#define BURNISH_QUOTE(macro) BURNISH_QUOTE_TEXT(macro)

namespace burnish::kernels::cpu::BURNISH_ISA {

extern const Kernels kKernels;

const Kernels kKernels{
    .table = {.name = BURNISH_QUOTE(BURNISH_ISA),
              .gemm = gemm,
              .column_sum = column_sum,
              .norm = norm,
              .norm_grad = norm_grad,
              .rope = rope,
              .activation = activation,
              .dropout = dropout,
              .cross_entropy = cross_entropy,
              .divergence = divergence,
              .attention = attention,
              .attention_grad = attention_grad,
              .attention_decode = attention_decode,
              .adamw = adamw,
              .sum_of_squares = sum_of_squares,
              .stochastic_add = stochastic_add,
              .quantize_moment = quantize_moment,
              .dequantize_moment = dequantize_moment,
              .dequantize_weights = dequantize_weights,
              .fp8_round = fp8_round,
              .gate = gate,
              .sum_rows = sum_rows,
              .causal_conv1d = causal_conv1d,
              .scan = scan,
              .scan_grad = scan_grad,
              .sparse_attention = sparse_attention,
              .quantize_weights = quantize_weights,
              .fake_quant = fake_quant},
    .native_bf16 = kNativeBf16,
    .peak_loop = spin,
};

}  // namespace burnish::kernels::cpu::BURNISH_ISA
