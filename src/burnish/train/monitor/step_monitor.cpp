#include "burnish/train/monitor/step_monitor.h"

#include <unistd.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/hardware/throttling.h"

namespace burnish::train {
namespace {

constexpr double kStragglerRatio = 1.25;
constexpr int64_t kMinStragglerSteps = 10;
constexpr double kMinLostSeconds = 1;

std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "this machine";
}

/// The lower median, so that of two ranks the faster is the baseline.
double median(std::span<const RankTiming> timings, double (*metric)(const RankTiming&)) {
  std::vector<double> all;
  std::ranges::transform(timings, std::back_inserter(all), metric);
  const auto middle = all.begin() + (std::ssize(all) - 1) / 2;
  std::ranges::nth_element(all, middle);
  return *middle;
}

double busy_of(const RankTiming& timing) { return timing.busy(); }
double slowness_of(const RankTiming& timing) { return timing.busy() / std::max(timing.work, 1.0); }

}  // namespace

std::vector<std::string> StragglerDetector::add(std::span<const RankTiming> timings,
                                                int64_t stages) {
  records_.resize(timings.size());
  std::vector<std::string> warnings;
  // Only ranks of the same pipeline stage are comparable.
  const size_t peers = timings.size() / stages;
  for (size_t first = 0; first < timings.size(); first += peers) {
    const double busy = median(timings.subspan(first, peers), busy_of);
    const double slowness = median(timings.subspan(first, peers), slowness_of);
    for (size_t rank = first; rank < first + peers; ++rank) {
      const RankTiming& local = timings[rank];
      Record& record = records_[rank];
      if (record.is_reported) continue;
      // A rank that was assigned more work is not a straggler.
      if (local.busy() <= kStragglerRatio * busy ||
          slowness_of(local) <= kStragglerRatio * slowness) {
        record = {};
        continue;
      }
      record = {record.steps + 1, record.lost + local.busy() - busy,
                record.seconds + local.seconds};
      record.is_reported = record.steps >= kMinStragglerSteps && record.lost >= kMinLostSeconds;
      if (!record.is_reported) continue;
      warnings.push_back(formatted(
          "Rank {} has been a straggler for {} steps, and the others have spent {:.0f}% of that "
          "time "
          "waiting for it. Run `burnish doctor` on its machine, and see what else runs there.",
          rank, record.steps, 100 * record.lost / record.seconds));
    }
  }
  return warnings;
}

StepMonitor::ReadGpuInfo StepMonitor::reader_for(at::Device device) {
  if (!device.is_cuda()) return {};
  const hardware::Nvml nvml;
  const std::optional<int> index = nvml.index_of(device);
  if (!index) return {};
  return [nvml, gpu = nvml.info(*index)]() mutable {
    gpu.sample = nvml.sample(gpu.index);
    return gpu;
  };
}

StepMonitor::StepMonitor(const comm::Mesh& mesh, objectives::Notify notify,
                         ReadGpuInfo read_gpu_info, double period)
    : mesh_(mesh),
      notify_(std::move(notify)),
      read_gpu_info_(std::move(read_gpu_info)),
      period_(period) {}

std::string StepMonitor::check_throttling(double seconds) {
  seconds_since_check_ += seconds;
  if (!read_gpu_info_ || seconds_since_check_ < period_) return "";
  seconds_since_check_ = 0;
  const auto slowdown = hardware::throttling_of(read_gpu_info_());
  throttled_checks_ = slowdown ? throttled_checks_ + 1 : 0;
  // A change of power state can throttle a GPU for a moment, so it must be seen twice.
  if (!slowdown || throttled_checks_ < 2) return "";
  read_gpu_info_ = nullptr;
  return formatted("Rank {} has {} of {}, and {}. {} {}", mesh_.world.rank(), slowdown->subject,
                   host_name(), slowdown->what, slowdown->cost, slowdown->fix);
}

objectives::Metrics StepMonitor::after_step(double seconds, const comm::WaitTimes& waits,
                                            const ops::PhaseTimes& phases) {
  const std::string warning = check_throttling(seconds);
  RankTiming local{seconds,
                   waits.seconds(comm::WaitCause::kCommunication),
                   waits.seconds(comm::WaitCause::kPipeline),
                   phases.forward_macs,
                   {},
                   !warning.empty()};
  std::ranges::transform(phases.durations, local.phases.begin(), &ops::Durations::seconds);
  std::vector<RankTiming> all;
  for (const auto& other : mesh_.world.all_gather_object("timing a step", std::vector{local}))
    all.push_back(other.at(0));
  if (std::ranges::any_of(all, &RankTiming::is_throttled)) {
    for (const std::string& other :
         mesh_.world.all_gather_object("reporting a throttled GPU", warning)) {
      if (!other.empty()) notify_(other);
    }
  }
  std::ranges::for_each(stragglers_.add(all, mesh_.dims.pp), notify_);

  const auto mean = [&](const auto& metric) {
    double sum = 0;
    for (const RankTiming& timing : all) sum += std::invoke(metric, timing);
    return sum / static_cast<double>(all.size());
  };
  objectives::Metrics metrics{{"step_seconds", mean(&RankTiming::seconds)}};
  for (size_t phase = 0; phase < local.phases.size(); ++phase) {
    const double spent = mean([&](const RankTiming& timing) { return timing.phases.at(phase); });
    seen_.at(phase) = seen_.at(phase) || spent > 0;
    if (seen_.at(phase))
      metrics.emplace_back(formatted("{}_seconds", ops::kPhaseNames.at(phase)), spent);
  }
  if (!mesh_.is_single_process())
    metrics.emplace_back("communication_wait_seconds", mean(&RankTiming::communication));
  if (!mesh_.pipeline.is_single_rank())
    metrics.emplace_back("pipeline_idle_share",
                         mean(&RankTiming::pipeline) / mean(&RankTiming::seconds));
  return metrics;
}

}  // namespace burnish::train
