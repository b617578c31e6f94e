#include "burnish/comm/stream.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "burnish/comm/wait_times.h"

namespace burnish::comm {
namespace {

constexpr const char* kWaitLabel = "a transfer of weights or gradients";

class ThreadCommStream final : public CommStream {
 public:
  ThreadCommStream() = default;
  ThreadCommStream(const ThreadCommStream&) = delete;
  ThreadCommStream& operator=(const ThreadCommStream&) = delete;
  ~ThreadCommStream() override {
    const std::scoped_lock lock(state_->mutex);
    state_->closed = true;
    state_->changed.notify_all();
  }

  Event enqueue(std::function<void()> task) override {
    // Detached, since after a failure it may block forever on a dead rank.
    if (last_event_ == 0) std::thread([state = state_] { state->run_tasks(); }).detach();
    const std::scoped_lock lock(state_->mutex);
    state_->tasks.push_back(std::move(task));
    state_->changed.notify_all();
    return ++last_event_;
  }

  void wait(Event event) override {
    std::unique_lock lock(state_->mutex);
    if (state_->done < event) {
      const WaitScope waiting(kWaitLabel, WaitCause::kCommunication, at::kCPU);
      state_->changed.wait(lock, [&] { return state_->done >= event || state_->failure; });
    }
    if (state_->failure) std::rethrow_exception(state_->failure);
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> tasks;
    Event done = 0;
    bool closed = false;
    std::exception_ptr failure;

    void run_tasks() {
      mark_background_thread();
      std::unique_lock lock(mutex);
      while (!failure) {
        changed.wait(lock, [&] { return closed || !tasks.empty(); });
        if (tasks.empty()) return;
        auto task = std::move(tasks.front());
        tasks.pop_front();
        lock.unlock();
        std::exception_ptr thrown;
        try {
          std::exchange(task, nullptr)();
        } catch (...) {
          thrown = std::current_exception();
        }
        lock.lock();
        failure = thrown;
        ++done;
        changed.notify_all();
      }
    }
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

class DeviceCommStream final : public CommStream {
 public:
  explicit DeviceCommStream(at::Device device)
      : guard_(device.type()), side_(guard_.getStreamFromGlobalPool(device, true)) {}

  Event enqueue(std::function<void()> task) override {
    c10::Event ready(side_.device_type());
    ready.record(guard_.getStream(side_.device()));
    ready.block(side_);
    {
      // The task's waits block only the side stream. This outer scope keeps them from being timed.
      const WaitScope queueing(kWaitLabel, WaitCause::kCommunication, at::kCPU);
      const c10::StreamGuard on_side(side_);
      task();
    }
    queued_.push_back({++last_event_, c10::Event(side_.device_type()), std::move(task)});
    queued_.back().done.record(side_);
    return last_event_;
  }

  void wait(Event event) override {
    if (queued_.empty() || queued_.front().event > event) return;
    const WaitScope waiting(kWaitLabel, WaitCause::kCommunication, side_.device());
    for (; !queued_.empty() && queued_.front().event <= event; queued_.pop_front())
      queued_.front().done.block(guard_.getStream(side_.device()));
  }

 private:
  struct Queued {
    Event event;
    c10::Event done;
    std::function<void()> task;  // owns its tensors until the main stream has waited
  };

  c10::impl::VirtualGuardImpl guard_;
  c10::Stream side_;
  std::deque<Queued> queued_;
};

/// Runs tasks synchronously, for a device without known streams.
class InlineCommStream final : public CommStream {
 public:
  Event enqueue(std::function<void()> task) override {
    task();
    return ++last_event_;
  }
  void wait(Event /*event*/) override {}
};

}  // namespace

std::unique_ptr<CommStream> CommStream::create(at::Device device) {
  if (device.is_cpu()) return std::make_unique<ThreadCommStream>();
  if (ops::is_gpu(device)) return std::make_unique<DeviceCommStream>(device);
  return std::make_unique<InlineCommStream>();
}

}  // namespace burnish::comm
