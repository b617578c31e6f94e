#pragma once

#include <map>
#include <variant>

#include "burnish/models/io/stored_model.h"

/// Maps a model to a llama.cpp architecture, for GGUF export. Those hard-code much that a config
/// leaves open, so any model that llama.cpp would compute differently is rejected.
namespace burnish::weights {

struct GgufTensor {
  std::string name;                // the Hugging Face name
  std::vector<std::string> parts;  // the tensor itself, or one for each expert
  int64_t permuted_heads = 0;      // if not 0, interleave the two halves of each head's rows
  double offset = 0;               // added to every value, for zero-centered norm weights
  bool keep_fp32 = false;
  bool is_lm_head = false;
};

struct GgufLayout {
  explicit GgufLayout(const models::StoredModel& model);

  std::string architecture;
  /// Keys are relative: the file prefixes them with the architecture's name.
  std::map<std::string, std::variant<int64_t, double, std::string>> metadata;
  std::vector<double> rope_freq_factors;  // a divisor for each frequency, for llama3 scaling
  std::vector<GgufTensor> tensors;
  std::vector<std::string> notices;
};

}  // namespace burnish::weights
