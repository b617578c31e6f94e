#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace burnish {

/// A hash of a sequence of values, stable across machines and releases. It seeds random numbers and
/// fingerprints data. It is not cryptographic.
class Hash {
 public:
  Hash& add(uint64_t value) {
    // The SplitMix64 finalizer.
    uint64_t x = (state_ ^ value) + 0x9e3779b97f4a7c15ULL;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    state_ = x ^ (x >> 31);
    return *this;
  }

  Hash& add(std::string_view text) {
    for (const char letter : text) add(static_cast<unsigned char>(letter));
    return add(text.size());
  }

  Hash& add_all(std::span<const int32_t> values) {
    return add_bytes(values.data(), values.size_bytes());
  }

  /// Hashes four interleaved streams, which runs at about memory bandwidth.
  Hash& add_bytes(const void* data, size_t size) {
    std::array<Hash, 4> streams;
    for (size_t at = 0; at < size; at += sizeof streams) {
      std::array<uint64_t, 4> words{};
      std::memcpy(words.data(), static_cast<const char*>(data) + at,
                  std::min(sizeof words, size - at));
      for (size_t i = 0; i < words.size(); ++i) streams[i].add(words[i]);
    }
    for (const Hash& stream : streams) add(stream.value());
    return add(size);
  }

  [[nodiscard]] uint64_t value() const { return state_; }
  [[nodiscard]] uint32_t value32() const { return static_cast<uint32_t>(state_ >> 32); }
  /// Uniform in [0, 1).
  [[nodiscard]] double uniform() const { return static_cast<double>(state_ >> 11) * 0x1p-53; }

 private:
  uint64_t state_ = 0;
};

}  // namespace burnish
