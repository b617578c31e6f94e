#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>

#include "burnish/core/hash.h"
#include "burnish/parallel/load_balancing.h"
#include "burnish/parallel/pipeline_schedule.h"

namespace burnish::parallel {
namespace {

struct Timeline {
  int64_t ticks = 0;
  int64_t most_held = 0;  // by the first stage
};

/// Runs all stages' schedules, a task a tick, and fails if they come to a standstill.
Timeline simulate(const comm::ParallelDims& layout, int64_t batches) {
  const int64_t last = layout.pp * layout.virtual_stages - 1;
  std::vector<std::vector<PipelineTask>> left;
  for (int64_t stage = 0; stage < layout.pp; ++stage) {
    left.push_back(schedule_1f1b(layout, stage, batches, true));
    std::ranges::reverse(left.back());
  }
  std::set<std::tuple<int64_t, int64_t, bool>> done;
  Timeline line;
  for (int64_t held = 0; std::ssize(done) < 2 * batches * (last + 1); ++line.ticks) {
    const auto before = done;
    for (auto& tasks : left) {
      if (tasks.empty()) continue;
      const auto [batch, chunk, back] = tasks.back();
      const bool ready = back ? before.contains({batch, std::min(chunk + 1, last), chunk < last})
                              : chunk == 0 || before.contains({batch, chunk - 1, false});
      if (!ready) continue;
      done.insert({batch, chunk, back});
      tasks.pop_back();
      if (&tasks == left.data()) line.most_held = std::max(line.most_held, held += back ? -1 : 1);
    }
    if (done.size() > before.size()) continue;
    ADD_FAILURE() << "a standstill in " << layout.describe();
    break;
  }
  return line;
}

TEST(LrSchedule, DoesEveryTaskWithTheBubbleAndTheMemoryOfOneForwardOneBackward) {
  for (const int64_t stages : {2, 3, 5}) {
    for (const int64_t chunks : {1, 2, 3}) {
      const comm::ParallelDims layout{.world_size = stages, .pp = stages, .virtual_stages = chunks};
      for (int64_t batches = 1; batches <= 4 * stages; ++batches) {
        if (chunks > 1 && batches % stages != 0) continue;
        const Timeline line = simulate(layout, batches);
        EXPECT_EQ(line.ticks, 2 * (batches * chunks + stages - 1));
        EXPECT_LE(line.most_held, chunks == 1 ? stages : (chunks + 1) * stages - 1);
      }
    }
  }
}

TEST(Balance, GivesEachItemToOneRankAndEvensOutTheirCosts) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const auto ranks = static_cast<int64_t>(2 + seed % 7);
    std::vector<double> costs(8 * ranks);
    for (size_t i = 0; i < costs.size(); ++i)
      costs[i] = 100 + 400 * Hash().add(seed).add(i).uniform();
    std::vector<int> uses(costs.size());
    double most = 0;
    for (const auto& hand : balance_across_ranks(costs, ranks)) {
      double sum = 0;
      for (const int64_t item : hand) {
        ++uses.at(item);
        sum += costs[item];
      }
      most = std::max(most, sum);
    }
    EXPECT_EQ(uses, std::vector<int>(costs.size(), 1));
    EXPECT_LT(most * ranks, 1.02 * std::reduce(costs.begin(), costs.end()));
  }
}

TEST(CommStream, RunsTasksInOrderAndPassesOnAFailure) {
  const auto lane = comm::CommStream::create(at::kCPU);
  std::vector<int> order;
  for (int task = 0; task < 3; ++task) lane->enqueue([&order, task] { order.push_back(task); });
  lane->synchronize();
  EXPECT_EQ(order, (std::vector{0, 1, 2}));
  lane->enqueue([] { throw std::runtime_error("lost"); });
  EXPECT_THROW(lane->wait(lane->enqueue([] {})), std::runtime_error);
}

}  // namespace
}  // namespace burnish::parallel
