#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "burnish/data/images.h"

namespace burnish::data {

/// For each key, the rows of the queries that see it: [first, end).
struct Intervals {
  std::vector<int32_t> first;
  std::vector<int32_t> end;
};

/// What a loss is taken on: hidden state `state` should predict token `id`.
struct Targets {
  std::vector<int64_t> hidden_indices;
  std::vector<int64_t> ids;
  std::vector<int64_t> documents;
  std::vector<int64_t> mtp_depths;  // if set: the tokens that lie between the two
};

using TokenSpan = std::span<const int32_t>;

/// A prompt, and answers that each follow it alone.
struct CompletionGroup {
  TokenSpan prompt;
  std::vector<TokenSpan> completions;
  int64_t index = 0;             // with an answer's number, it keys dropout
  int64_t first_completion = 0;  // the number of the first of these
  Images images;                 // in the prompt

  [[nodiscard]] int64_t targets() const;
  /// With the prompt counted once for each answer.
  [[nodiscard]] int64_t tokens() const {
    return targets() + std::ssize(prompt) * std::ssize(completions);
  }
  /// Of the prompt's pictures and tokens, after what `hash` has.
  [[nodiscard]] Hash hash_prompt(Hash hash = {}) const;
  /// The prompt and its longest answer.
  [[nodiscard]] int64_t longest() const;
};

/// The one batch format: tokens end to end with no padding, and a mask of column intervals.
struct Batch {
  // For each token.
  std::vector<int64_t> tokens;
  std::vector<int64_t> positions;
  std::vector<int64_t> lengths;       // of its document; some RoPE scalings depend on it
  std::vector<int32_t> dropout_keys;  // keys its dropout; empty where dropout is off
  std::vector<float>
      multiplicity;  // the rows that it is part of: more in a shared prompt, 0 in filler
  std::vector<int64_t> rope_shifts;  // if set: how far pictures in a cache have put its RoPE back

  // For each key. Keys are the tokens themselves, or else the slots of a cache.
  Intervals visible;
  std::vector<int64_t> key_positions;

  Targets targets;
  Images images;

  [[nodiscard]] int64_t size() const { return std::ssize(tokens); }

  /// Adds a document that sees only itself, in causal order.
  void append(std::span<const int32_t> document);

  /// Adds the next tokens of a document of which `cached` are in a cache. The document's keys, old
  /// and new, take the slots from `first_slot` on, which lie after all earlier documents' keys.
  void append(std::span<const int32_t> next, int64_t cached, int64_t first_slot);

  /// Adds one copy of the prompt, which all the answers see, and a target for each of their tokens.
  /// With a `noise_seed`, each token gets a dropout key.
  void append(const CompletionGroup& exchange, std::optional<uint64_t> noise_seed);

  /// Adds the pictures of the document that starts at a token.
  void add_images(std::span<const Image> own, int64_t start);

  /// Has some queries see `count` keys of a cache, which lie after all earlier ones.
  void add_cached_keys(int64_t first_slot, int64_t count, int64_t first_position,
                       int64_t first_query, int64_t queries);

  /// For each token, the one so far on in its document, or past its end the token itself.
  [[nodiscard]] std::vector<int64_t> mtp_input_tokens(int64_t depth) const;
  /// Adds each target again for each depth up to `deepest`, where its document reaches so far back.
  void add_mtp_targets(int64_t deepest);

  /// The intervals, narrowed so that a query sees only the last `window` positions, or if
  /// `chunked`, those in its own stretch of that length. The window must cover any exchange with
  /// several answers.
  [[nodiscard]] Intervals within_window(int64_t window, bool chunked = false) const;
};

}  // namespace burnish::data
