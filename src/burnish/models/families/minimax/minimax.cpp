// MiniMax-Text-01: a hybrid of lightning (linear) attention and GQA, with Mixtral's MoE and scaled
// residuals.

#include <ATen/ops/arange.h>
#include <cmath>

#include "burnish/models/families/shared.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::models {
namespace {

std::vector<bool> linear_layers(const Fields& config) {
  return layers_of_type(config, "linear_attention", [](int64_t index) { return index % 2 == 1; });
}

/// Lightning attention's decay for each head. Later heads and deeper layers decay more slowly.
std::vector<float> log_decays(const Fields& config, int64_t layer) {
  const auto last = static_cast<double>(read_num_layers(config) - 1);
  const double depth = 1 - static_cast<double>(layer) / (last + 1e-5) + 1e-5;
  std::vector<float> decays(bounded_size(config, "num_attention_heads", {}, 65536));
  for (size_t head = 0; head < decays.size(); ++head)
    decays[head] = static_cast<float>(-depth * std::exp2(-8.0 * static_cast<double>(head + 1) /
                                                         static_cast<double>(decays.size())));
  return decays;
}

/// The per-block decay buffers that transformers expects in a checkpoint.
std::vector<store::TensorSource> decay_buffers(const Fields& config) {
  const int64_t block = config.size("block_size", 256);
  const Tensor steps = at::arange(1, block + 1, at::kFloat).unsqueeze(1);
  const Tensor distance = (steps - steps.t()).masked_fill_(steps.lt(steps.t()), INFINITY);
  const std::vector<bool> linear = linear_layers(config);
  std::vector<store::TensorSource> buffers;
  for (int64_t index = 0; index < std::ssize(linear); ++index) {
    if (!linear[index]) continue;
    const Tensor decays = ops::to_tensor(log_decays(config, index), at::kCPU).view({-1, 1, 1});
    const auto add = [&](const char* name, const Tensor& over) {
      buffers.push_back({layer_name(index, name),
                         at::kFloat,
                         {decays.size(0), block, over.size(1)},
                         [=](int64_t first, int64_t count) {
                           return (decays.narrow(0, first, count) * over).exp_();
                         }});
    };
    buffers.push_back(store::source_of(layer_name(index, "self_attn.slope_rate"), -decays));
    add("self_attn.query_decay", steps);
    add("self_attn.key_decay", block - steps);
    add("self_attn.diagonal_decay", distance);
    buffers.back().file_shape = {1, decays.size(0), block, block};
  }
  return buffers;
}

nn::DecoderSpec minimax_spec(const Fields& config) {
  nn::DecoderSpec spec = mixtral_decoder(config);
  const std::vector<bool> linear = linear_layers(config);
  if (config.size("block_size", 256) > 4096) config.fail("block_size", "must be at most 4096");
  const auto set_residual_scales = [&](nn::ResidualBranchSpec& branch, const std::string& block) {
    branch.normed_residual_scale = config.positive(block + "_alpha_factor", 1);
    branch.scale = config.positive(block + "_beta_factor", 1);
  };
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    set_residual_scales(layer.attention_branch, linear[at.index] ? "linear_attn" : "full_attn");
    set_residual_scales(layer.mlp_branch, "mlp");
    if (!linear[at.index]) return;
    nn::AttentionSpec& attention = layer.attention;
    attention = {.num_heads = attention.num_heads,
                 .num_kv_heads = attention.num_heads,
                 .head_dim = attention.head_dim,
                 .v_head_dim = attention.head_dim,
                 .qkv_proj = nn::LinearSpec{{at.name("self_attn.qkv_proj"),
                                             at.name("self_attn.output_gate")}},
                 .o_proj = nn::LinearSpec{{at.name("self_attn.out_proj")}},
                 .lightning = nn::LightningAttentionSpec{
                     log_decays(config, at.index), nn::NormSpec{at.name("self_attn.norm"), 1e-6}}};
  });
  return spec;
}

}  // namespace

Family minimax() {
  return {.model_type = "minimax",
          .architecture = "MiniMaxForCausalLM",
          .summary = "MiniMax-Text-01 and M1",
          .make_spec = minimax_spec,
          .buffer_suffixes = {".rotary_emb.inv_freq", ".slope_rate", ".query_decay", ".key_decay",
                              ".diagonal_decay"},
          .renames = {{".mlp.", ".block_sparse_moe."}},
          .lora_targets_experts = true,
          .derived_buffers = decay_buffers};
}

}  // namespace burnish::models
