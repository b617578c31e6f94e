#pragma once

#include <cstddef>
#include <cstdint>

/// The device's memory. The host faults if it touches it, new blocks hold NaN, and the process ends
/// if a block's margins were written to.
namespace burnish::emulated {

/// Opens the memory while it lives. One thread at a time does.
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
