#include "burnish/comm/waiting.h"

#include <chrono>
#include <mutex>
#include <utility>

#include "burnish/kernels/cpu/threads.h"

namespace burnish::comm {
namespace {

using Clock = std::chrono::steady_clock;

/// Work that nobody takes the waits of, such as a long evaluation, stops timing them here.
constexpr size_t kMostTimers = size_t{1} << 16;

struct Ledger {
  std::mutex mutex;
  Waits waits;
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

Waits Waits::take() {
  const std::scoped_lock lock(ledger().mutex);
  return std::exchange(ledger().waits, {});
}

double Waits::seconds(Cause cause) const {
  const Total& total = totals_.at(static_cast<size_t>(cause));
  double sum = total.on_host;
  for (const ops::DeviceTimer& timer : total.on_device) sum += timer.seconds();
  return sum;
}

Waiting::Waiting(std::string what, Cause cause, at::Device device)
    : cause_(cause), counts_(!std::exchange(uncounted, true)) {
  if (!counts_) return;
  if (ops::is_gpu(device)) timer_.emplace(device);
  const std::scoped_lock lock(ledger().mutex);
  ledger().what = std::move(what);
  ledger().since = Clock::now();
}

Waiting::~Waiting() {
  if (!counts_) return;
  uncounted = false;
  const std::scoped_lock lock(ledger().mutex);
  ledger().what.clear();
  Waits::Total& total = ledger().waits.totals_[static_cast<size_t>(cause_)];
  if (!timer_) {
    total.on_host += ledger().seconds();
  } else if (std::uncaught_exceptions() == 0 && total.on_device.size() < kMostTimers) {
    timer_->stop();
    total.on_device.push_back(*timer_);
  }
}

Waiting::Present Waiting::present() {
  const std::scoped_lock lock(ledger().mutex);
  return {ledger().what, ledger().what.empty() ? 0 : ledger().seconds()};
}

void work_in_background() {
  uncounted = true;
  kernels::cpu::work_alone();
}

}  // namespace burnish::comm
