#pragma once

#include <functional>
#include <memory>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::comm {

/// Runs tasks in order beside the computation: on a thread of its own, or for a GPU on a stream of
/// its own. A task sees all work that came before it, and must own what it uses.
class CommStream {
 public:
  using Event = int64_t;  // 0 stands for no task

  static std::unique_ptr<CommStream> create(at::Device device);
  virtual ~CommStream() = default;

  virtual Event enqueue(std::function<void()> task) = 0;
  /// For that task and all before it. Throws the failure of any.
  virtual void wait(Event ticket) = 0;
  void synchronize() { wait(last_event_); }

 protected:
  Event last_event_ = 0;
};

}  // namespace burnish::comm
