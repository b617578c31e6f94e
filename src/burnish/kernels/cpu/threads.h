#pragma once

#include <cstddef>
#include <cstdint>

namespace burnish::kernels::cpu {

/// The size of torch's thread pool, which the kernels share with ATen. Within a task it is 1.
int thread_count();

/// Makes the calling thread's ops single-threaded, for background work.
void disable_intra_op_threads();

/// The L2 cache size of one core.
int64_t l2_cache_bytes();

void run_tasks(int64_t count, void (*run)(const void* context, int64_t task), const void* context);

/// Runs `body(task)` for each of `count` tasks, scheduled dynamically and in order. Subnormals are
/// flushed to zero meanwhile, since some CPUs are a hundred times slower on them.
template <class Body>
void for_each_task(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); },
      &body);
}

/// Runs `body(begin, end)` over [0, count) in chunks of `grain`. The chunks do not depend on the
/// thread count, so neither do per-chunk sums.
template <class Body>
void for_each_range(int64_t count, int64_t grain, const Body& body) {
  for_each_task((count + grain - 1) / grain, [&](int64_t task) {
    const int64_t begin = task * grain;
    body(begin, begin + grain < count ? begin + grain : count);
  });
}

/// Uninitialized memory from the pool, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  [[nodiscard, gnu::always_inline]] T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
};

/// A thread-local buffer of at least `bytes`, which tends to stay in cache. It is valid until the
/// thread's next call.
void* thread_scratch(int64_t bytes);

}  // namespace burnish::kernels::cpu
