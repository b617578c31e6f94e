#pragma once

#include <cstddef>
#include <cstdint>

namespace burnish::kernels::cpu {

/// The size of torch's thread pool, which the kernels share with ATen. Within a task it is 1.
int thread_count();

/// Keeps the calling thread's ops off the pool, for work in the background.
void disable_intra_op_threads();

/// The level 2 cache of one core.
int64_t l2_cache_bytes();

void run_tasks(int64_t count, void (*run)(const void* context, int64_t task), const void* context);

/// Runs `body(task)` for each of `count` tasks, which threads take in order as they come free.
/// Subnormal numbers count as zero meanwhile, since some CPUs take a hundred times longer on them.
template <class Body>
void for_each_task(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); },
      &body);
}

/// Runs `body(begin, end)` over [0, count) in pieces of `grain`. The pieces do not depend on the
/// number of threads, so neither do sums that are taken piece by piece.
template <class Body>
void for_each_range(int64_t count, int64_t grain, const Body& body) {
  for_each_task((count + grain - 1) / grain, [&](int64_t task) {
    const int64_t begin = task * grain;
    body(begin, begin + grain < count ? begin + grain : count);
  });
}

/// Working memory from the pool, aligned to a cache line and not initialised.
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

/// At least `bytes` that belong to the calling thread, and so tend to be in its cache. They last
/// until its next call.
void* thread_scratch(int64_t bytes);

}  // namespace burnish::kernels::cpu
