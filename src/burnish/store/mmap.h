#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>

#include "burnish/core/error.h"
#include "burnish/store/files.h"

/// Memory-mapped storage, so that a dataset of any size needs no resident memory.
namespace burnish::store {

/// A whole file, read-only. It stays readable if the file is renamed or removed.
class MappedFile {
 public:
  /// Throws InputError.
  explicit MappedFile(const Path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_, size_}; }
  [[nodiscard]] int64_t mtime_ns() const { return mtime_ns_; }
  /// Drops the resident pages. They stay in the page cache.
  void release() const;

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  int64_t mtime_ns_ = 0;
};

/// A growable byte buffer. Past 1 MiB it moves from the heap to an unlinked file in TMPDIR.
class MappedBuffer {
 public:
  MappedBuffer() = default;
  /// A read-only view of part of a file.
  MappedBuffer(std::shared_ptr<const MappedFile> file, std::span<const std::byte> part);
  MappedBuffer(MappedBuffer&& other) noexcept { swap(other); }
  MappedBuffer& operator=(MappedBuffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~MappedBuffer();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] size_t size() const { return size_; }
  /// New bytes are zero. It never shrinks.
  void grow_to(size_t size) {
    if (size > capacity_) reserve(size);
    size_ = std::max(size_, size);
  }
  /// Drops the resident pages. The contents are kept.
  void release() const;

 private:
  void swap(MappedBuffer& other) noexcept;
  void reserve(size_t size);

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
  int descriptor_ = -1;
  std::shared_ptr<const MappedFile> file_;
};

/// A vector backed by a MappedBuffer, for arrays that grow with the dataset.
template <class T>
class MappedArray {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  MappedArray() = default;
  explicit MappedArray(int64_t size) { grow_to(size); }
  explicit MappedArray(MappedBuffer buffer) : buffer_(std::move(buffer)) {}

  [[nodiscard]] T* begin() { return reinterpret_cast<T*>(buffer_.data()); }
  [[nodiscard]] T* end() { return begin() + size(); }
  [[nodiscard]] const T* begin() const { return reinterpret_cast<const T*>(buffer_.data()); }
  [[nodiscard]] const T* end() const { return begin() + size(); }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(buffer_.size() / sizeof(T)); }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] const MappedBuffer& buffer() const { return buffer_; }

  T& operator[](int64_t index) { return begin()[index]; }
  const T& operator[](int64_t index) const { return begin()[index]; }
  [[nodiscard]] const T& at(int64_t index) const {
    expect(index >= 0 && index < size(), "MappedArray: index {} is out of range for size {}", index,
           size());
    return begin()[index];
  }

  void grow_to(int64_t size) { buffer_.grow_to(size * sizeof(T)); }
  void push_back(T value) {
    grow_to(size() + 1);
    end()[-1] = value;
  }

 private:
  MappedBuffer buffer_;
};

}  // namespace burnish::store
