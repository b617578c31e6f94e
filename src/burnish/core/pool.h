#pragma once

#include <cstddef>
#include <cstdint>

/// Host memory that is reused. malloc hands large blocks back to the system, so a training step
/// would fault its activations in again page by page; the pool keeps them, on huge pages.
namespace burnish::pool {

/// Returns memory aligned to a cache line. Throws std::bad_alloc.
void* allocate(size_t bytes);
void release(void* block);

/// Hands the pages of free blocks back to the system.
void trim();

/// Bytes in use now, and the most that were since `reset_peak`.
int64_t used_bytes();
int64_t peak_bytes();
void reset_peak();

}  // namespace burnish::pool
