#include "burnish/models/family.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/families/shared.h"
#include "burnish/models/io/dequantize.h"

namespace burnish::models {

// Each is defined in the file of its name, or of the family that it is a form of.
Family cohere();
Family deepseek_v3();
Family deepseek_v32();
Family deepseek_v4();
Family ernie4_5();
Family ernie4_5_moe();
Family ernie4_5_vl_moe();
Family gemma();
Family gemma2();
Family gemma3();
Family glm4();
Family glm4_moe();
Family gpt2();
Family gpt_oss();
Family granite();
Family idefics3();
Family llama4_text();
Family minimax();
Family mistral();
Family mixtral();
Family olmo2();
Family olmo3();
Family paddleocr_vl();
Family phi3();
Family qwen2();
Family qwen2_5_vl();
Family qwen2_moe();
Family qwen3();
Family qwen3_5_moe_text();
Family qwen3_5_text();
Family qwen3_moe();
Family qwen3_next();
Family qwen3_vl();
Family qwen3_vl_moe();
Family seed_oss();
Family smollm3();
Family smolvlm();

std::span<const Family> families() {
  static const std::vector<Family> all{cohere(),           deepseek_v3(),  deepseek_v32(),
                                       deepseek_v4(),      ernie4_5(),     ernie4_5_moe(),
                                       ernie4_5_vl_moe(),  gemma(),        gemma2(),
                                       gemma3(),           gemma3_text(),  glm4(),
                                       glm4_moe(),         gpt2(),         gpt_oss(),
                                       granite(),          idefics3(),     llama(),
                                       llama4_text(),      minimax(),      mistral(),
                                       mixtral(),          olmo2(),        olmo3(),
                                       paddleocr_vl(),     phi3(),         qwen2(),
                                       qwen2_5_vl(),       qwen2_moe(),    qwen3(),
                                       qwen3_5_moe_text(), qwen3_5_text(), qwen3_moe(),
                                       qwen3_next(),       qwen3_vl(),     qwen3_vl_moe(),
                                       seed_oss(),         smollm3(),      smolvlm()};
  return all;
}

Fields language_config(const Fields& config) {
  const auto type = config.get<std::string>("model_type");
  const auto all = families();
  const auto family = std::ranges::find_if(
      all, [&](const Family& own) { return std::ranges::count(own.aliases, type) > 0; });
  if (family == all.end()) return config;
  Json own = config.has("text_config") ? config.object("text_config").json() : config.json();
  for (const char* key : {"architectures", "tie_word_embeddings", "dtype", "torch_dtype",
                          "quantization_config", "bos_token_id", "eos_token_id"}) {
    if (config.has(key) && !own.contains(key)) own[key] = config.json()[key];
  }
  own["model_type"] = family->model_type;
  const auto architectures = config.get<std::vector<std::string>>("architectures", {});
  if (!architectures.empty() && architectures[0].ends_with("ForConditionalGeneration"))
    own["architectures"] = {family->architecture};
  return {std::move(own), config.source()};
}

bool is_classifier(const Fields& config) {
  return std::ranges::any_of(
      config.get<std::vector<std::string>>("architectures", {}),
      [](const std::string& name) { return name.ends_with("ForSequenceClassification"); });
}

const Family& family_of(const Fields& config, bool classifier) {
  const auto all = families();
  const auto family =
      std::ranges::find(all, config.get<std::string>("model_type"), &Family::model_type);
  if (family == all.end()) {
    std::vector<std::string> known;
    for (const Family& other : all) known.push_back(other.model_type);
    config.fail(
        "model_type",
        formatted("is not a supported architecture. Use a model of one of: {}", joined(known)));
  }
  const auto architectures = config.get<std::vector<std::string>>("architectures", {});
  if (classifier && !is_classifier(config)) {
    config.fail("architectures",
                "is not that of a reward model. Use a ...ForSequenceClassification model");
  }
  if (!classifier && !architectures.empty() &&
      std::ranges::count(architectures, family->architecture) == 0 &&
      std::ranges::count(family->legacy_architectures, architectures[0]) == 0) {
    config.fail("architectures",
                formatted("is not supported. Use a {} model", family->architecture));
  }
  reject_unsupported_fields(config);
  check_quantization_config(config);
  return *family;
}

void reject_unsupported_fields(const Fields& config) {
  for (const char* key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads",
                          "per_layer_config", "dual_chunk_attention_config", "rope_interleaved",
                          "use_mrope", "use_bidirectional_attention", "router_jitter_noise"}) {
    config.reject_if_set(key);
  }
  if (!config.get("is_causal", true))
    config.fail("is_causal", "is not supported. Use a causal model");
}

Fields with_text_field(const Fields& config, const std::string& key, const Json& value) {
  Json changed = config.json();
  if (config.has("text_config")) changed["text_config"][key] = value;
  if (!config.has("text_config") || config.has(key) || key == "tie_word_embeddings")
    changed[key] = value;
  return {std::move(changed), config.source()};
}

std::string Family::internal_name(const std::string& stored) const {
  if (wrapper_prefix && stored.starts_with(wrapper_prefix->first))
    return wrapper_prefix->second + stored.substr(wrapper_prefix->first.size());
  std::string name = stored;
  size_t longest = 0;
  for (const auto& [theirs, ours] : checkpoint_prefixes) {
    for (const std::string* start : {&theirs, &ours}) {
      if (start->size() <= longest || !stored.starts_with(*start)) continue;
      longest = start->size();
      name = ours + stored.substr(longest);
    }
  }
  return name;
}

std::string Family::checkpoint_name(const std::string& own) const {
  std::string name = own;
  size_t longest = 0;
  for (const auto& [theirs, ours] : checkpoint_prefixes) {
    if (ours.size() <= longest || !own.starts_with(ours)) continue;
    longest = ours.size();
    name = theirs + own.substr(longest);
  }
  return name;
}

std::string Family::wrapped_name(const std::string& own) const {
  if (!wrapper_prefix || !own.starts_with(wrapper_prefix->second)) return own;
  return wrapper_prefix->first + own.substr(wrapper_prefix->second.size());
}

bool Family::is_preserved(const std::string& own) const {
  return std::ranges::any_of(preserved_prefixes,
                             [&](const auto& start) { return own.starts_with(start); });
}

}  // namespace burnish::models
