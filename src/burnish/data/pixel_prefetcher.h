#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "burnish/data/images.h"

namespace burnish::data {

/// Has threads make pictures' pixels ahead of the passes that need them.
class PixelPrefetcher {
 public:
  /// Each thread works only so far ahead. They start with the first picture.
  explicit PixelPrefetcher(int64_t threads) : max_threads_(threads) {}
  /// Waits for what is being made.
  ~PixelPrefetcher();
  PixelPrefetcher(const PixelPrefetcher&) = delete;
  PixelPrefetcher& operator=(const PixelPrefetcher&) = delete;

  /// Pictures should come in the order in which they will be taken.
  void prefetch(const Image& picture);
  /// Makes them here if no thread has started to. A failure to make them is thrown only now.
  [[nodiscard]] Tensor take(const Image& picture);

 private:
  struct Entry {
    Image image;
    std::future<Tensor> pixels;  // valid once a thread has started
    int64_t times_skipped = 0;
  };

  void work();
  /// The next to make, if there is room for it.
  [[nodiscard]] Entry* next_to_load();

  int64_t max_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> entries_;
  std::vector<std::thread> threads_;
  bool closing_ = false;
};

}  // namespace burnish::data
