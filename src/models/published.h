#pragma once

#include "burnish/models/family.h"

/// The forms in which a family's weights are published.
namespace burnish::models {

struct Published {
  /// Under the names and shapes that Burnish writes, without buffers or a second copy of a tied
  /// head.
  store::StoredTensors weights;
  std::vector<std::string> left_out;  // how the names of the parts that are not read begin
};

Published open_published(const store::Path& folder, const Family& family, const Fields& config,
                         const nn::DecoderSpec& spec);

}  // namespace burnish::models
