#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "burnish/data/images.h"

namespace burnish::data {

/// Loads images' pixels on background threads, ahead of the forward passes that need them.
class PixelPrefetcher {
 public:
  /// The lookahead per thread is bounded. Threads start on the first prefetch.
  explicit PixelPrefetcher(int64_t threads) : max_threads_(threads) {}
  /// Waits for loads in flight.
  ~PixelPrefetcher();
  PixelPrefetcher(const PixelPrefetcher&) = delete;
  PixelPrefetcher& operator=(const PixelPrefetcher&) = delete;

  /// Images should be queued in the order in which they will be taken.
  void prefetch(const Image& image);
  /// Loads on the calling thread if no worker has started. Rethrows a worker's error.
  [[nodiscard]] Tensor take(const Image& image);

 private:
  struct Entry {
    Image image;
    std::future<Tensor> pixels;  // valid once a thread has started
    int64_t times_skipped = 0;
  };

  void work();
  /// The next entry to load, or nullptr if there is none or the lookahead is full.
  [[nodiscard]] Entry* next_to_load();

  int64_t max_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> entries_;
  std::vector<std::thread> threads_;
  bool closing_ = false;
};

}  // namespace burnish::data
