#pragma once

#include <condition_variable>
#include <mutex>

#include "burnish/store/checksum.h"
#include "burnish/store/safetensors.h"

namespace burnish::store {

constexpr int64_t kShardBytes = 5'000'000'000;

/// The files to write to a folder. Tensors are not read until they are written.
struct FolderContents {
  Files files;
  std::map<std::string, std::vector<TensorSource>> tensor_files;
  int64_t shard_bytes = kShardBytes;
  int64_t num_writers = 1;  // tensors are split into enough shards to keep this many busy

  /// Adds `stem`.safetensors or, past `shard_bytes`, shards and an index under Hugging Face's
  /// names. No tensor is split.
  void add_tensors(const std::string& stem, std::vector<TensorSource> tensors,
                   bool may_shard = true);
};

/// Writes a folder on a background thread, while the training thread waits to modify the tensors.
class FolderWriter {
 public:
  explicit FolderWriter(FolderContents contents);

  /// Returns once every file is on disk. Call it once.
  std::map<std::string, Checksum> write(const Path& folder);

  /// Returns once `write` no longer needs the source tensors, or has failed. To return sooner, it
  /// snapshots unwritten chunks, last first, into at most `spare_bytes` of memory.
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
  size_t written_ = 0;       // slots fully written
  size_t begun_ = 0;         // those, plus the one being written
  size_t first_copied_ = 0;  // from here on, slots are copied or being copied
  bool copying_ = false;     // whether slot `first_copied_` is still being copied
};

}  // namespace burnish::store
