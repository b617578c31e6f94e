#include "burnish/train/vigil.h"

#include <unistd.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/doctor/findings.h"

namespace burnish::train {
namespace {

constexpr double kLag = 1.25;
constexpr int64_t kLaggingUpdates = 10;
constexpr double kLeastLostSeconds = 1;

std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "this machine";
}

/// The lower median, so that of two ranks the quicker sets the pace.
double usual(std::span<const Pace> paces, double (*figure)(const Pace&)) {
  std::vector<double> all;
  std::ranges::transform(paces, std::back_inserter(all), figure);
  const auto middle = all.begin() + (std::ssize(all) - 1) / 2;
  std::ranges::nth_element(all, middle);
  return *middle;
}

double busy_of(const Pace& pace) { return pace.busy(); }
double slowness_of(const Pace& pace) { return pace.busy() / std::max(pace.work, 1.0); }

}  // namespace

std::vector<std::string> Laggards::add(std::span<const Pace> paces, int64_t stages) {
  records_.resize(paces.size());
  std::vector<std::string> warnings;
  // Only the ranks of one stage do the same work.
  const size_t peers = paces.size() / stages;
  for (size_t first = 0; first < paces.size(); first += peers) {
    const double busy = usual(paces.subspan(first, peers), busy_of);
    const double slowness = usual(paces.subspan(first, peers), slowness_of);
    for (size_t rank = first; rank < first + peers; ++rank) {
      const Pace& own = paces[rank];
      Record& record = records_[rank];
      if (record.is_told) continue;
      // One that was dealt more work is not slow.
      if (own.busy() <= kLag * busy || slowness_of(own) <= kLag * slowness) {
        record = {};
        continue;
      }
      record = {record.updates + 1, record.lost + own.busy() - busy, record.seconds + own.seconds};
      record.is_told = record.updates >= kLaggingUpdates && record.lost >= kLeastLostSeconds;
      if (!record.is_told) continue;
      warnings.push_back(formatted(
          "Rank {} has lagged for {} updates, and the others have spent {:.0f}% of that time "
          "waiting for it. Run `burnish doctor` on its machine, and see what else runs there.",
          rank, record.updates, 100 * record.lost / record.seconds));
    }
  }
  return warnings;
}

Vigil::ReadCard Vigil::reader_for(at::Device device) {
  if (!device.is_cuda()) return {};
  const doctor::Cards cards;
  const std::optional<int> index = cards.index_of(device);
  if (!index) return {};
  return [cards, card = cards.card(*index)]() mutable {
    card.reading = cards.read(card.index);
    return card;
  };
}

Vigil::Vigil(const comm::Mesh& mesh, objectives::Notify notify, ReadCard read_card, double period)
    : mesh_(mesh), notify_(std::move(notify)), read_card_(std::move(read_card)), period_(period) {}

std::string Vigil::look_at_card(double seconds) {
  since_look_ += seconds;
  if (!read_card_ || since_look_ < period_) return "";
  since_look_ = 0;
  const std::optional<doctor::Finding> slowdown = doctor::slowdown_of(read_card_());
  slowed_looks_ = slowdown ? slowed_looks_ + 1 : 0;
  // A change of its power state can slow a card for a moment.
  if (!slowdown || slowed_looks_ < 2) return "";
  read_card_ = nullptr;
  return formatted("Rank {} has {} of {}, and {}. {} {}", mesh_.world.rank(), slowdown->subject,
                   host_name(), slowdown->what, slowdown->cost, slowdown->mend);
}

objectives::Metrics Vigil::after_update(double seconds, const comm::Waits& waits,
                                        const ops::PhaseTimes& phases) {
  const std::string warning = look_at_card(seconds);
  Pace own{seconds,
           waits.seconds(comm::Cause::kCommunication),
           waits.seconds(comm::Cause::kPipeline),
           phases.work,
           {},
           !warning.empty()};
  std::ranges::transform(phases.each, own.phases.begin(), &ops::Durations::seconds);
  std::vector<Pace> all;
  for (const auto& theirs : mesh_.world.exchange("timing an update", std::vector{own}))
    all.push_back(theirs.at(0));
  if (std::ranges::any_of(all, &Pace::is_slowed)) {
    for (const std::string& theirs : mesh_.world.exchange("warning of a card", warning)) {
      if (!theirs.empty()) notify_(theirs);
    }
  }
  std::ranges::for_each(laggards_.add(all, mesh_.layout.pipeline), notify_);

  const auto mean = [&](const auto& figure) {
    double sum = 0;
    for (const Pace& pace : all) sum += std::invoke(figure, pace);
    return sum / static_cast<double>(all.size());
  };
  objectives::Metrics figures{{"step_seconds", mean(&Pace::seconds)}};
  for (size_t phase = 0; phase < own.phases.size(); ++phase) {
    const double spent = mean([&](const Pace& pace) { return pace.phases.at(phase); });
    seen_.at(phase) = seen_.at(phase) || spent > 0;
    if (seen_.at(phase))
      figures.emplace_back(formatted("{}_seconds", ops::kPhaseNames.at(phase)), spent);
  }
  if (!mesh_.alone())
    figures.emplace_back("communication_wait_seconds", mean(&Pace::communication));
  if (!mesh_.pipeline.alone())
    figures.emplace_back("pipeline_idle_share", mean(&Pace::pipeline) / mean(&Pace::seconds));
  return figures;
}

}  // namespace burnish::train
