// OLMo 3: OLMo 2 with three sliding-window layers for each global one. RoPE scaling applies to the
// global layers.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec olmo3_spec(const Fields& config) {
  return olmo2_decoder(
      config, {.rope = RopeDefaults{.max_positions = 2048, .theta = 5e5, .local_theta = 5e5},
               .windows = windows_from_layer_types(config, read_sliding_window(config, 4096),
                                                   all_but_every(4))});
}

}  // namespace

Family olmo3() { return {"olmo3", "Olmo3ForCausalLM", "OLMo 3", olmo3_spec}; }

}  // namespace burnish::models
