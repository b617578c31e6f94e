#pragma once

#include <condition_variable>
#include <mutex>

#include "burnish/store/checksum.h"
#include "burnish/store/safetensors.h"

namespace burnish::store {

constexpr int64_t kShardBytes = 5'000'000'000;

/// What a folder is to hold. Its tensors are not read until they are written.
struct FolderContents {
  Files files;
  std::map<std::string, std::vector<TensorSource>> tensor_files;
  int64_t shard_bytes = kShardBytes;
  int64_t num_writers = 1;  // that the shards of each set of tensors are to keep busy

  /// As `stem`.safetensors, or if that would pass `shard_bytes`, as shards with an index under
  /// Hugging Face's names. No tensor is split.
  void add_tensors(const std::string& stem, std::vector<TensorSource> tensors,
                   bool may_shard = true);
};

/// Writes a folder's files on one thread, while another may be waiting to change the tensors.
class FolderWriter {
 public:
  explicit FolderWriter(FolderContents contents);

  /// Returns once every file is on the disk. Call it once.
  std::map<std::string, Checksum> write(const Path& folder);

  /// Returns once `write` has no more need of the tensors' sources, or has failed. To that end it
  /// copies what `write` has not reached, from the far end, into at most `spare_bytes` of memory.
  void release_sources(int64_t spare_bytes);

 private:
  struct Slot {
    FileChunk chunk;
    const std::string* file;
    Tensor copy;
  };

  std::map<std::string, Checksum> write_tensor_files(const Path& folder);
  void stop_reading();

  FolderContents contents_;
  std::vector<Slot> slots_;
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t written_ = 0;       // slots that are done with
  size_t begun_ = 0;         // those, and the one being written
  size_t first_copied_ = 0;  // from here on, slots are copied or being copied
  bool copying_ = false;     // of the first of them
};

}  // namespace burnish::store
