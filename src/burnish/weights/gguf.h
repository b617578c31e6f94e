#pragma once

#include <map>
#include <variant>

#include "burnish/models/io/stored_model.h"

/// A model in llama.cpp's terms. Its architectures fix much that a config leaves open, so whatever
/// would be computed in another way there is refused.
namespace burnish::models {

struct GgufTensor {
  std::string name;                // as in Hugging Face's models
  std::vector<std::string> parts;  // the tensor itself, or one for each expert
  int64_t permuted_heads = 0;      // if not 0, each head's two halves of rows take turns
  double offset = 0;               // to add
  bool keep_fp32 = false;          // it stays in fp32
  bool is_lm_head = false;
};

struct GgufLayout {
  explicit GgufLayout(const StoredModel& model);

  std::string architecture;
  /// The keys go after the architecture's name.
  std::map<std::string, std::variant<int64_t, double, std::string>> metadata;
  std::vector<double> rope_freq_factors;  // of each rate, if they have no formula there
  std::vector<GgufTensor> tensors;
  std::vector<std::string> notices;
};

}  // namespace burnish::models
