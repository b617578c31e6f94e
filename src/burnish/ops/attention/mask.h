#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// A run of queries, and the run of keys that they see.
struct MaskBlock {
  int32_t query;
  int32_t query_end;
  int32_t key;
  int32_t key_end;
};

/// Blocks of one kind, with queries and keys in rising order, as one variable-length call takes.
struct BlockList {
  bool causal = false;  // a block's last query is level with its last key; else all see all
  int64_t window = 0;   // if not 0, a query sees at most this many keys
  std::vector<MaskBlock> blocks;
};

/// Covers each visible pair exactly once, or gives nothing if a few lists cannot. Packed documents
/// and windows take one list, and shared prompts two. `window` is the one that the mask may have.
std::optional<std::vector<BlockList>> decompose_mask(std::span<const int32_t> first,
                                                     std::span<const int32_t> end, int64_t window);

/// A list of blocks as flash attention takes it, on the device.
struct FlashCall {
  bool causal = false;
  int64_t window = 0;
  Tensor query_rows;    // int64: those to gather, or undefined if all take part
  Tensor key_rows;      // likewise
  Tensor cu_seqlens_q;  // int32 [blocks + 1], among those that take part
  Tensor cu_seqlens_k;
  Tensor seqused_k;  // int32 [blocks], only where keys are read in place around gaps
  int64_t max_seqlen_q = 0;
  int64_t max_seqlen_k = 0;
};

struct MaskLayout {
  int64_t queries = 0;
  int64_t window = 0;     // already applied to the intervals
  bool cached = false;    // the keys are a cache's slots, and get no gradient
  bool decoding = false;  // each row has one new token
};

/// FlashMask's column intervals: key j is hidden from the query rows before first[j] and from
/// end[j] on. Causal order, packed documents, windows and shared prompts are all of this form.
struct ColumnMask {
  Tensor first;       // int32 [keys]
  Tensor end;         // int32 [keys]
  Tensor host_first;  // copies that spare a read from the device; optional
  Tensor host_end;
  std::shared_ptr<const std::vector<FlashCall>> flash_calls;  // on a GPU, if the mask has that form
  bool decoding = false;

  static ColumnMask create(at::Device device, const std::vector<int32_t>& first,
                           const std::vector<int32_t>& end, const MaskLayout& layout);
};

}  // namespace burnish::ops
