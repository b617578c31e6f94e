#include "burnish/comm/wait_times.h"

#include <chrono>
#include <mutex>
#include <utility>

#include "burnish/comm/queued_transfer.h"
#include "burnish/kernels/cpu/threads.h"

namespace burnish::comm {
namespace {

using Clock = std::chrono::steady_clock;

struct WaitRecord {
  std::mutex mutex;
  WaitTimes waits;
  std::string what;
  Clock::time_point since;

  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(Clock::now() - since).count();
  }
};

/// Never destroyed, because the watchdog may outlive static destructors.
WaitRecord& wait_record() {
  static auto* instance = new WaitRecord;
  return *instance;
}

thread_local bool is_untimed = false;

}  // namespace

WaitTimes WaitTimes::take() {
  const std::scoped_lock lock(wait_record().mutex);
  return std::exchange(wait_record().waits, {});
}

double WaitTimes::seconds(WaitCause cause) const {
  return totals_.at(static_cast<size_t>(cause)).seconds();
}

WaitScope::WaitScope(std::string what, WaitCause cause, at::Device device)
    : cause_(cause), profiler_range_(what) {
  if (std::exchange(is_untimed, true)) return;
  timer_.emplace(device);
  const std::scoped_lock lock(wait_record().mutex);
  wait_record().what = std::move(what);
  wait_record().since = Clock::now();
}

WaitScope::~WaitScope() {
  if (!timer_) return;
  is_untimed = false;
  const std::scoped_lock lock(wait_record().mutex);
  wait_record().what.clear();
  wait_record().waits.totals_[static_cast<size_t>(cause_)].add(*timer_);
}

WaitScope::Status WaitScope::current() {
  Status on_device = QueuedTransfer::oldest();
  const std::scoped_lock lock(wait_record().mutex);
  if (wait_record().what.empty() || wait_record().seconds() < on_device.seconds) return on_device;
  return {wait_record().what, wait_record().seconds()};
}

void mark_background_thread() {
  is_untimed = true;
  kernels::cpu::disable_intra_op_threads();
}

}  // namespace burnish::comm
