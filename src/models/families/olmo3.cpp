#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_olmo3(const Fields& config) {
  return olmo2_decoder(
      config, {.rope = RopeStyle{.positions = 2048, .theta = 5e5, .local_theta = 5e5},
               .windows = windows_by_type(config, read_window(config, 4096), all_but_each(4))});
}

}  // namespace

Family olmo3() { return {"olmo3", "Olmo3ForCausalLM", "OLMo 3", describe_olmo3}; }

}  // namespace burnish::models
