#pragma once

#include <string>
#include <vector>

#include "burnish/core/fields.h"

namespace burnish::train {

/// What a DeepSpeed config comes to.
struct DeepSpeedSettings {
  std::string options;  // a JSON object, under Burnish's option names
  std::vector<std::string> notices;
};

/// `given` holds the options that the user set. "auto" in the config leaves an option as it is,
/// and any other value that differs from a given one is refused.
DeepSpeedSettings read_deepspeed(const Fields& config, const Fields& given);

}  // namespace burnish::train
