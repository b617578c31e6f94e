#pragma once

#include <optional>
#include <span>

#include "burnish/store/folder_lock.h"
#include "burnish/store/folder_writer.h"

namespace burnish::weights {

/// Called now and then with the share of the work that is done. It may throw, to stop the work.
using Progress = std::function<void(double done)>;

/// The folder that a merge or an export goes to. Files are written aside, and appear only once all
/// are whole. If it is dropped before `commit`, nothing has changed.
class OutputFolder {
 public:
  /// Locks the folder until `commit` or `discard`. Refuses one that holds one of the files
  /// `inputs`, an adapter or a checkpoint, and without `overwrite` any that is not empty.
  OutputFolder(const store::Path& folder, std::span<const store::Path> inputs, bool overwrite);
  ~OutputFolder() { discard(); }
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  /// Makes the empty folder to write in, given that the disk has room for `bytes`.
  const store::Path& begin(int64_t bytes);
  /// Begins, writes the contents there, and returns that folder.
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
