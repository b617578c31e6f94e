// The list of supported families. It is explicit because a linker drops the objects of a static
// library that nothing refers to, and with them any self-registration.

#include "burnish/models/families/shared.h"

namespace burnish::models {

// Each is defined in the file named for its model_type. shared.h declares the ones that other
// families build on.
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

}  // namespace burnish::models
