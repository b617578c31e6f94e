#pragma once

#include <functional>
#include <memory>

#include "burnish/ops/tensor.h"

namespace burnish::comm {

/// Runs tasks in order beside the computation: on a thread of its own, or for a GPU on a stream of
/// its own. A task sees all work that came before it, and must own what it uses.
class Lane {
 public:
  using Ticket = int64_t;  // 0 stands for no task

  static std::unique_ptr<Lane> on(at::Device device);
  virtual ~Lane() = default;

  virtual Ticket add(std::function<void()> task) = 0;
  /// For that task and all before it. Throws the failure of any.
  virtual void wait(Ticket ticket) = 0;
  void drain() { wait(added_); }

 protected:
  Ticket added_ = 0;
};

}  // namespace burnish::comm
