#pragma once

#include <cstddef>
#include <cstdint>

/// Device memory. Host access segfaults, new blocks are filled with NaN, and a write to a block's
/// guard bytes aborts.
namespace burnish::emulated {

/// Makes device memory accessible while it is alive, to one thread at a time.
class OnDevice {
 public:
  OnDevice();
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
};

void* allocate(size_t bytes);
void release(void* block);

constexpr int64_t kCapacity = int64_t{4} << 30;
int64_t held_bytes();
int64_t peak_bytes();
void reset_peak();

}  // namespace burnish::emulated
