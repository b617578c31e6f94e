#include "burnish/comm/wait_times.h"

#include <chrono>
#include <mutex>
#include <utility>

#include "burnish/comm/queued_transfer.h"
#include "burnish/kernels/cpu/threads.h"

namespace burnish::comm {
namespace {

using Clock = std::chrono::steady_clock;

struct Ledger {
  std::mutex mutex;
  WaitTimes waits;
  std::string what;
  Clock::time_point since;

  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(Clock::now() - since).count();
  }
};

/// Never destroyed, because the watch may outlive static destructors.
Ledger& ledger() {
  static auto* one = new Ledger;
  return *one;
}

thread_local bool uncounted = false;

}  // namespace

WaitTimes WaitTimes::take() {
  const std::scoped_lock lock(ledger().mutex);
  return std::exchange(ledger().waits, {});
}

double WaitTimes::seconds(WaitCause cause) const {
  return totals_.at(static_cast<size_t>(cause)).seconds();
}

WaitScope::WaitScope(std::string what, WaitCause cause, at::Device device)
    : cause_(cause), span_(what) {
  if (std::exchange(uncounted, true)) return;
  timer_.emplace(device);
  const std::scoped_lock lock(ledger().mutex);
  ledger().what = std::move(what);
  ledger().since = Clock::now();
}

WaitScope::~WaitScope() {
  if (!timer_) return;
  uncounted = false;
  const std::scoped_lock lock(ledger().mutex);
  ledger().what.clear();
  ledger().waits.totals_[static_cast<size_t>(cause_)].add(*timer_);
}

WaitScope::Status WaitScope::current() {
  Status on_device = QueuedTransfer::oldest();
  const std::scoped_lock lock(ledger().mutex);
  if (ledger().what.empty() || ledger().seconds() < on_device.seconds) return on_device;
  return {ledger().what, ledger().seconds()};
}

void mark_background_thread() {
  uncounted = true;
  kernels::cpu::disable_intra_op_threads();
}

}  // namespace burnish::comm
