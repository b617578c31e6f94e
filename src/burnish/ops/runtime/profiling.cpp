#include "burnish/ops/runtime/profiling.h"

#include <ATen/record_function.h>

#include <exception>
#include <utility>

#include "burnish/core/error.h"

namespace burnish::ops {
namespace {

/// Bounds the timers that nobody collects, as in a long evaluation.
constexpr size_t kMaxTimers = size_t{1} << 16;

thread_local PhaseTimes phase_times;
thread_local bool is_in_phase = false;

}  // namespace

ProfilerRange::ProfilerRange(std::string_view name, int64_t number) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return;
  record_ = std::make_shared<at::RecordFunction>(*std::move(callbacks));
  record_->before(number < 0 ? std::string(name) : formatted("{} {}", name, number));
}

void Durations::add(DeviceTimer timer) {
  if (!timer.is_on_device()) {
    on_host_ += timer.seconds();
  } else if (std::uncaught_exceptions() == 0 && on_device_.size() < kMaxTimers) {
    timer.stop();
    on_device_.push_back(std::move(timer));
  }
}

double Durations::seconds() const {
  double sum = on_host_;
  for (const DeviceTimer& timer : on_device_) sum += timer.seconds();
  return sum;
}

PhaseTimes PhaseTimes::take() { return std::exchange(phase_times, {}); }

void PhaseTimes::add_forward_macs(double macs) { phase_times.forward_macs += macs; }

PhaseTimer::PhaseTimer(Phase phase, at::Device device)
    : phase_(phase), range_(kPhaseNames.at(static_cast<size_t>(phase))) {
  if (is_in_phase) return;
  timer_.emplace(device);
  is_in_phase = true;
}

PhaseTimer::~PhaseTimer() {
  if (!timer_) return;
  is_in_phase = false;
  phase_times.durations[static_cast<size_t>(phase_)].add(*timer_);
}

}  // namespace burnish::ops
