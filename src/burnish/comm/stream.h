#pragma once

#include <functional>
#include <memory>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::comm {

/// Runs communication tasks in order, overlapped with compute: on a thread for the CPU, and on a
/// side stream for a GPU. A task is ordered after all work queued before it, and must own its
/// tensors.
class CommStream {
 public:
  /// A position in the stream, like a CUDA event recorded after a task. 0 precedes all tasks.
  using Event = int64_t;

  static std::unique_ptr<CommStream> create(at::Device device);
  virtual ~CommStream() = default;

  virtual Event enqueue(std::function<void()> task) = 0;
  /// Waits for all tasks up to `event`, and rethrows the failure of any task.
  virtual void wait(Event event) = 0;
  void synchronize() { wait(last_event_); }

 protected:
  Event last_event_ = 0;
};

}  // namespace burnish::comm
