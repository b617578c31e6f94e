#pragma once

#include "burnish/comm/mesh.h"
#include "burnish/store/folder_writer.h"

namespace burnish::store {

/// A FolderWriter for a distributed job. Each safetensors file is assigned to one rank, which
/// gathers its tensors from the others, so that all files are written in parallel.
class DistributedWriter {
 public:
  /// Every rank passes the same contents. `mesh` must outlive the writer. `writers` is a group of
  /// all ranks that no other thread uses meanwhile.
  DistributedWriter(FolderContents contents, const comm::Mesh& mesh, comm::Group writers);

  /// Clears the folder, and returns once every rank's files are on disk. If any rank fails, all
  /// throw. With several ranks, `release_sources` must run on another thread.
  std::map<std::string, Checksum> write(const Path& folder);
  /// Returns once the source tensors may be modified. A rank buffers at most `spare_bytes` of
  /// unwritten tensors, or one tensor if that is larger.
  void release_sources(int64_t spare_bytes);
  /// A blocking save: runs both `write` and `release_sources`.
  void write_now(const Path& folder);

 private:
  struct Transfer {
    int64_t writer = 0;
    int64_t after_bytes = 0;  // the size of that writer's earlier tensors
    const TensorSource* source = nullptr;
  };

  FolderContents local_contents();
  void wait_for_gather(TensorSource& source, int64_t index);

  const comm::Mesh& mesh_;
  comm::Group writers_;
  FolderContents contents_;
  std::vector<Transfer> transfers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t received_ = 0;  // tensors gathered to this rank so far
  int64_t held_bytes_ = 0;
  bool writer_stopped_ = false;
  bool sender_stopped_ = false;
  FolderWriter local_;
};

}  // namespace burnish::store
