#pragma once

#include <thread>
#include <vector>

#include "burnish/store/files.h"

namespace burnish::store {

/// Keeps other writers out of an output folder. The lock is the kernel's, so it ends with its
/// process, however that ends. A thread that holds a folder may lock it again.
class FolderLock {
 public:
  static constexpr const char* kFile = ".burnish-lock";

  /// Makes the folder if need be. Throws InputError at once if another writer holds it.
  explicit FolderLock(const Path& folder);
  ~FolderLock() { release(); }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// Removes the lock's file, and any folder that was made for it and has stayed empty.
  void release();

 private:
  bool try_lock(const Path& shown);
  static void forget_all();

  Path folder_;
  std::vector<Path> made_;  // innermost first
  std::thread::id thread_ = std::this_thread::get_id();
  int descriptor_ = -1;
};

}  // namespace burnish::store
