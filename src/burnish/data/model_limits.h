#pragma once

#include <cstdint>
#include <string>

#include "burnish/core/error.h"

/// Errors for examples that exceed a model's limits.
namespace burnish::data {

/// 0 means no limit.
inline void require_max_length(int64_t max_length) {
  require(max_length == 0 || max_length >= 2,
          "max_length must be at least 2 (one input token and one target), but is {}. Raise it.",
          max_length);
}

[[noreturn]] inline void reject_length(const std::string& location, int64_t length,
                                       int64_t positions) {
  reject("{} has {} tokens, but the model has only {} positions. Set max_length to that.", location,
         length, positions);
}

[[noreturn]] inline void reject_token_id(const std::string& location, int64_t id,
                                         int64_t vocab_size) {
  reject(
      "{} has the id {}, but the model's vocabulary has {} tokens. Use the model's own "
      "tokenizer.",
      location, id, vocab_size);
}

}  // namespace burnish::data
