#include "burnish/store/folder_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <mutex>
#include <utility>

#include "burnish/core/error.h"

namespace burnish::store {
namespace {

namespace fs = std::filesystem;

constexpr int kLockAttempts = 1000;

std::mutex locks_mutex;
std::vector<FolderLock*> held_locks;

bool is_file_at(int descriptor, const Path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

void write_owner(int descriptor) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string holder = formatted("process {} on {}\n", getpid(), host.data());
  // Only the other writer's message needs it, so a full disk is left for the run to report.
  [[maybe_unused]] const ssize_t written = pwrite(descriptor, holder.data(), holder.size(), 0);
}

}  // namespace

FolderLock::FolderLock(const Path& folder) {
  // A forked child shares the lock, and would keep it after its parent was killed.
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { locks_mutex.lock(); }, [] { locks_mutex.unlock(); }, drop_after_fork);
  require_writable(folder);
  folder_ = fs::absolute(folder);
  const std::scoped_lock guard(locks_mutex);
  if (std::ranges::any_of(held_locks, [&](const FolderLock* other) {
        return other->thread_ == thread_ && is_file_at(other->descriptor_, folder_ / kFile);
      }))
    return;
  std::error_code ignored;
  for (Path path = folder_; !fs::exists(path, ignored) && path.has_relative_path();
       path = path.parent_path())
    created_.push_back(path);
  for (int attempt = 1; !try_lock(folder); ++attempt) {
    require(attempt < kLockAttempts,
            "{} cannot be locked, because another process keeps deleting it. Choose another "
            "output_dir.",
            folder.string());
  }
  held_locks.push_back(this);
}

/// Returns false if the previous holder removed the lock file or the folder meanwhile.
bool FolderLock::try_lock(const Path& display_path) {
  const Path file = folder_ / kFile;
  std::error_code create_error;
  fs::create_directories(folder_, create_error);
  if (create_error == std::errc::no_such_file_or_directory ||
      create_error == std::errc::file_exists)
    return false;
  require(!create_error, "The output folder {} cannot be created: {}. Choose another output_dir.",
          display_path.string(), create_error.message());
  // NFS locks only a file that is open for writing, and never a folder.
  const int descriptor = open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (descriptor < 0) {
    const int error = errno;
    require(
        error == ENOENT,
        "{} cannot be opened: {}. Remove it if nothing runs there, or choose another output_dir.",
        file.string(), std::generic_category().message(error));
    return false;
  }
  // Any other error means a file system with no locks, such as Lustre mounted with noflock.
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor);
    std::string holder;
    std::getline(std::ifstream(file), holder);
    reject(
        "{} is in use by another run, export or merge{}. Wait for it to end, or choose another "
        "output_dir.",
        display_path.string(), holder.empty() ? "" : formatted(" ({:.300})", holder));
  }
  if (!is_file_at(descriptor, file)) {
    close(descriptor);
    return false;
  }
  write_owner(descriptor);
  descriptor_ = descriptor;
  return true;
}

void FolderLock::release() {
  const std::scoped_lock guard(locks_mutex);
  if (descriptor_ < 0) return;
  std::erase(held_locks, this);
  // Unlinked while still locked, so that nobody can end up holding a lock on an unlinked file.
  if (is_file_at(descriptor_, folder_ / kFile)) unlink((folder_ / kFile).c_str());
  close(std::exchange(descriptor_, -1));
  for (const Path& path : created_) rmdir(path.c_str());
}

void FolderLock::drop_after_fork() {
  for (FolderLock* lock : held_locks) close(std::exchange(lock->descriptor_, -1));
  held_locks.clear();
  locks_mutex.unlock();
}

}  // namespace burnish::store
