#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "burnish/data/pictures.h"

namespace burnish::data {

/// Has threads make pictures' pixels ahead of the passes that need them.
class PixelQueue {
 public:
  /// Each thread works only so far ahead. They start with the first picture.
  explicit PixelQueue(int64_t threads) : most_threads_(threads) {}
  /// Waits for what is being made.
  ~PixelQueue();
  PixelQueue(const PixelQueue&) = delete;
  PixelQueue& operator=(const PixelQueue&) = delete;

  /// Pictures should come in the order in which they will be taken.
  void foresee(const Picture& picture);
  /// Makes them here if no thread has started to. A failure to make them is thrown only now.
  [[nodiscard]] Tensor take(const Picture& picture);

 private:
  struct Entry {
    Picture picture;
    std::future<Tensor> pixels;  // valid once a thread has started
    int64_t passed_over = 0;
  };

  void work();
  /// The next to make, if there is room for it.
  [[nodiscard]] Entry* due();

  int64_t most_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> entries_;
  std::vector<std::thread> threads_;
  bool closing_ = false;
};

}  // namespace burnish::data
