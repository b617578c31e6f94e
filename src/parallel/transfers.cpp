#include "burnish/parallel/transfers.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "burnish/core/error.h"

namespace burnish::parallel {
namespace {

/// The task in another chunk that takes this one's output, or with a `step` of -1 gives its input.
std::optional<Task> neighbour_of(const Task& task, int64_t step, const comm::Layout& layout) {
  const int64_t chunk = task.chunk + (task.is_backward ? -step : step);
  if (chunk < 0 || chunk >= layout.pipeline * layout.chunks) return std::nullopt;
  return Task{task.batch, chunk, task.is_backward};
}

/// When each task of each stage ends, if a backward pass takes twice as long as a forward one.
std::vector<std::pair<int64_t, Task>> simulated_ends(const comm::Layout& layout, int64_t batches,
                                                     bool trains) {
  struct Stage {
    std::vector<Task> tasks;
    size_t done = 0;
    int64_t time = 0;
  };
  std::vector<Stage> stages(layout.pipeline);
  for (int64_t index = 0; index < layout.pipeline; ++index)
    stages[index].tasks = schedule(layout, index, batches, trains);
  std::map<std::tuple<int64_t, int64_t, bool>, int64_t> known;
  std::vector<std::pair<int64_t, Task>> ends;
  while (ends.size() < stages.size() * stages[0].tasks.size()) {
    const size_t before = ends.size();
    for (Stage& stage : stages) {
      for (; stage.done < stage.tasks.size(); ++stage.done) {
        const Task& task = stage.tasks[stage.done];
        if (const auto source = neighbour_of(task, -1, layout)) {
          const auto found = known.find({source->batch, source->chunk, source->is_backward});
          if (found == known.end()) break;
          stage.time = std::max(stage.time, found->second);
        }
        stage.time += task.is_backward ? 2 : 1;
        known[{task.batch, task.chunk, task.is_backward}] = stage.time;
        ends.emplace_back(stage.time, task);
      }
    }
    expect(ends.size() > before, "pipeline: {} micro-batches do not suit {}", batches,
           layout.describe());
  }
  return ends;
}

}  // namespace

std::vector<Action> actions(const comm::Layout& layout, int64_t stage, int64_t batches,
                            bool trains) {
  // At one time, tasks come first, and then their outputs by the stage that sends them.
  using Place = std::pair<int64_t, int64_t>;
  std::map<Place, Action> ordered;
  for (const auto& [time, task] : simulated_ends(layout, batches, trains)) {
    const int64_t owner = task.chunk % layout.pipeline;
    if (owner == stage) ordered[{time, -1}] = {Action::kRun, task};
    const auto taker = neighbour_of(task, 1, layout);
    if (!taker) continue;
    if (owner == stage) ordered[{time, owner}] = {Action::kSendOutput, task};
    if (taker->chunk % layout.pipeline == stage)
      ordered[{time, owner}] = {Action::kReceiveInput, *taker};
  }
  std::vector<Action> own;
  own.reserve(ordered.size());
  for (const auto& [place, action] : ordered) own.push_back(action);
  return own;
}

}  // namespace burnish::parallel
