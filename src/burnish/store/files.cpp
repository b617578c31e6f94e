#include "burnish/store/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <functional>
#include <system_error>
#include <utility>

#include "burnish/core/error.h"
#include "burnish/core/format.h"

namespace burnish::store {
namespace {

namespace fs = std::filesystem;

std::string last_error() { return std::generic_category().message(errno); }

/// Makes a rename durable. Some file systems cannot sync a folder, which is no reason to stop.
void sync_parent(const Path& path) {
  const int folder = open(fs::absolute(path).parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

/// Calls `transfer(bytes done)`, a pread or pwrite, until all bytes are transferred.
void transfer_all(size_t bytes, const Path& folder,
                  const std::function<ssize_t(size_t)>& transfer) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) {
      throw RunError(formatted("A scratch file in {} failed: {}. Check the disk.", folder.string(),
                               last_error()));
    }
    done += moved;
  }
}

}  // namespace

Path partial_path(const Path& path) {
  return path.parent_path() / ("." + path.filename().string() + ".partial");
}

AtomicFile::AtomicFile(Path path) : AtomicFile(std::move(path), {}) {}

AtomicFile::AtomicFile(Path path, Path partial)
    : path_(std::move(path)),
      partial_(partial.empty() ? partial_path(path_) : std::move(partial)),
      descriptor_(open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail();
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  unlink(partial_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) bytes.remove_prefix(written);
  }
}

void AtomicFile::start_flush() const {
#ifdef __linux__
  sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
}

void AtomicFile::set_mtime(int64_t seconds) {
  const std::array<timespec, 2> times{{{0, UTIME_NOW}, {seconds, 0}}};
  if (futimens(descriptor_, times.data()) != 0) fail();
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0) fail();
  if (rename(partial_.c_str(), path_.c_str()) != 0) fail();
  sync_parent(path_);
}

void AtomicFile::fail() const {
  throw RunError(formatted("{} could not be written: {}. Check the disk's space and permissions.",
                           path_.string(), last_error()));
}

void write_files(const Path& folder, const Files& files) {
  fs::create_directories(folder);
  for (const auto& [name, bytes] : files) {
    const Path relative = Path(name).lexically_normal();
    expect(relative.is_relative() && !relative.empty() && *relative.begin() != "..",
           "write_files: '{}' is not a name inside the folder", name);
    fs::create_directories((folder / relative).parent_path());
    AtomicFile file(folder / relative);
    file.write(bytes);
    file.commit();
  }
}

void move_file(const Path& from, const Path& to) {
  fs::create_directories(to.parent_path());
  fs::rename(from, to);
  sync_parent(to);
}

void commit_folder(const Path& folder) {
  const Path replaced = partial_path(folder.string() + ".old");
  fs::remove_all(replaced);
  if (fs::exists(folder)) fs::rename(folder, replaced);
  move_file(partial_path(folder), folder);
  fs::remove_all(replaced);
}

int open_tmpfile(const Path& folder) {
  std::string name = (folder / ".burnish-XXXXXX").string();
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor >= 0) unlink(name.c_str());
  return descriptor;
}

ScratchFile::ScratchFile(const Path& folder, int64_t bytes) : folder_(folder) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  descriptor_ = open_tmpfile(folder);
  const int error = descriptor_ < 0 ? errno : posix_fallocate(descriptor_, 0, bytes);
  if (error == 0) return;
  if (descriptor_ >= 0) close(descriptor_);
  reject("{} cannot hold a scratch file of {}: {}. Free some space, or choose another folder.",
         folder.string(), format_bytes(static_cast<double>(bytes)),
         std::generic_category().message(error));
}

ScratchFile::~ScratchFile() { close(descriptor_); }

void ScratchFile::read(int64_t offset, void* into, size_t bytes) const {
  transfer_all(bytes, folder_, [&](size_t done) {
    return pread(descriptor_, static_cast<char*>(into) + done, bytes - done, offset + done);
  });
}

void ScratchFile::write(int64_t offset, const void* from, size_t bytes) const {
  transfer_all(bytes, folder_, [&](size_t done) {
    return pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
  });
}

void require_writable(const Path& folder) {
  require(!folder.empty(), "The output folder has no name. Set output_dir.");
  std::error_code ignored;
  Path nearest = fs::absolute(folder);
  // Permission bits say nothing of read-only mounts or of root, so try to create a file.
  int descriptor = open_tmpfile(nearest);
  while (descriptor < 0 && errno == ENOENT && nearest.has_relative_path()) {
    if (fs::is_symlink(nearest, ignored)) break;  // a dangling link
    nearest = nearest.parent_path();
    descriptor = open_tmpfile(nearest);
  }
  if (descriptor < 0) {
    reject("The output folder {} cannot be written ({}: {}). Choose another output_dir.",
           folder.string(), nearest.string(), last_error());
  }
  close(descriptor);
}

}  // namespace burnish::store
