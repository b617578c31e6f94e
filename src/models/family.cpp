#include "burnish/models/family.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/quantized.h"

namespace burnish::models {

// Each is defined in the file of its name.
Family cohere();
Family deepseek_v3();
Family deepseek_v32();
Family deepseek_v4();
Family ernie4_5();
Family ernie4_5_moe();
Family gemma();
Family gemma2();
Family gemma3_text();
Family glm4();
Family glm4_moe();
Family gpt2();
Family gpt_oss();
Family granite();
Family llama();
Family llama4_text();
Family minimax();
Family mistral();
Family mixtral();
Family olmo2();
Family olmo3();
Family phi3();
Family qwen2();
Family qwen2_moe();
Family qwen3();
Family qwen3_5_moe_text();
Family qwen3_5_text();
Family qwen3_moe();
Family qwen3_next();
Family seed_oss();
Family smollm3();

std::span<const Family> families() {
  static const std::vector<Family> all{cohere(),       deepseek_v3(),
                                       deepseek_v32(), deepseek_v4(),
                                       ernie4_5(),     ernie4_5_moe(),
                                       gemma(),        gemma2(),
                                       gemma3_text(),  glm4(),
                                       glm4_moe(),     gpt2(),
                                       gpt_oss(),      granite(),
                                       llama(),        llama4_text(),
                                       minimax(),      mistral(),
                                       mixtral(),      olmo2(),
                                       olmo3(),        phi3(),
                                       qwen2(),        qwen2_moe(),
                                       qwen3(),        qwen3_5_moe_text(),
                                       qwen3_5_text(), qwen3_moe(),
                                       qwen3_next(),   seed_oss(),
                                       smollm3()};
  return all;
}

Fields language_config(const Fields& config) {
  const auto type = config.get<std::string>("model_type");
  const auto all = families();
  const auto family = std::ranges::find_if(
      all, [&](const Family& own) { return std::ranges::count(own.also_reads, type) > 0; });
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
  return {std::move(own), config.place()};
}

bool names_classifier(const Fields& config) {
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
  if (classifier && !names_classifier(config)) {
    config.fail("architectures",
                "is not that of a reward model. Use a ...ForSequenceClassification model");
  }
  if (!classifier && !architectures.empty() &&
      std::ranges::count(architectures, family->architecture) == 0) {
    config.fail("architectures",
                formatted("is not supported. Use a {} model", family->architecture));
  }
  for (const char* key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads",
                          "per_layer_config", "dual_chunk_attention_config", "rope_interleaved",
                          "use_mrope", "use_bidirectional_attention", "router_jitter_noise"}) {
    config.refuse_if_set(key);
  }
  require_known_quantization(config);
  if (!config.get("is_causal", true))
    config.fail("is_causal", "is not supported. Use a causal model");
  return *family;
}

}  // namespace burnish::models
