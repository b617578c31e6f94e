#include "burnish/data/pixel_queue.h"

#include <algorithm>

#include "burnish/kernels/cpu/threads.h"

namespace burnish::data {
namespace {

constexpr int64_t kPixelsAhead = int64_t{4} << 20;  // for each thread; 12 or 24 bytes each
/// One that so many later ones have overtaken is no longer wanted.
constexpr int64_t kMostPassedOver = 8;

}  // namespace

PixelQueue::~PixelQueue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void PixelQueue::foresee(const Picture& picture) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::any_of(entries_,
                          [&](const Entry& entry) { return entry.picture.key == picture.key; }))
    return;
  entries_.push_back({picture});
  if (std::ssize(threads_) < most_threads_) threads_.emplace_back(&PixelQueue::work, this);
  changed_.notify_one();
}

Tensor PixelQueue::take(const Picture& picture) {
  std::future<Tensor> pixels;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, picture.key,
                                         [](const Entry& entry) { return entry.picture.key; });
    if (found != entries_.end()) {
      pixels = std::move(found->pixels);
      for (auto earlier = entries_.begin(); earlier != found; ++earlier) ++earlier->passed_over;
      entries_.erase(found);
      entries_.remove_if([](const Entry& entry) { return entry.passed_over > kMostPassedOver; });
    }
  }
  changed_.notify_all();
  return pixels.valid() ? pixels.get() : picture.pixels();
}

PixelQueue::Entry* PixelQueue::due() {
  int64_t held = 0;
  for (Entry& entry : entries_) {
    if (!entry.pixels.valid()) return held < kPixelsAhead * most_threads_ ? &entry : nullptr;
    held += entry.picture.frames * entry.picture.height * entry.picture.width;
  }
  return nullptr;
}

void PixelQueue::work() {
  kernels::cpu::work_alone();
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    changed_.wait(lock, [&] { return closing_ || due() != nullptr; });
    if (closing_) return;
    std::packaged_task<Tensor()> task([picture = due()->picture] { return picture.pixels(); });
    due()->pixels = task.get_future();
    lock.unlock();
    task();
  }
}

}  // namespace burnish::data
