#pragma once

#include <thread>
#include <vector>

#include "burnish/store/files.h"

namespace burnish::store {

/// Keeps other writers out of an output folder. It uses flock, so the lock is released however the
/// process exits. It is reentrant within a thread.
class FolderLock {
 public:
  static constexpr const char* kFile = ".burnish-lock";

  /// Creates the folder if needed. Does not block: throws InputError if another writer holds it.
  explicit FolderLock(const Path& folder);
  ~FolderLock() { release(); }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// Removes the lock file, and any folders created for it that are still empty.
  void release();

 private:
  bool try_lock(const Path& display_path);
  static void drop_after_fork();

  Path folder_;
  std::vector<Path> created_;  // innermost first
  std::thread::id thread_ = std::this_thread::get_id();
  int descriptor_ = -1;
};

}  // namespace burnish::store
