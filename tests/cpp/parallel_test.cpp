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
  int64_t max_in_flight = 0;  // micro-batches in flight on the first stage
};

/// Runs all stages' schedules, one task per tick, and fails on a deadlock.
Timeline simulate(const comm::ParallelDims& dims, int64_t batches) {
  const int64_t last = dims.pp * dims.virtual_stages - 1;
  std::vector<std::vector<PipelineTask>> left;
  for (int64_t stage = 0; stage < dims.pp; ++stage) {
    left.push_back(schedule_1f1b(dims, stage, batches, true));
    std::ranges::reverse(left.back());
  }
  std::set<std::tuple<int64_t, int64_t, bool>> done;
  Timeline line;
  for (int64_t in_flight = 0; std::ssize(done) < 2 * batches * (last + 1); ++line.ticks) {
    const auto before = done;
    for (auto& tasks : left) {
      if (tasks.empty()) continue;
      const auto [batch, chunk, back] = tasks.back();
      const bool ready = back ? before.contains({batch, std::min(chunk + 1, last), chunk < last})
                              : chunk == 0 || before.contains({batch, chunk - 1, false});
      if (!ready) continue;
      done.insert({batch, chunk, back});
      tasks.pop_back();
      if (&tasks == left.data())
        line.max_in_flight = std::max(line.max_in_flight, in_flight += back ? -1 : 1);
    }
    if (done.size() > before.size()) continue;
    ADD_FAILURE() << "deadlock in " << dims.describe();
    break;
  }
  return line;
}

TEST(PipelineSchedule, RunsEveryTaskWithTheBubbleAndMemoryOf1F1B) {
  for (const int64_t stages : {2, 3, 5}) {
    for (const int64_t chunks : {1, 2, 3}) {
      const comm::ParallelDims dims{.world_size = stages, .pp = stages, .virtual_stages = chunks};
      for (int64_t batches = 1; batches <= 4 * stages; ++batches) {
        if (chunks > 1 && batches % stages != 0) continue;
        const Timeline line = simulate(dims, batches);
        EXPECT_EQ(line.ticks, 2 * (batches * chunks + stages - 1));
        EXPECT_LE(line.max_in_flight, chunks == 1 ? stages : (chunks + 1) * stages - 1);
      }
    }
  }
}

TEST(LoadBalancing, GivesEachItemToOneRankAndEvensOutTheirCosts) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const auto ranks = static_cast<int64_t>(2 + seed % 7);
    std::vector<double> costs(8 * ranks);
    for (size_t i = 0; i < costs.size(); ++i)
      costs[i] = 100 + 400 * Hash().add(seed).add(i).uniform();
    std::vector<int> uses(costs.size());
    double max_cost = 0;
    for (const auto& items : balance_across_ranks(costs, ranks)) {
      double sum = 0;
      for (const int64_t item : items) {
        ++uses.at(item);
        sum += costs[item];
      }
      max_cost = std::max(max_cost, sum);
    }
    EXPECT_EQ(uses, std::vector<int>(costs.size(), 1));
    EXPECT_LT(max_cost * ranks, 1.02 * std::reduce(costs.begin(), costs.end()));
  }
}

TEST(CommStream, RunsTasksInOrderAndPropagatesAFailure) {
  const auto stream = comm::CommStream::create(at::kCPU);
  std::vector<int> order;
  for (int task = 0; task < 3; ++task) stream->enqueue([&order, task] { order.push_back(task); });
  stream->synchronize();
  EXPECT_EQ(order, (std::vector{0, 1, 2}));
  stream->enqueue([] { throw std::runtime_error("lost"); });
  EXPECT_THROW(stream->wait(stream->enqueue([] {})), std::runtime_error);
}

}  // namespace
}  // namespace burnish::parallel
