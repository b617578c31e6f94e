#pragma once

#include "burnish/models/family.h"

/// The forms in which a family's weights are published.
namespace burnish::models {

struct PretrainedWeights {
  /// Under the names and shapes that Burnish writes, without buffers or a second copy of a tied
  /// head.
  store::StoredTensors weights;
  store::StoredTensors preserved;  // as they are stored, under the names to write them by
  /// The copies of the embedding and the head in MTP layers that are read, each with its original.
  std::map<std::string, std::string> shared_weights;
};

PretrainedWeights open_pretrained(const store::Path& folder, const Family& family,
                                  const Fields& config, const nn::DecoderSpec& spec);

/// How the names of the tensors that `spec` has no place for begin.
std::vector<std::string> preserved_prefixes(const Family& family, const Fields& config,
                                            const nn::DecoderSpec& spec);

/// Whether both hold the same floats, in whatever type.
bool same_values(const store::StoredTensor& a, const store::StoredTensor& b);

}  // namespace burnish::models
