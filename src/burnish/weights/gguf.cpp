#include "burnish/weights/gguf.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "burnish/core/error.h"
#include "burnish/models/family.h"

namespace burnish::weights {
namespace {

/// What one of llama.cpp's architectures hard-codes, whatever the file's metadata says.
struct GgufArchitecture {
  std::string name;
  std::vector<std::string> families;
  ops::Activation activation = ops::Activation::kSilu;
  bool interleaved_rope = false;  // such architectures also accept rope_freqs
  bool any_bias = false;
  bool qkv_bias = false;
  bool needs_default_head_dim = false;  // head_dim * num_heads == hidden_size
  bool needs_tied_head = false;
  bool norm_topk_prob = true;
  int64_t window_period = 0;       // every nth layer is global, the rest slide; 0 for no window
  int64_t rescaled_at_layers = 0;  // at this depth, the scale uses hidden_size / num_heads
  bool softcaps_attention = false;
};

const GgufArchitecture& gguf_architecture(const std::string& family) {
  constexpr auto kGelu = ops::Activation::kGeluTanh;
  static const std::vector<GgufArchitecture> all{
      {.name = "llama",
       .families = {"llama", "mistral", "mixtral"},
       .interleaved_rope = true,
       .any_bias = true},
      {.name = "qwen2", .families = {"qwen2"}, .qkv_bias = true, .needs_default_head_dim = true},
      {.name = "qwen2moe",
       .families = {"qwen2_moe"},
       .qkv_bias = true,
       .needs_default_head_dim = true,
       .norm_topk_prob = false},
      {.name = "qwen3", .families = {"qwen3"}},
      {.name = "qwen3moe", .families = {"qwen3_moe"}},
      {.name = "gemma", .families = {"gemma"}, .activation = kGelu, .needs_tied_head = true},
      {.name = "gemma2",
       .families = {"gemma2"},
       .activation = kGelu,
       .needs_tied_head = true,
       .window_period = 2,
       .rescaled_at_layers = 46,
       .softcaps_attention = true},
      {.name = "gemma3",
       .families = {"gemma3_text"},
       .activation = kGelu,
       .window_period = 6,
       .rescaled_at_layers = 62}};
  std::vector<std::string> known;
  for (const GgufArchitecture& architecture : all) {
    if (std::ranges::count(architecture.families, family) > 0) return architecture;
    known.insert(known.end(), architecture.families.begin(), architecture.families.end());
  }
  reject("A {} model cannot be written as GGUF. The supported families are {}. Use the format hf.",
         family, joined(known));
}

class GgufPlanner {
 public:
  GgufPlanner(const models::StoredModel& model, GgufLayout& layout)
      : model_(model),
        spec_(model.spec()),
        target_(gguf_architecture(model.family().model_type)),
        layout_(layout) {}

  void plan() {
    layout_.architecture = target_.name;
    require_supported(spec_.tie_word_embeddings || !target_.needs_tied_head,
                      "a head that is not tied to the embedding");
    for (const nn::LayerSpec& layer : spec_.layers) check_layer(layer);
    add_sizes();
    add_rope();
    add_sliding_window();
    add_moe_metadata();
    list_tensors();
  }

 private:
  void require_supported(bool condition, std::string_view what) const {
    require(condition,
            "{}: llama.cpp cannot run a {} model with {}, so it cannot be written as GGUF. Use the "
            "format hf.",
            model_.config().source(), model_.family().model_type, what);
  }

  void check_layer(const nn::LayerSpec& layer) const {
    const nn::AttentionSpec& attention = layer.attention;
    const int64_t scaled_by = spec_.num_hidden_layers() == target_.rescaled_at_layers
                                  ? spec_.hidden_size / attention.num_heads
                                  : attention.head_dim;
    require_supported(std::abs(attention.scale * std::sqrt(scaled_by) - 1) < 1e-6,
                      "this query_pre_attn_scalar");
    require_supported(!target_.needs_default_head_dim ||
                          attention.num_heads * attention.head_dim == spec_.hidden_size,
                      "this head_dim");
    require_supported(
        target_.any_bias || (attention.qkv_proj.bias == target_.qkv_bias && !attention.o_proj.bias),
        "these biases in attention");
    require_supported(
        !target_.softcaps_attention || (attention.softcap > 0 && spec_.final_logit_softcapping > 0),
        "no softcapping");
    require_supported(
        layer.mlp.intermediate_size == 0 || layer.mlp.activation == target_.activation,
        "this activation");
    require_supported(layer.experts.has_value() == (spec_.experts() != nullptr),
                      "experts in only some layers");
    if (!layer.experts) return;
    require_supported(layer.experts->router.norm_topk_prob == target_.norm_topk_prob,
                      "this norm_topk_prob");
  }

  void add_sizes() {
    const nn::LayerSpec& layer = spec_.layers[0];
    const nn::AttentionSpec& attention = layer.attention;
    layout_.metadata = {{"vocab_size", spec_.vocab_size},
                        {"block_count", spec_.num_hidden_layers()},
                        {"context_length", model_.config().size("max_position_embeddings", 2048)},
                        {"embedding_length", spec_.hidden_size},
                        {"feed_forward_length", layer.mlp.intermediate_size > 0
                                                    ? layer.mlp.intermediate_size
                                                    : spec_.experts()->intermediate_size},
                        {"attention.head_count", attention.num_heads},
                        {"attention.head_count_kv", attention.num_kv_heads},
                        {"attention.key_length", attention.head_dim},
                        {"attention.value_length", attention.v_head_dim},
                        {"attention.layer_norm_rms_epsilon", spec_.final_norm.eps},
                        {"rope.dimension_count", attention.head_dim}};
    if (attention.softcap > 0) layout_.metadata["attn_logit_softcapping"] = attention.softcap;
    if (spec_.final_logit_softcapping > 0)
      layout_.metadata["final_logit_softcapping"] = spec_.final_logit_softcapping;
  }

  void add_rope() {
    const auto fields_of = [&](const nn::Rotary& rotary) {
      return Fields::parse(rotary.rope_parameters, model_.config().source());
    };
    const nn::Rotary& rotary = spec_.rotaries[0];
    const Fields rope = fields_of(rotary);
    const auto kind = rope.get<std::string>("rope_type");
    const auto theta = rope.get<double>("rope_theta");
    layout_.metadata["rope.freq_base"] = theta;
    if (target_.window_period > 0) {
      const Fields local = fields_of(spec_.rotaries.back());
      require_supported(local.get<std::string>("rope_type") == "default",
                        "scaled rotary embeddings in its sliding layers");
      layout_.metadata["rope.freq_base_swa"] = local.get<double>("rope_theta");
    }
    if (kind == "default") return;
    if (kind == "llama3" && target_.interleaved_rope) {
      const std::vector<double> inv_freq = rotary.frequencies(1);
      for (size_t pair = 0; pair < inv_freq.size(); ++pair)
        layout_.rope_freq_factors.push_back(
            std::pow(theta, -static_cast<double>(pair) / static_cast<double>(inv_freq.size())) /
            inv_freq[pair]);
      return;
    }
    require_supported((kind == "linear" || kind == "yarn") && rope.has("factor"),
                      formatted("the rope_type {}", kind));
    const auto factor = rope.get<double>("factor");
    layout_.metadata["rope.scaling.type"] = kind;
    layout_.metadata["rope.scaling.factor"] = factor;
    if (kind == "linear") return;
    require_supported(std::abs(rotary.attention_factor - 1 - 0.1 * std::log(factor)) < 1e-6 &&
                          rope.get("truncate", true) && rope.get("beta_fast", 32.0) == 32 &&
                          rope.get("beta_slow", 1.0) == 1,
                      "these settings of yarn");
    const std::string key = "original_max_position_embeddings";
    layout_.metadata["rope.scaling.original_context_length"] =
        model_.config().size(key, rope.size(key, context()));
  }

  [[nodiscard]] int64_t context() const {
    return std::get<int64_t>(layout_.metadata.at("context_length"));
  }

  void add_sliding_window() {
    int64_t window = 0;
    for (const nn::LayerSpec& layer : spec_.layers)
      window = std::max(window, layer.attention.window.size);
    if (target_.window_period > 0) {
      for (int64_t i = 0; i < spec_.num_hidden_layers(); ++i)
        require_supported(
            (spec_.layers[i].attention.window.size == 0) == ((i + 1) % target_.window_period == 0),
            "these layer_types");
      layout_.metadata["attention.sliding_window"] = window;
    } else if (window > 0 && window < context()) {
      layout_.metadata["context_length"] = window;
      layout_.notices.push_back(
          formatted("llama.cpp has no sliding window for this family, so the file's context is "
                    "that of the window, {} tokens.",
                    window));
    }
  }

  void add_moe_metadata() {
    const nn::MoeSpec* experts = spec_.experts();
    if (experts == nullptr) return;
    layout_.metadata["expert_count"] = experts->num_experts;
    layout_.metadata["expert_used_count"] = experts->router.top_k;
    layout_.metadata["expert_feed_forward_length"] = experts->intermediate_size;
    if (const int64_t shared = spec_.layers[0].mlp.intermediate_size; shared > 0)
      layout_.metadata["expert_shared_feed_forward_length"] = shared;
  }

  void list_tensors() {
    std::map<std::string, int64_t> heads;
    std::set<std::string> fp32_modules;
    std::map<std::string, std::string> stack_of;
    for (int64_t i = 0; i < spec_.num_hidden_layers(); ++i) {
      const nn::LayerSpec& layer = spec_.layers[i];
      if (target_.interleaved_rope) {
        heads[layer.attention.qkv_proj.names[0]] = layer.attention.num_heads;
        heads[layer.attention.qkv_proj.names[1]] = layer.attention.num_kv_heads;
      }
      if (!layer.experts) continue;
      fp32_modules.insert({layer.experts->router.linear.names[0], layer.mlp.shared_expert_gate});
      for (size_t role = 0; const char* name : {"gate_proj", "up_proj", "down_proj"}) {
        GgufTensor& stack = layout_.tensors.emplace_back(
            formatted("model.layers.{}.mlp.experts.{}.weight", i, name));
        for (int64_t expert = 0; expert < layer.experts->num_experts; ++expert) {
          stack.parts.push_back(formatted("{}.{}.{}.weight", layer.experts->name, expert,
                                          layer.experts->matrices.at(role)));
          stack_of[stack.parts.back()] = stack.name;
        }
        ++role;
      }
    }
    const bool zero_centered = spec_.final_norm.kind == nn::NormSpec::kRmsZeroCentered;
    for (const models::WeightBinding& tensor : model_.bindings()) {
      if (stack_of.contains(tensor.name)) continue;
      const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
      layout_.tensors.push_back(
          {.name = tensor.name,
           .parts = {tensor.name},
           .permuted_heads = heads[module],
           .offset = zero_centered && module.ends_with("norm") ? 1.0 : 0.0,
           .keep_fp32 = tensor.shape.size() == 1 || fp32_modules.contains(module),
           .is_lm_head = module == (spec_.tie_word_embeddings ? spec_.embedding : spec_.head)});
    }
  }

  const models::StoredModel& model_;
  const nn::DecoderSpec& spec_;
  const GgufArchitecture& target_;
  GgufLayout& layout_;
};

}  // namespace

GgufLayout::GgufLayout(const models::StoredModel& model) { GgufPlanner(model, *this).plan(); }

}  // namespace burnish::weights
