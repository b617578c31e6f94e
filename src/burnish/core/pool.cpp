#include "burnish/core/pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <new>
#include <unordered_map>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace burnish::pool {
namespace {

constexpr size_t kLine = 64;
/// Unused bytes are poisoned for AddressSanitizer, which needs a redzone after each block to detect
/// overruns.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kRedzone = 256;
void mark_used(void* block, size_t size, size_t used) {
  ASAN_POISON_MEMORY_REGION(block, size);
  ASAN_UNPOISON_MEMORY_REGION(block, used);
}
#else
constexpr size_t kRedzone = 0;
void mark_used(void* /*block*/, size_t /*size*/, size_t /*used*/) {}
#endif
constexpr size_t kHugePage = size_t{2} << 20;
/// Address space is reserved in segments of this size. Only touched pages use memory.
constexpr size_t kSegment = size_t{1} << 30;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

char* next_huge_page(char* address) {
  const auto value = reinterpret_cast<uintptr_t>(address);
  return address + (round_up(value, kHugePage) - value);
}

/// A best-fit allocator that coalesces free blocks, so that blocks of varying sizes reuse the same
/// pages.
struct Pool {
  std::mutex mutex;
  std::map<char*, size_t> free;
  std::unordered_map<void*, size_t> used;
  size_t used_bytes = 0;
  size_t peak_bytes = 0;

  auto grow(size_t bytes) {
    const size_t size = round_up(std::max(bytes, kSegment), kHugePage);
    void* mapped = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    char* start = next_huge_page(static_cast<char*>(mapped));
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE);
#endif
    return free.emplace(start, size).first;
  }
};

/// Never destroyed, because tensors and threads may outlive static destructors.
Pool& the_pool() {
  static auto* pool = new Pool;
  return *pool;
}

}  // namespace

void* allocate(size_t bytes) {
  const size_t size = round_up(std::max<size_t>(bytes, 1), kLine) + kRedzone;
  Pool& pool = the_pool();
  const std::scoped_lock lock(pool.mutex);
  auto best = pool.free.end();
  for (auto block = pool.free.begin(); block != pool.free.end(); ++block) {
    if (block->second >= size && (best == pool.free.end() || block->second < best->second)) {
      best = block;
    }
  }
  if (best == pool.free.end()) best = pool.grow(size);
  const auto [start, capacity] = *best;
  pool.free.erase(best);
  if (capacity > size) pool.free.emplace(start + size, capacity - size);
  pool.used.emplace(start, size);
  pool.used_bytes += size;
  pool.peak_bytes = std::max(pool.peak_bytes, pool.used_bytes);
  mark_used(start, size, bytes);
  return start;
}

void release(void* block) {
  if (block == nullptr) return;
  Pool& pool = the_pool();
  const std::scoped_lock lock(pool.mutex);
  const size_t size = pool.used.extract(block).mapped();
  pool.used_bytes -= size;
  mark_used(block, size, 0);
  const auto coalesce_next = [&](auto left) {
    const auto right = std::next(left);
    if (right == pool.free.end() || left->first + left->second != right->first) return;
    left->second += right->second;
    pool.free.erase(right);
  };
  const auto freed = pool.free.emplace(static_cast<char*>(block), size).first;
  coalesce_next(freed);
  if (freed != pool.free.begin()) coalesce_next(std::prev(freed));
}

void trim() {
  Pool& pool = the_pool();
  const std::scoped_lock lock(pool.mutex);
  for (const auto& [start, size] : pool.free) {
    char* first = next_huge_page(start);
    if (first >= start + size) continue;
    madvise(first, (start + size - first) / kHugePage * kHugePage, MADV_DONTNEED);
  }
}

int64_t used_bytes() {
  const std::scoped_lock lock(the_pool().mutex);
  return static_cast<int64_t>(the_pool().used_bytes);
}

int64_t peak_bytes() {
  const std::scoped_lock lock(the_pool().mutex);
  return static_cast<int64_t>(the_pool().peak_bytes);
}

void reset_peak() {
  const std::scoped_lock lock(the_pool().mutex);
  the_pool().peak_bytes = the_pool().used_bytes;
}

}  // namespace burnish::pool
