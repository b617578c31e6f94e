#include "burnish/parallel/pipeline_p2p.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "burnish/core/error.h"

namespace burnish::parallel {
namespace {

/// The task that consumes this one's output, or with a `step` of -1, that produces its input.
std::optional<PipelineTask> neighbor_of(const PipelineTask& task, int64_t step,
                                        const comm::ParallelDims& dims) {
  const int64_t chunk = task.chunk + (task.is_backward ? -step : step);
  if (chunk < 0 || chunk >= dims.pp * dims.virtual_stages) return std::nullopt;
  return PipelineTask{task.micro_batch, chunk, task.is_backward};
}

/// The end time of every stage's tasks, if a backward pass takes twice as long as a forward pass.
std::vector<std::pair<int64_t, PipelineTask>> simulated_ends(const comm::ParallelDims& dims,
                                                             int64_t micro_batches, bool training) {
  struct Stage {
    std::vector<PipelineTask> tasks;
    size_t done = 0;
    int64_t time = 0;
  };
  std::vector<Stage> stages(dims.pp);
  for (int64_t index = 0; index < dims.pp; ++index)
    stages[index].tasks = schedule_1f1b(dims, index, micro_batches, training);
  std::map<std::tuple<int64_t, int64_t, bool>, int64_t> end_times;
  std::vector<std::pair<int64_t, PipelineTask>> ends;
  while (ends.size() < stages.size() * stages[0].tasks.size()) {
    const size_t before = ends.size();
    for (Stage& stage : stages) {
      for (; stage.done < stage.tasks.size(); ++stage.done) {
        const PipelineTask& task = stage.tasks[stage.done];
        if (const auto source = neighbor_of(task, -1, dims)) {
          const auto found =
              end_times.find({source->micro_batch, source->chunk, source->is_backward});
          if (found == end_times.end()) break;
          stage.time = std::max(stage.time, found->second);
        }
        stage.time += task.is_backward ? 2 : 1;
        end_times[{task.micro_batch, task.chunk, task.is_backward}] = stage.time;
        ends.emplace_back(stage.time, task);
      }
    }
    expect(ends.size() > before, "pipeline: {} micro-batches do not suit {}", micro_batches,
           dims.describe());
  }
  return ends;
}

}  // namespace

std::vector<PipelineAction> pipeline_actions(const comm::ParallelDims& dims, int64_t stage,
                                             int64_t micro_batches, bool training) {
  // Ordered by time. Within one time, compute comes first, and then transfers by sending stage.
  using SortKey = std::pair<int64_t, int64_t>;
  std::map<SortKey, PipelineAction> ordered;
  for (const auto& [time, task] : simulated_ends(dims, micro_batches, training)) {
    const int64_t owner = task.chunk % dims.pp;
    if (owner == stage) ordered[{time, -1}] = {PipelineAction::kCompute, task};
    const auto consumer = neighbor_of(task, 1, dims);
    if (!consumer) continue;
    if (owner == stage) ordered[{time, owner}] = {PipelineAction::kSendOutput, task};
    if (consumer->chunk % dims.pp == stage)
      ordered[{time, owner}] = {PipelineAction::kRecvInput, *consumer};
  }
  std::vector<PipelineAction> actions;
  actions.reserve(ordered.size());
  for (const auto& [key, action] : ordered) actions.push_back(action);
  return actions;
}

}  // namespace burnish::parallel
