#include "burnish/parallel/pipeline_p2p.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "burnish/core/error.h"

namespace burnish::parallel {
namespace {

/// The task in another chunk that takes this one's output, or with a `step` of -1 gives its input.
std::optional<PipelineTask> neighbour_of(const PipelineTask& task, int64_t step,
                                         const comm::ParallelDims& layout) {
  const int64_t chunk = task.chunk + (task.is_backward ? -step : step);
  if (chunk < 0 || chunk >= layout.pp * layout.virtual_stages) return std::nullopt;
  return PipelineTask{task.micro_batch, chunk, task.is_backward};
}

/// When each task of each stage ends, if a backward pass takes twice as long as a forward one.
std::vector<std::pair<int64_t, PipelineTask>> simulated_ends(const comm::ParallelDims& layout,
                                                             int64_t batches, bool trains) {
  struct Stage {
    std::vector<PipelineTask> tasks;
    size_t done = 0;
    int64_t time = 0;
  };
  std::vector<Stage> stages(layout.pp);
  for (int64_t index = 0; index < layout.pp; ++index)
    stages[index].tasks = schedule_1f1b(layout, index, batches, trains);
  std::map<std::tuple<int64_t, int64_t, bool>, int64_t> known;
  std::vector<std::pair<int64_t, PipelineTask>> ends;
  while (ends.size() < stages.size() * stages[0].tasks.size()) {
    const size_t before = ends.size();
    for (Stage& stage : stages) {
      for (; stage.done < stage.tasks.size(); ++stage.done) {
        const PipelineTask& task = stage.tasks[stage.done];
        if (const auto source = neighbour_of(task, -1, layout)) {
          const auto found = known.find({source->micro_batch, source->chunk, source->is_backward});
          if (found == known.end()) break;
          stage.time = std::max(stage.time, found->second);
        }
        stage.time += task.is_backward ? 2 : 1;
        known[{task.micro_batch, task.chunk, task.is_backward}] = stage.time;
        ends.emplace_back(stage.time, task);
      }
    }
    expect(ends.size() > before, "pipeline: {} micro-batches do not suit {}", batches,
           layout.describe());
  }
  return ends;
}

}  // namespace

std::vector<PipelineAction> pipeline_actions(const comm::ParallelDims& layout, int64_t stage,
                                             int64_t batches, bool trains) {
  // At one time, tasks come first, and then their outputs by the stage that sends them.
  using Place = std::pair<int64_t, int64_t>;
  std::map<Place, PipelineAction> ordered;
  for (const auto& [time, task] : simulated_ends(layout, batches, trains)) {
    const int64_t owner = task.chunk % layout.pp;
    if (owner == stage) ordered[{time, -1}] = {PipelineAction::kCompute, task};
    const auto taker = neighbour_of(task, 1, layout);
    if (!taker) continue;
    if (owner == stage) ordered[{time, owner}] = {PipelineAction::kSendOutput, task};
    if (taker->chunk % layout.pp == stage)
      ordered[{time, owner}] = {PipelineAction::kRecvInput, *taker};
  }
  std::vector<PipelineAction> own;
  own.reserve(ordered.size());
  for (const auto& [place, action] : ordered) own.push_back(action);
  return own;
}

}  // namespace burnish::parallel
