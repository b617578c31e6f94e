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

/// A file that appears under its name only when it is whole and on the disk. Until `commit`, any
/// earlier file of that name is untouched. Failures throw RunError.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  /// Under a hidden name of the caller's choice, where several processes may write the same file.
  AtomicFile(Path path, Path partial);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  /// Has the disk start on what was written so far, so that `commit` has less to wait for.
  void start_flush() const;
  /// Gives it a time of writing, in whole seconds. It comes after the last `write`.
  void set_mtime(int64_t seconds);
  void commit();

 private:
  [[noreturn]] void fail() const;

  Path path_;
  Path partial_;
  int descriptor_;
};

/// Writes each file atomically, and makes the folder if need be.
void write_files(const Path& folder, const Files& files);

/// Renames durably, and makes the folder of `to` if need be.
void move_file(const Path& from, const Path& to);

/// The hidden name under which a file or folder is written before it is renamed.
Path partial_path(const Path& path);

/// Renames the finished `partial_path(folder)` to `folder`, in place of any folder of that name.
void commit_folder(const Path& folder);

/// The descriptor of a new file with no name, or -1.
int open_tmpfile(const Path& folder);

/// A nameless file with room set aside for it, which is gone when it is closed or the process dies.
/// Threads may read it together.
class ScratchFile {
 public:
  /// It starts as zeros. Throws InputError if the folder's disk lacks the room.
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

/// Throws InputError unless files can be made in the folder, or the folder itself can. Makes
/// nothing.
void require_writable(const Path& folder);

}  // namespace burnish::store
