#include "burnish/comm/queued_transfer.h"

#include <c10/core/DeviceGuard.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <thread>

namespace burnish::comm {

struct QueuedTransfer::Queue {
  static constexpr std::chrono::milliseconds kPollInterval{100};

  std::mutex mutex;
  std::deque<std::shared_ptr<QueuedTransfer>> transfers;
  std::chrono::steady_clock::time_point since;  // when the front became the oldest
  bool is_polled = false;

  static bool is_complete(const c10::Event& event, at::Device device) {
    try {
      // Without it, CUDA would give this thread a context on device 0.
      const c10::DeviceGuard guard(device);
      return event.query();
    } catch (const std::exception&) {
      return true;  // The device has failed, and the training thread's next call reports it.
    }
  }

  /// Runs until the queue is empty. The lock is never held during a call to the device.
  void poll() {
    std::this_thread::sleep_for(kPollInterval);
    for (;;) {
      std::shared_ptr<c10::Event> end;
      std::unique_lock lock(mutex);
      is_polled = !transfers.empty();
      if (!is_polled) return;
      end = transfers.front()->end_;
      const at::Device device = transfers.front()->device_;
      const bool is_dropped = transfers.front().use_count() == 1;
      lock.unlock();
      if (end ? is_complete(*end, device) : is_dropped) {
        lock.lock();
        transfers.pop_front();
        since = std::chrono::steady_clock::now();
      } else {
        std::this_thread::sleep_for(kPollInterval);
      }
    }
  }
};

/// Never destroyed, because the polling thread may outlive static destructors.
QueuedTransfer::Queue& QueuedTransfer::queue() {
  static auto* instance = new Queue;
  return *instance;
}

std::shared_ptr<QueuedTransfer> QueuedTransfer::begin(std::string what, at::Device device) {
  if (!ops::is_gpu(device)) return nullptr;
  Queue& all = queue();
  const std::scoped_lock lock(all.mutex);
  if (all.transfers.empty()) all.since = std::chrono::steady_clock::now();
  if (!std::exchange(all.is_polled, true)) std::thread([&all] { all.poll(); }).detach();
  return all.transfers.emplace_back(std::make_shared<QueuedTransfer>(std::move(what), device));
}

void QueuedTransfer::mark_end() {
  auto end = std::make_shared<c10::Event>(device_.type());
  end->record(c10::impl::getDeviceGuardImpl(device_.type())->getStream(device_));
  const std::scoped_lock lock(queue().mutex);
  end_.swap(end);
}

WaitScope::Status QueuedTransfer::oldest() {
  Queue& all = queue();
  const std::scoped_lock lock(all.mutex);
  if (all.transfers.empty()) return {};
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - all.since;
  return {all.transfers.front()->what_, waited.count()};
}

}  // namespace burnish::comm
