#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace burnish::store {

using Path = std::filesystem::path;

/// File names and their contents.
using Files = std::map<std::string, std::string>;

/// A file that appears under its name only once it is complete and synced. Until `commit`, any
/// existing file of that name is untouched. Failures throw RunError.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  /// With an explicit temporary name, for when several processes may write the same file.
  AtomicFile(Path path, Path partial);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  /// Starts asynchronous writeback, so that `commit` has less to wait for.
  void start_flush() const;
  /// Call after the last `write`.
  void set_mtime(int64_t seconds);
  void commit();

 private:
  [[noreturn]] void fail() const;

  Path path_;
  Path partial_;
  int descriptor_;
};

/// Writes each file atomically, creating the folder if needed.
void write_files(const Path& folder, const Files& files);

/// Renames durably, creating the parent of `to` if needed.
void move_file(const Path& from, const Path& to);

/// The hidden name under which a file or folder is written before it is renamed.
Path partial_path(const Path& path);

/// Renames the finished `partial_path(folder)` to `folder`, replacing any existing one.
void commit_folder(const Path& folder);

/// The descriptor of a new unlinked file, or -1.
int open_tmpfile(const Path& folder);

/// An unlinked, preallocated file, which disappears when it is closed or the process dies.
/// Concurrent reads are safe.
class ScratchFile {
 public:
  /// Zero-filled. Throws InputError if the disk lacks the space.
  ScratchFile(const Path& folder, int64_t bytes);
  ~ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  void read(int64_t offset, void* into, size_t bytes) const;
  void write(int64_t offset, const void* from, size_t bytes) const;

 private:
  Path folder_;
  int descriptor_ = -1;
};

/// Throws InputError unless the folder is writable or can be created. Creates nothing.
void require_writable(const Path& folder);

}  // namespace burnish::store
