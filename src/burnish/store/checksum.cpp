#include "burnish/store/checksum.h"

#include <algorithm>
#include <fstream>
#include <string>

// torch ships this header with its definitions, which must not clash with its own copy.
#pragma GCC visibility push(hidden)
#include <caffe2/serialize/crc_alt.h>
#pragma GCC visibility pop

namespace burnish::store {

Checksum& Checksum::add(std::string_view more) {
  bytes += std::ssize(more);
  // crc32_fast reads whole words, which must be aligned.
  const size_t head = std::min(more.size(), -reinterpret_cast<uintptr_t>(more.data()) % 4);
  crc32 = crc32_1byte(more.data(), head, crc32);
  crc32 = crc32_fast(more.data() + head, more.size() - head, crc32);
  return *this;
}

Checksum Checksum::of_file(const Path& file) {
  Checksum sum;
  std::ifstream stream(file, std::ios::binary);
  for (std::string chunk(size_t{1} << 18, '\0'); stream;) {
    stream.read(chunk.data(), std::ssize(chunk));
    sum.add(std::string_view(chunk).substr(0, stream.gcount()));
  }
  return sum;
}

}  // namespace burnish::store
