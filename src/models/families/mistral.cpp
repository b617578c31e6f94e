#include "burnish/models/standard.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_mistral(const Fields& config) {
  const int64_t window = read_window(config, 4096);
  return standard_decoder(
      config, {.kv_heads = 8,
               .rope = {131072},
               .windows = windows_by_type(config, window, [=](int64_t) { return window > 0; })});
}

}  // namespace

Family mistral() {
  return {"mistral", "MistralForCausalLM", "Mistral, Mistral NeMo, Ministral", describe_mistral};
}

}  // namespace burnish::models
