#pragma once

#include <c10/core/Event.h>

#include <memory>
#include <string>

#include "burnish/comm/wait_times.h"

namespace burnish::comm {

/// A transfer that is queued on a GPU. If it never ends, the host blocks at some later read, launch
/// or allocation, outside any `Waiting`. So a thread polls an event behind each transfer, and the
/// rank counts as waiting for the oldest one that has not ended.
class QueuedTransfer {
 public:
  /// Null if the device is no GPU. One that is dropped without `mark_end` is forgotten.
  static std::shared_ptr<QueuedTransfer> begin(std::string what, at::Device device);
  /// Call it once the device's current stream has been told to wait for the transfer.
  void mark_end();
  /// For any thread to read. It makes no call to the device, which could block.
  static WaitScope::Status oldest();

  QueuedTransfer(std::string what, at::Device device) : what_(std::move(what)), device_(device) {}

 private:
  struct Queue;
  static Queue& queue();

  std::string what_;
  at::Device device_;
  std::shared_ptr<c10::Event> end_;  // guarded by the queue's mutex
};

}  // namespace burnish::comm
