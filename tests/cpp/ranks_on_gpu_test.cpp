// What several ranks need on GPUs, shown with a simulation and with the pretend device.

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <map>
#include <set>
#include <thread>

#include "burnish/comm/mesh.h"
#include "burnish/parallel/pipeline_p2p.h"
#include "emulated_gpu.h"

namespace burnish::parallel {
namespace {

using Actions =
    std::function<std::vector<PipelineAction>(const comm::ParallelDims&, int64_t, int64_t, bool)>;

/// Each receive just before its task, and each send just after.
std::vector<PipelineAction> just_in_time(const comm::ParallelDims& layout, int64_t stage,
                                         int64_t batches, bool trains) {
  const int64_t last = layout.pp * layout.virtual_stages - 1;
  std::vector<PipelineAction> all;
  for (const PipelineTask& task : schedule_1f1b(layout, stage, batches, trains)) {
    if (task.chunk != (task.is_backward ? last : 0))
      all.push_back({PipelineAction::kRecvInput, task});
    all.push_back({PipelineAction::kCompute, task});
    if (task.chunk != (task.is_backward ? 0 : last))
      all.push_back({PipelineAction::kSendOutput, task});
  }
  return all;
}

std::tuple<int64_t, int64_t, bool> key_of(const PipelineTask& task) {
  return {task.micro_batch, task.chunk, task.is_backward};
}

/// Whether all stages end if each host waits for its whole device after every action. A send then
/// ends only while the receive that matches it is the peer's current action.
bool ends_under_device_wide_waits(const Actions& order, const comm::ParallelDims& layout,
                                  int64_t batches, bool trains) {
  std::vector<std::deque<PipelineAction>> left;
  for (int64_t stage = 0; stage < layout.pp; ++stage) {
    const std::vector<PipelineAction> own = order(layout, stage, batches, trains);
    left.emplace_back(own.begin(), own.end());
  }
  for (bool moved = true; std::exchange(moved, false);) {
    for (auto& own : left) {
      if (own.empty() || own.front().kind == PipelineAction::kRecvInput) continue;
      if (own.front().kind == PipelineAction::kSendOutput) {
        PipelineTask taker = own.front().task;
        taker.chunk += taker.is_backward ? -1 : 1;
        auto& theirs = left.at(taker.chunk % layout.pp);
        if (theirs.empty() || theirs.front().kind != PipelineAction::kRecvInput ||
            key_of(theirs.front().task) != key_of(taker))
          continue;
        theirs.pop_front();
      }
      own.pop_front();
      moved = true;
    }
  }
  return std::ranges::all_of(left, [](const auto& own) { return own.empty(); });
}

void for_each_pipeline(const std::function<void(const comm::ParallelDims&, int64_t, bool)>& check) {
  for (int64_t stages = 2; stages <= 8; ++stages) {
    for (const int64_t chunks : {1, 2, 3}) {
      for (const int64_t batches : {int64_t{0}, int64_t{1}, stages, stages + 1, 4 * stages}) {
        if (chunks > 1 && batches % stages != 0) continue;
        SCOPED_TRACE(::testing::Message() << stages << " x " << chunks << ", " << batches);
        for (const bool trains : {false, true})
          check({.world_size = stages, .pp = stages, .virtual_stages = chunks}, batches, trains);
      }
    }
  }
}

TEST(PipelineTransfers, CannotDeadlockUnderDeviceWideWaits) {
  EXPECT_FALSE(ends_under_device_wide_waits(just_in_time, {.pp = 2, .virtual_stages = 2}, 4, true));
  for_each_pipeline([](const comm::ParallelDims& layout, int64_t batches, bool trains) {
    EXPECT_TRUE(ends_under_device_wide_waits(pipeline_actions, layout, batches, trains));
  });
}

TEST(PipelineTransfers, KeepTheScheduleAndTheOrderOfMessagesAndHoldFewInputs) {
  for_each_pipeline([](const comm::ParallelDims& layout, int64_t batches, bool trains) {
    const int64_t last = layout.pp * layout.virtual_stages - 1;
    for (int64_t stage = 0; stage < layout.pp; ++stage) {
      const std::vector<PipelineTask> tasks = schedule_1f1b(layout, stage, batches, trains);
      std::map<bool, std::deque<PipelineTask>> received;  // by direction
      size_t done = 0;
      bool unsent = false;
      for (const auto& [kind, task] : pipeline_actions(layout, stage, batches, trains)) {
        std::deque<PipelineTask>& inputs = received[task.is_backward];
        if (kind == PipelineAction::kRecvInput) {
          inputs.push_back(task);
          ASSERT_LE(std::ssize(inputs), layout.pp + 1);
        } else if (kind == PipelineAction::kSendOutput) {
          ASSERT_TRUE(std::exchange(unsent, false));
          ASSERT_EQ(key_of(task), key_of(tasks.at(done - 1)));
        } else {
          ASSERT_FALSE(std::exchange(unsent, task.chunk != (task.is_backward ? 0 : last)));
          ASSERT_EQ(key_of(task), key_of(tasks.at(done++)));
          if (task.chunk == (task.is_backward ? last : 0)) continue;
          ASSERT_FALSE(inputs.empty());
          ASSERT_EQ(key_of(inputs.front()), key_of(task));
          inputs.pop_front();
        }
      }
      EXPECT_EQ(done, tasks.size());
      EXPECT_FALSE(unsent);
    }
  });
}

/// A group whose other ranks say whatever this one last said. It notes its calls for a device.
class EchoLink final : public comm::Transport {
 public:
  EchoLink(int64_t rank, int64_t size) : rank_(rank), size_(size) {}
  std::set<std::string> calls;

  [[nodiscard]] int64_t rank() const override { return rank_; }
  [[nodiscard]] int64_t size() const override { return size_; }
  comm::Work send(const Tensor& values, int64_t /*to*/) override {
    sent_ = values;
    return note("send", values);
  }
  comm::Work recv(const Tensor& values, int64_t /*from*/) override {
    if (!values.is_cpu()) return note("receive", values);
    return [this, values] { values.copy_(sent_); };
  }
  comm::Work all_reduce(const Tensor& values) override { return note("all_reduce", values); }
  comm::Work all_gather(Tensor all, Tensor /*own*/) override { return note("all_gather", all); }
  comm::Work reduce_scatter(Tensor /*own*/, Tensor all) override {
    return note("reduce_scatter", all);
  }
  comm::Work all_to_all(Tensor in, Tensor /*out*/, std::vector<int64_t> /*in_counts*/,
                        std::vector<int64_t> /*out_counts*/) override {
    return note("all_to_all", in);
  }
  std::unique_ptr<comm::KeyValueStore> connect_store() override { return nullptr; }

 private:
  comm::Work note(const char* call, const Tensor& values) {
    if (!values.is_cpu()) calls.insert(call);
    return [] {};
  }

  int64_t rank_;
  int64_t size_;
  Tensor sent_;
};

class PretendRanks : public ::testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("BURNISH_TEST_DEVICE") != nullptr) GTEST_SKIP() << "needs the pretend device";
    emulated_install(true);
  }
  void TearDown() override {
    if (!IsSkipped()) emulated_break("");
  }

  static at::Device device() { return {at::kPrivateUse1, 1}; }
  static bool eventually(const std::function<bool()>& holds) {
    for (int tries = 0; tries < 6000 && !holds(); ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return holds();
  }
  static bool is_at_work() { return comm::WaitScope::current().what.empty(); }
};

TEST_F(PretendRanks, ARankWaitsForAsLongAsItsDeviceHasNotEndedATransfer) {
  ASSERT_TRUE(eventually(is_at_work));
  const comm::Group group(std::make_shared<EchoLink>(0, 2), "the tensor axis");
  const Tensor values = ops::zeros({2}, at::TensorOptions(device()).dtype(at::kFloat));
  emulated_break("stream");
  const int64_t queries = emulated_count("queries");
  group.all_reduce(values);
  ASSERT_TRUE(eventually([&] { return emulated_count("queries") > queries + 1; }));
  EXPECT_EQ(comm::WaitScope::current().what, "an all-reduce (the tensor axis)");
  EXPECT_GT(comm::WaitScope::current().seconds, 0);
  emulated_break("");
  ASSERT_TRUE(eventually(is_at_work));

  // The host may also block between a transfer's start and the wait for it.
  const comm::Work arrival = group.recv(values, 1);
  const int64_t more = emulated_count("queries");
  ASSERT_TRUE(eventually([&] { return emulated_count("queries") > more; }));
  EXPECT_EQ(comm::WaitScope::current().what, "a receive (the tensor axis)");
  arrival();
  EXPECT_TRUE(eventually(is_at_work));
}

TEST_F(PretendRanks, AMeshStartsEveryCommunicatorThatAStepUses) {
  const comm::ParallelDims layout{.world_size = 64,
                                  .tp = 2,
                                  .cp = 2,
                                  .pp = 2,
                                  .virtual_stages = 2,
                                  .ep = 2,
                                  .zero_stage = 3,
                                  .zero_shards = 4};
  std::vector<std::shared_ptr<EchoLink>> links;
  const comm::Mesh mesh(layout, device(), [&](const auto& sets) {
    return links.emplace_back(std::make_shared<EchoLink>(0, std::ssize(sets[0])));
  });
  std::map<std::string, int> started;
  for (const auto& link : links) {
    if (link->calls.empty()) ++started["never"];
    for (const std::string& call : link->calls) ++started[call];
  }
  // Checkpoints, results and the data axis are the host's. Four edges and the two ends make pairs.
  EXPECT_EQ(started, (std::map<std::string, int>{{"never", 3},
                                                 {"all_reduce", 8},
                                                 {"all_gather", 4},
                                                 {"all_to_all", 1},
                                                 {"send", 3},
                                                 {"receive", 3}}));
  EXPECT_TRUE(eventually(is_at_work));
}

}  // namespace
}  // namespace burnish::parallel
