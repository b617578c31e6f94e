#pragma once

#include <c10/core/Event.h>

#include <memory>
#include <string>

#include "burnish/comm/wait_times.h"

namespace burnish::comm {

/// A transfer that is queued on a GPU. If it hangs, the host blocks in some later read, launch or
/// allocation, outside any WaitScope. So a thread polls a device event recorded after each
/// transfer, and the rank counts as waiting for the oldest incomplete one.
class QueuedTransfer {
 public:
  /// Null unless the device is a GPU. A transfer that is dropped without `mark_end` is ignored.
  static std::shared_ptr<QueuedTransfer> begin(std::string what, at::Device device);
  /// Call it once the device's current stream has been told to wait for the transfer.
  void mark_end();
  /// Thread-safe. It makes no device call, since one could block.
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
