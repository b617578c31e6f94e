#include "burnish/data/pixel_prefetcher.h"

#include <algorithm>

#include "burnish/kernels/cpu/threads.h"

namespace burnish::data {
namespace {

constexpr int64_t kPixelsAhead = int64_t{4} << 20;  // per thread; 12 or 24 bytes per pixel
/// An entry is evicted once more than this many later entries have been taken.
constexpr int64_t kMaxTimesSkipped = 8;

}  // namespace

PixelPrefetcher::~PixelPrefetcher() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void PixelPrefetcher::prefetch(const Image& image) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::any_of(entries_,
                          [&](const Entry& entry) { return entry.image.key == image.key; }))
    return;
  entries_.push_back({image});
  if (std::ssize(threads_) < max_threads_) threads_.emplace_back(&PixelPrefetcher::work, this);
  changed_.notify_one();
}

Tensor PixelPrefetcher::take(const Image& image) {
  std::future<Tensor> pixels;
  {
    const std::scoped_lock lock(mutex_);
    const auto found =
        std::ranges::find(entries_, image.key, [](const Entry& entry) { return entry.image.key; });
    if (found != entries_.end()) {
      pixels = std::move(found->pixels);
      for (auto earlier = entries_.begin(); earlier != found; ++earlier) ++earlier->times_skipped;
      entries_.erase(found);
      entries_.remove_if([](const Entry& entry) { return entry.times_skipped > kMaxTimesSkipped; });
    }
  }
  changed_.notify_all();
  return pixels.valid() ? pixels.get() : image.pixels();
}

PixelPrefetcher::Entry* PixelPrefetcher::next_to_load() {
  int64_t buffered = 0;
  for (Entry& entry : entries_) {
    if (!entry.pixels.valid()) return buffered < kPixelsAhead * max_threads_ ? &entry : nullptr;
    buffered += entry.image.frames * entry.image.height * entry.image.width;
  }
  return nullptr;
}

void PixelPrefetcher::work() {
  kernels::cpu::disable_intra_op_threads();
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    changed_.wait(lock, [&] { return closing_ || next_to_load() != nullptr; });
    if (closing_) return;
    std::packaged_task<Tensor()> task([image = next_to_load()->image] { return image.pixels(); });
    next_to_load()->pixels = task.get_future();
    lock.unlock();
    task();
  }
}

}  // namespace burnish::data
