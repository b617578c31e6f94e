#include "burnish/store/mmap.h"
#include "burnish/core/format.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <utility>

namespace burnish::store {
namespace {

constexpr size_t kMaxHeapBytes = size_t{1} << 20;

std::string reason(int error) { return std::generic_category().message(error); }

}  // namespace

MappedFile::MappedFile(const Path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  int error = descriptor < 0 || fstat(descriptor, &status) != 0 ? errno : 0;
  if (error == 0 && !S_ISREG(status.st_mode)) error = S_ISDIR(status.st_mode) ? EISDIR : ENODEV;
  if (error == 0 && status.st_size > 0) {
    void* mapped = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (mapped == MAP_FAILED) {
      error = errno;
    } else {
      data_ = static_cast<std::byte*>(mapped);
      size_ = status.st_size;
    }
  }
  if (descriptor >= 0) close(descriptor);
  if (error != 0) reject("{} cannot be read: {}. Check the path.", path.string(), reason(error));
  mtime_ns_ = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::release() const {
  if (data_ != nullptr) madvise(data_, size_, MADV_DONTNEED);
}

MappedBuffer::MappedBuffer(std::shared_ptr<const MappedFile> file, std::span<const std::byte> part)
    : data_(const_cast<std::byte*>(part.data())),
      size_(part.size()),
      capacity_(part.size()),
      file_(std::move(file)) {}

MappedBuffer::~MappedBuffer() {
  if (descriptor_ >= 0) {
    munmap(data_, capacity_);
    close(descriptor_);
  } else if (!file_) {
    std::free(data_);
  }
}

void MappedBuffer::swap(MappedBuffer& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(capacity_, other.capacity_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(file_, other.file_);
}

void MappedBuffer::release() const {
  if (file_) file_->release();
  if (descriptor_ >= 0) madvise(data_, capacity_, MADV_DONTNEED);
}

void MappedBuffer::reserve(size_t size) {
  expect(!file_, "MappedBuffer: a view of a file cannot grow");
  const size_t capacity = std::max(size, capacity_ + capacity_ / 2);
  if (capacity <= kMaxHeapBytes) {
    auto* larger = static_cast<std::byte*>(std::realloc(data_, capacity));
    if (larger == nullptr) throw std::bad_alloc();
    std::memset(larger + capacity_, 0, capacity - capacity_);
    data_ = larger;
    capacity_ = capacity;
    return;
  }
  const char* named = std::getenv("TMPDIR");
  const Path folder = named != nullptr && *named != '\0' ? named : "/tmp";
  const bool is_new = descriptor_ < 0;
  const int descriptor = is_new ? open_tmpfile(folder) : descriptor_;
  // Preallocate, because writing to a mapping on a full disk raises SIGBUS.
  int error = descriptor < 0 ? errno : posix_fallocate(descriptor, 0, capacity);
  void* mapped = MAP_FAILED;
  if (error == 0)
    mapped = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (mapped == MAP_FAILED) {
    error = error != 0 ? error : errno;
    if (is_new && descriptor >= 0) close(descriptor);
    throw RunError(
        formatted("{} cannot hold a scratch file of {}: {}. Free some space, or set TMPDIR.",
                  folder.string(), format_bytes(static_cast<double>(capacity)), reason(error)));
  }
  if (is_new) {
    std::copy_n(data_, size_, static_cast<std::byte*>(mapped));
    std::free(data_);
  } else {
    munmap(data_, capacity_);
  }
  data_ = static_cast<std::byte*>(mapped);
  capacity_ = capacity;
  descriptor_ = descriptor;
}

}  // namespace burnish::store
