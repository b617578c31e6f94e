// DeepSeek-V4: sliding-window MQA with attention sinks, plus compressed sparse attention (CSA) or
// heavily compressed attention (HCA). It has MoE with hash routing in the first layers,
// hyper-connections (mHC) and MTP.

#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

enum V4LayerType : uint8_t { kWindowOnly, kCsa, kHca };
constexpr std::array kV4LayerTypes{"sliding_attention", "compressed_sparse_attention",
                                   "heavily_compressed_attention"};

std::vector<size_t> v4_layer_types(const Fields& config) {
  auto layer_types =
      read_layer_types(config, "layer_types", {kV4LayerTypes.begin(), kV4LayerTypes.end()});
  const auto ratios = config.find<std::vector<int64_t>>("compress_ratios");
  for (int64_t index = std::ssize(layer_types); index < read_num_layers(config); ++index) {
    int64_t ratio = index > 2 && index % 2 == 1 ? 4 : 128;
    if (ratios) ratio = index < std::ssize(*ratios) ? (*ratios)[index] : -1;
    if (ratio != 0 && ratio != 4 && ratio != 128)
      config.fail("compress_ratios", "must have a 0, a 4 or a 128 for each layer");
    layer_types.push_back(ratio == 0 ? kWindowOnly : ratio == 4 ? kCsa : kHca);
  }
  return layer_types;
}

int64_t v4_compress_rate(const Fields& config, size_t layer_type) {
  const char* legacy_key = layer_type == kCsa ? "compress_rate_csa" : "compress_rate_hca";
  const int64_t rate = config.size(
      legacy_key, config.object("compress_rates")
                      .size(kV4LayerTypes.at(layer_type), layer_type == kCsa ? 4 : 128));
  if (rate < 2)
    config.fail(config.has(legacy_key) ? legacy_key : "compress_rates", "must be at least 2");
  return rate;
}

/// Only layers with a KV compressor use RoPE scaling.
nn::Rotary v4_rotary(const Fields& config, int64_t head_dim, bool compresses) {
  const Fields given =
      config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const bool is_nested = given.has("main") && given.has("compress");
  Json rope = is_nested    ? given.object(compresses ? "compress" : "main").json()
              : compresses ? given.json()
                           : Json::object();
  if (!is_nested) {
    const double rotary_fraction =
        config.has("qk_rope_head_dim")
            ? static_cast<double>(config.size("qk_rope_head_dim")) / static_cast<double>(head_dim)
            : 0.125;
    rope["partial_rotary_factor"] = config.fraction("partial_rotary_factor", rotary_fraction);
    rope["rope_theta"] = compresses ? config.positive("compress_rope_theta", 160000)
                                    : config.positive("rope_theta", 10000);
    if (compresses && given.get("rope_type", given.get<std::string>("type", "")) == "yarn")
      rope["attention_factor"] = given.positive("attention_factor", 1);
  }
  const Json rope_config{
      {"rope_parameters", rope},
      {"max_position_embeddings", config.size("max_position_embeddings", 1 << 20)}};
  nn::Rotary rotary =
      read_rotaries({rope_config, config.source()}, head_dim, {.partial_rotary_factor = 1})[0];
  rotary.rope_parameters.clear();
  return rotary;
}

void set_v4_attention(nn::AttentionSpec& attention, const LayerScope& at, const Fields& config,
                      size_t layer_type, int64_t rotary_dim) {
  const auto rope_layout = [&](int64_t size) {
    return ops::RopeLayout{size, size - rotary_dim, true};
  };
  const auto compressor = [&](const std::string& name, int64_t size) {
    return nn::CompressorSpec{
        v4_compress_rate(config, layer_type),
        layer_type == kCsa,
        nn::LinearSpec{{at.name(name + ".kv_proj"), at.name(name + ".gate_proj")}},
        at.name(name + ".position_bias"),
        at.norm(name + ".kv_norm"),
        rope_layout(size)};
  };
  attention.num_kv_heads = config.size("o_groups", 8);
  if (attention.num_heads % attention.num_kv_heads != 0)
    config.fail("o_groups", "must divide num_attention_heads");
  attention.window = {config.size("sliding_window", 128)};
  attention.sinks = at.name("self_attn.sinks");
  attention.o_proj = {{at.name("self_attn.o_b_proj")}};
  attention.compressed = {.q_lora_rank = config.size("q_lora_rank", 1024),
                          .o_lora_rank = config.size("o_lora_rank", 1024),
                          .rope = rope_layout(attention.head_dim),
                          .q_a_proj = nn::LinearSpec{{at.name("self_attn.q_a_proj")}},
                          .q_a_norm = at.norm("self_attn.q_a_norm"),
                          .q_b_proj = nn::LinearSpec{{at.name("self_attn.q_b_proj")}},
                          .kv_proj = nn::LinearSpec{{at.name("self_attn.kv_proj")}},
                          .kv_norm = at.norm("self_attn.kv_norm"),
                          .o_a_proj = at.name("self_attn.o_a_proj")};
  if (layer_type != kWindowOnly)
    attention.compressed->compressor = compressor("self_attn.compressor", attention.head_dim);
  if (layer_type != kCsa) return;
  nn::IndexerSpec& indexer =
      attention.indexer.emplace(deepseek_v32_indexer(config, 512, rotary_dim));
  indexer.q_b_proj = {{at.name("self_attn.compressor.indexer.q_b_proj")}};
  indexer.weights_proj = {{at.name("self_attn.compressor.indexer.scorer.weights_proj")}};
  indexer.keys = compressor("self_attn.compressor.indexer", indexer.keys.rope.head_dim);
}

void set_v4_moe(nn::LayerSpec& layer, const LayerScope& at, const Fields& config,
                bool hash_routing) {
  nn::MoeSpec& experts = add_moe(layer, at, config,
                                 {{{"n_routed_experts", "num_local_experts"}, 256},
                                  {{"num_experts_per_tok"}, 6},
                                  {{"moe_intermediate_size", "intermediate_size"}, 2048}});
  experts.matrices = {"w1", "w3", "w2"};
  experts.gate.limit = config.positive("swiglu_limit", 10);
  nn::RouterSpec& router = experts.router;
  router.scoring_func = static_cast<nn::RouterSpec::ScoringFunc>(config.choice(
      "scoring_func", {"softmax", "sigmoid", "sqrtsoftplus"}, nn::RouterSpec::kSqrtSoftplus));
  router.norm_topk_prob = true;
  router.routed_scaling_factor = config.positive("routed_scaling_factor", 1.5);
  (hash_routing ? router.hash_table : router.correction_bias) =
      at.name(hash_routing ? "mlp.gate.tid2eid" : "mlp.gate.e_score_correction_bias");
  router.hash_table_rows = config.size("vocab_size");
  layer.mlp = at.mlp("mlp.shared_experts", experts.intermediate_size, ops::Activation::kSilu,
                     config.get("mlp_bias", false));
  layer.mlp.gate = experts.gate;
}

void set_v4_layer(nn::LayerSpec& layer, const LayerScope& at, const Fields& config,
                  const nn::DecoderSpec& model, size_t layer_type, bool hash_routing) {
  const size_t rotary = layer_type == kWindowOnly ? 0 : 1;
  layer.attention.rotary = rotary;
  set_v4_attention(layer.attention, at, config, layer_type,
                   2 * std::ssize(model.rotaries[rotary].frequencies(1)));
  set_v4_moe(layer, at, config, hash_routing);
  nn::HyperConnectionSpec hyper = *model.final_hyper_connection;
  hyper.sinkhorn_iters = bounded_size(config, "hc_sinkhorn_iters", 20, 1000);
  layer.attention_branch.hyper_connection.emplace(hyper).name = at.name("attn_hc.");
  layer.mlp_branch.hyper_connection.emplace(hyper).name = at.name("ffn_hc.");
}

nn::DecoderSpec deepseek_v4_spec(const Fields& config) {
  for (const char* key : {"attention_dropout", "attention_bias"}) config.reject_if_set(key);
  for (const char* key : {"n_shared_experts", "num_key_value_heads"}) {
    if (config.size(key, 1) != 1)
      config.fail(key, "is not supported. Use a model in which it is 1");
  }
  if (!config.get("norm_topk_prob", true))
    config.fail("norm_topk_prob", "is not supported. Use a model in which it is true");
  static_cast<void>(config.choice("topk_method", {"noaux_tc"}));
  const int64_t head_dim = config.size("head_dim", 512);
  nn::DecoderSpec spec = standard_decoder(
      config,
      {.head_dim = head_dim,
       .num_kv_heads = 1,
       .intermediate_size = 1,
       .rotaries = {v4_rotary(config, head_dim, false), v4_rotary(config, head_dim, true)}});
  spec.final_hyper_connection = {"model.hc_head.hc_", bounded_size(config, "hc_mult", 4, 64), 0,
                                 config.positive("hc_eps", 1e-6), spec.final_norm.eps};
  const auto layer_types = v4_layer_types(config);
  const auto routers = read_layer_types(config, "mlp_layer_types", {"hash_moe", "moe"});
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    set_v4_layer(layer, at, config, spec, layer_types[at.index],
                 routers.empty() ? at.index < config.get<int64_t>("num_hash_layers", 3)
                                 : routers[at.index] == 0);
  });
  spec.router_aux_loss_coef = read_aux_loss_coef(config);
  return spec;
}

nn::LayerSpec v4_mtp_layer(const Fields& config, const nn::DecoderSpec& model, int64_t index) {
  const auto ratios = config.get<std::vector<int64_t>>("compress_ratios", {});
  if (std::ssize(model.layers) < std::ssize(ratios) && ratios[model.layers.size()] != 0)
    config.fail("compress_ratios", "must be 0 for the MTP layers");
  const LayerScope at{index, model.final_norm, "model.mtp"};
  nn::LayerSpec layer{.attention_branch = {at.norm("input_layernorm")},
                      .attention = model.layers[0].attention,
                      .mlp_branch = {at.norm("post_attention_layernorm")}};
  layer.attention.indexer.reset();
  set_v4_layer(layer, at, config, model, kWindowOnly, false);
  layer.mtp = {at.norm("enorm"), at.norm("hnorm"),      {{at.name("e_proj")}},
               at.norm("norm"),  {{at.name("h_proj")}}, model.final_hyper_connection};
  layer.mtp->final_hyper_connection->name = at.name("hc_head.hc_");
  return layer;
}

}  // namespace

Family deepseek_v4() {
  return {
      .model_type = "deepseek_v4",
      .architecture = "DeepseekV4ForCausalLM",
      .summary = "DeepSeek-V4",
      .make_spec = deepseek_v4_spec,
      .lora_targets = {"q_b_proj", "o_b_proj"},
      .renames = {{"^embed.", "embed_tokens."},
                  {"^head.", "lm_head."},
                  {"hc_head_", "hc_head.hc_"},
                  {".attn.", ".self_attn."},
                  {".ffn.", ".mlp."},
                  {".attn_norm.", ".input_layernorm."},
                  {".ffn_norm.", ".post_attention_layernorm."},
                  {".hc_attn_", ".attn_hc."},
                  {".hc_ffn_", ".ffn_hc."},
                  {".attn_sink", ".sinks"},
                  {"attn.indexer.compressor.", "attn.compressor.indexer."},
                  {"attn.indexer.weights_proj.", "attn.compressor.indexer.scorer.weights_proj."},
                  {"attn.indexer.", "attn.compressor.indexer."},
                  {"attn.norm.", "attn.kv_norm."},
                  {"compressor.norm.", "compressor.kv_norm."},
                  {"indexer.norm.", "indexer.kv_norm."},
                  {".q_norm.", ".q_a_norm."},
                  {".ape", ".position_bias"},
                  {".wq_a.", ".q_a_proj."},
                  {".wq_b.", ".q_b_proj."},
                  {".wkv.", ".kv_proj."},
                  {".wgate.", ".gate_proj."},
                  {".wo_a.", ".o_a_proj."},
                  {".wo_b.", ".o_b_proj."},
                  {".gate.bias", ".gate.e_score_correction_bias"},
                  {"shared_experts.w1.", "shared_experts.gate_proj."},
                  {"shared_experts.w3.", "shared_experts.up_proj."},
                  {"shared_experts.w2.", "shared_experts.down_proj."}},
      .preserved_prefixes = {"mtp.", "model.mtp."},
      .has_mtp_layers = true,
      .make_mtp_layer = v4_mtp_layer};
}

}  // namespace burnish::models
