#pragma once

#include "burnish/comm/mesh.h"
#include "burnish/store/folder_writer.h"

namespace burnish::store {

/// A FolderWriter for all ranks of a job. Each file of tensors has one writer, to which the ranks
/// send their parts of each tensor, so that all files are written at once.
class DistributedWriter {
 public:
  /// Every rank gives the same contents. The mesh must outlive the writer, and
  /// `writers` is a group of all its ranks that no other thread uses meanwhile.
  DistributedWriter(FolderContents contents, const comm::Mesh& mesh, comm::Group writers);

  /// Starts from an empty folder, and returns once every rank's files are on the disk. If any rank
  /// fails, all throw. With several ranks, it needs `release_sources` to run on another thread.
  std::map<std::string, Checksum> write(const Path& folder);
  /// Returns once the tensors may change. A rank holds what it is yet to write in at most
  /// `spare_bytes`, or else one tensor at a time.
  void release_sources(int64_t spare_bytes);
  /// Both of those, for a caller with nothing else to do.
  void write_now(const Path& folder);

 private:
  struct Transfer {
    int64_t writer = 0;
    int64_t after_bytes = 0;  // of that writer's earlier tensors
    const TensorSource* source = nullptr;
  };

  FolderContents local_contents();
  void wait_for_gather(TensorSource& source, int64_t number);

  const comm::Mesh& mesh_;
  comm::Group writers_;
  FolderContents contents_;
  std::vector<Transfer> transfers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t received_ = 0;  // of this rank's own tensors
  int64_t held_bytes_ = 0;
  bool writer_stopped_ = false;
  bool sender_stopped_ = false;
  FolderWriter local_;
};

}  // namespace burnish::store
