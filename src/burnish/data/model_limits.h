#pragma once

#include <cstdint>
#include <string>

#include "burnish/core/error.h"

/// What is said of a row that a model cannot take.
namespace burnish::data {

/// 0 is no limit.
inline void require_max_length(int64_t max_length) {
  require(max_length == 0 || max_length >= 2,
          "max_length is {}, but it takes 2 tokens to predict one. Raise it.", max_length);
}

[[noreturn]] inline void reject_length(const std::string& place, int64_t length,
                                       int64_t positions) {
  reject("{} has {} tokens, but the model has only {} positions. Set max_length to that.", place,
         length, positions);
}

[[noreturn]] inline void reject_token_id(const std::string& place, int64_t id, int64_t vocab_size) {
  reject(
      "{} has the id {}, but the model's vocabulary has {} tokens. Use the model's own "
      "tokenizer.",
      place, id, vocab_size);
}

}  // namespace burnish::data
