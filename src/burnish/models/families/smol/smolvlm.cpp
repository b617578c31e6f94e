// SmolVLM2: the Idefics3 architecture under its own model_type.

#include "burnish/models/families/shared.h"

namespace burnish::models {

Family smolvlm() {
  return {"smolvlm", "SmolVLMForConditionalGeneration", "SmolVLM2", idefics3().make_spec};
}

}  // namespace burnish::models
