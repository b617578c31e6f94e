#include "burnish/kernels/cpu/threads.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "burnish/core/pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// omp.h comes with a compiler, and the linter has none.
extern "C" void omp_set_num_threads(int) noexcept;

namespace burnish::kernels::cpu {
namespace {

class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushResults | kFlushInputs); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  static constexpr unsigned kFlushResults = 0x8000;
  static constexpr unsigned kFlushInputs = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void disable_intra_op_threads() {
  thread_count();  // torch resets a thread's count on its first call there
  omp_set_num_threads(1);
}

int64_t l2_cache_bytes() {
  static const int64_t bytes = [] {
    int64_t size = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    size = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return size > 0 ? std::clamp<int64_t>(size, 256 << 10, 2 << 20) : 512 << 10;
  }();
  return bytes;
}

void run_tasks(int64_t count, void (*run)(const void*, int64_t), const void* context) {
  const int64_t threads = std::min<int64_t>(count, thread_count());
  std::atomic<int64_t> next{threads};
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t task = begin; task < end; ++task) run(context, task);
    for (int64_t task = next++; task < count; task = next++) run(context, task);
  });
}

Scratch::Scratch(int64_t bytes) : data_(bytes > 0 ? pool::allocate(bytes) : nullptr) {}

Scratch::~Scratch() { pool::release(data_); }

void* thread_scratch(int64_t bytes) {
  thread_local std::optional<Scratch> scratch;
  thread_local int64_t size = 0;
  if (!scratch || bytes > size) {
    size = std::max(2 * bytes, l2_cache_bytes());
    scratch.emplace(size);
  }
  return scratch->as<void>();
}

}  // namespace burnish::kernels::cpu
