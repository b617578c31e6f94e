#pragma once

#include <optional>
#include <span>

#include "burnish/store/folder_lock.h"
#include "burnish/store/folder_writer.h"

namespace burnish::weights {

/// Called periodically with the fraction done. It may throw to cancel.
using Progress = std::function<void(double done)>;

/// The output folder of a merge or an export. Files go to a staging folder, and appear only on
/// `commit`. Destroying it before that leaves the folder unchanged.
class OutputFolder {
 public:
  /// Locks the folder until `commit` or `discard`. Rejects a folder that holds one of `inputs`, an
  /// adapter or a checkpoint, and without `overwrite` any that is not empty.
  OutputFolder(const store::Path& folder, std::span<const store::Path> inputs, bool overwrite);
  ~OutputFolder() { discard(); }
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  /// Creates the empty staging folder, and checks that the disk has `bytes` free.
  const store::Path& begin(int64_t bytes);
  /// Calls `begin`, writes the contents, and returns the staging folder.
  const store::Path& write(const store::FolderContents& contents, const Progress& progress);
  /// The folder's files that `commit` would change or remove.
  [[nodiscard]] std::vector<store::Path> replaced() const;
  void commit();
  void discard();

 private:
  std::optional<store::FolderLock> lock_;
  store::Path folder_;
  store::Path staging_;
  bool begun_ = false;
};

}  // namespace burnish::weights
