#pragma once

#include <cstdint>
#include <string_view>

#include "burnish/store/files.h"

namespace burnish::store {

/// The length and CRC-32 of some bytes. The CRC is zlib's, so other tools can check it.
struct Checksum {
  int64_t bytes = 0;
  uint32_t crc32 = 0;

  Checksum& add(std::string_view more);
  /// Covers as much of the file as can be read.
  static Checksum of_file(const Path& file);
  bool operator==(const Checksum&) const = default;
};

}  // namespace burnish::store
