#pragma once

#include <map>
#include <span>

#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/nn/spec.h"

namespace burnish::nn {

/// Where each query finds the tokens before it, by their positions. A token's slot is its place in
/// the batch, or else in the cache. A query's lie in at most two runs: a prompt that it may share,
/// and its own.
class SlotMapping {
 public:
  /// The whole blocks of some length that the batch's tokens complete.
  struct Blocks {
    Tensor ends;     // [blocks]: the last token's slot
    Tensor members;  // [blocks, 2 * length]: the slots of the block before, or -1, and its own
    Tensor cos_sin;  // of its first position
  };

  SlotMapping() = default;
  /// `slots` are the tokens', and empty if there is no cache.
  SlotMapping(const DecoderSpec& model, const data::Batch& batch, std::span<const int64_t> slots,
              const ContextSplit& split, at::Device device);

  /// The most positions that any context rank's query sees.
  [[nodiscard]] int64_t max_length() const { return max_length_; }
  /// This rank's queries, in runs that find each position in the same slot.
  [[nodiscard]] const std::vector<comm::Range>& runs() const { return runs_; }
  [[nodiscard]] int64_t position(int64_t query) const { return positions_[query]; }
  [[nodiscard]] const Blocks& blocks(int64_t length) const { return blocks_.at(length); }

  // These three give int32 slots, a row for each query, with -1 for a position that it cannot see.
  [[nodiscard]] Tensor slots(const Tensor& positions, const comm::Range& queries) const;
  [[nodiscard]] Tensor window(int64_t length) const;
  [[nodiscard]] Tensor block_ends(int64_t length) const;

  /// The last positions of the first `count` blocks.
  [[nodiscard]] Tensor end_positions(int64_t length, int64_t count) const;

 private:
  int64_t max_length_ = 0;
  std::vector<comm::Range> runs_;
  std::vector<int64_t> positions_;
  Tensor query_runs_;  // int32 [queries, 4]: a position, and then a Line
  std::map<int64_t, Blocks> blocks_;
};

}  // namespace burnish::nn
