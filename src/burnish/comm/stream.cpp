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

constexpr const char* kWhat = "a transfer of weights or gradients";

class ThreadLane final : public CommStream {
 public:
  ThreadLane() = default;
  ThreadLane(const ThreadLane&) = delete;
  ThreadLane& operator=(const ThreadLane&) = delete;
  ~ThreadLane() override {
    const std::scoped_lock lock(state_->mutex);
    state_->closed = true;
    state_->changed.notify_all();
  }

  Event enqueue(std::function<void()> task) override {
    // Detached, since after a failure it may be waiting for a rank that never comes.
    if (last_event_ == 0) std::thread([state = state_] { state->serve(); }).detach();
    const std::scoped_lock lock(state_->mutex);
    state_->tasks.push_back(std::move(task));
    state_->changed.notify_all();
    return ++last_event_;
  }

  void wait(Event ticket) override {
    std::unique_lock lock(state_->mutex);
    if (state_->done < ticket) {
      const WaitScope waiting(kWhat, WaitCause::kCommunication, at::kCPU);
      state_->changed.wait(lock, [&] { return state_->done >= ticket || state_->failure; });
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

    void serve() {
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

class StreamLane final : public CommStream {
 public:
  explicit StreamLane(at::Device device)
      : guard_(device.type()), side_(guard_.getStreamFromGlobalPool(device, true)) {}

  Event enqueue(std::function<void()> task) override {
    c10::Event ready(side_.device_type());
    ready.record(guard_.getStream(side_.device()));
    ready.block(side_);
    {
      // The task's own waits hold up only the side stream, and so are hidden inside this one.
      const WaitScope queueing(kWhat, WaitCause::kCommunication, at::kCPU);
      const c10::StreamGuard on_side(side_);
      task();
    }
    queued_.push_back({++last_event_, c10::Event(side_.device_type()), std::move(task)});
    queued_.back().done.record(side_);
    return last_event_;
  }

  void wait(Event ticket) override {
    if (queued_.empty() || queued_.front().ticket > ticket) return;
    const WaitScope waiting(kWhat, WaitCause::kCommunication, side_.device());
    for (; !queued_.empty() && queued_.front().ticket <= ticket; queued_.pop_front())
      queued_.front().done.block(guard_.getStream(side_.device()));
  }

 private:
  struct Queued {
    Event ticket;
    c10::Event done;
    std::function<void()> task;  // keeps its memory from reuse until the main stream has waited
  };

  c10::impl::VirtualGuardImpl guard_;
  c10::Stream side_;
  std::deque<Queued> queued_;
};

/// For a device whose streams are not known.
class InlineLane final : public CommStream {
 public:
  Event enqueue(std::function<void()> task) override {
    task();
    return ++last_event_;
  }
  void wait(Event /*ticket*/) override {}
};

}  // namespace

std::unique_ptr<CommStream> CommStream::create(at::Device device) {
  if (device.is_cpu()) return std::make_unique<ThreadLane>();
  if (ops::is_gpu(device)) return std::make_unique<StreamLane>(device);
  return std::make_unique<InlineLane>();
}

}  // namespace burnish::comm
