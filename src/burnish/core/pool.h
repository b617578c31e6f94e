#pragma once

#include <cstddef>
#include <cstdint>

/// A caching allocator for host memory. malloc returns large blocks to the OS, so every step would
/// page-fault its activations in again. The pool keeps them, on huge pages.
namespace burnish::pool {

/// Returns memory aligned to a cache line. Throws std::bad_alloc.
void* allocate(size_t bytes);
void release(void* block);

/// Returns the pages of free blocks to the OS.
void trim();

/// Current usage, and the peak since `reset_peak`.
int64_t used_bytes();
int64_t peak_bytes();
void reset_peak();

}  // namespace burnish::pool
