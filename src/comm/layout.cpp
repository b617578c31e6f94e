#include "burnish/comm/layout.h"

#include <array>
#include <numeric>

#include "burnish/core/error.h"

namespace burnish::comm {
namespace {

struct Size {
  const char* option;
  int64_t Layout::* member;
};
constexpr std::array<Size, 5> kSizes{{{"tensor_parallel_size", &Layout::tensor},
                                      {"pipeline_parallel_size", &Layout::pipeline},
                                      {"context_parallel_size", &Layout::context},
                                      {"virtual_pipeline_size", &Layout::chunks},
                                      {"expert_parallel_size", &Layout::expert}}};

void require_fit(const Layout& layout) {
  Layout fitted = layout;
  fitted.tensor = divisor_within(layout.ranks, layout.tensor);
  fitted.pipeline = divisor_within(layout.ranks / fitted.tensor, layout.pipeline);
  fitted.context = divisor_within(layout.ranks / fitted.tensor / fitted.pipeline, layout.context);
  if (fitted.tensor != layout.tensor || fitted.pipeline != layout.pipeline ||
      fitted.context != layout.context) {
    const double needed = 1.0 * layout.tensor * layout.pipeline * layout.context;
    layout.refuse(formatted("The tensor, pipeline and context sizes multiply to {0}, so they need "
                            "num_processes {0} or a multiple, but the job has {1}",
                            needed, layout.ranks),
                  fitted);
  }
  fitted.expert = divisor_within(layout.replicas(), layout.expert);
  if (fitted.expert != layout.expert) {
    layout.refuse(
        formatted(
            "expert_parallel_size must divide the {} ranks that the tensor and pipeline axes leave",
            layout.replicas()),
        fitted);
  }
}

}  // namespace

int64_t divisor_within(int64_t number, int64_t most) {
  int64_t divisor = std::max<int64_t>(std::min(number, most), 1);
  while (number % divisor != 0) --divisor;
  return divisor;
}

Layout Layout::read(const Fields& options, int64_t ranks) {
  Layout layout{ranks, options.size("local_ranks", 1)};
  for (const auto& [option, member] : kSizes) layout.*member = options.size(option, 1);
  if (layout.pipeline == 1) layout.chunks = 1;
  require_fit(layout);

  layout.zero_stage = options.get<int64_t>("zero_stage", 1);
  if (layout.zero_stage < 0 || layout.zero_stage > 3)
    options.fail("zero_stage", "must be 0, 1, 2 or 3");
  const int64_t asked = options.size("zero_shard_size", layout.replicas());
  // A job that has shrunk to fewer ranks than one set of shards goes on with those that it has.
  layout.shards = layout.zero_stage > 0 ? std::min(asked, layout.replicas()) : 1;
  if (layout.replicas() % layout.shards != 0) {
    options.fail("zero_shard_size",
                 formatted("must divide the {} ranks that hold the same weights. Use {}",
                           layout.replicas(), divisor_within(layout.replicas(), asked)));
  }
  if (layout.shards == 1) layout.zero_stage = 0;

  if (options.has("communication_data_type")) {
    layout.wire = std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(
        options.choice("communication_data_type", {"fp32", "bf16", "fp16"}));
  }
  if (options.has("ddp_bucket_cap_mb")) {
    const double bytes = std::min(options.positive("ddp_bucket_cap_mb"), 1e6) * 0x1p20;
    layout.bucket_bytes = std::max<int64_t>(static_cast<int64_t>(bytes), 1);
  }
  options.update("overlap_comm", layout.overlap);
  options.refuse_unread();
  return layout;
}

int64_t Layout::expert_shards() const { return shards / std::gcd(shards, expert); }

std::string Layout::describe() const {
  std::vector<std::string> axes;
  if (data() > 1) axes.push_back(formatted("data {}", data()));
  if (context > 1) axes.push_back(formatted("context {}", context));
  if (tensor > 1) axes.push_back(formatted("tensor {}", tensor));
  if (pipeline > 1) axes.push_back(formatted("pipeline {}", pipeline));
  std::string text = axes.empty() ? "one process" : joined(axes, " x ");
  if (chunks > 1) text += formatted(" in {} chunks each", chunks);
  if (expert > 1) text += formatted(", experts over {}", expert);
  if (zero_stage > 0) text += formatted(", ZeRO {} over {}", zero_stage, shards);
  return text;
}

void Layout::refuse(const std::string& problem, Layout instead) const {
  if (instead.pipeline == 1) instead.chunks = chunks;
  std::vector<std::string> changes;
  for (const auto& [option, member] : kSizes) {
    if (instead.*member != this->*member)
      changes.push_back(formatted("{} {}", option, instead.*member));
  }
  if (instead.zero_stage != zero_stage)
    changes.push_back(formatted("zero_stage {}", instead.zero_stage));
  burnish::refuse("{}. This job would work with {}.", problem, joined(changes, " and "));
}

std::vector<std::vector<int64_t>> Layout::sets(int64_t count, int64_t stride) const {
  std::vector<std::vector<int64_t>> all;
  for (int64_t first = 0; first < ranks; ++first) {
    if (first / stride % count != 0) continue;
    std::vector<int64_t>& set = all.emplace_back();
    for (int64_t i = 0; i < count; ++i) set.push_back(first + i * stride);
  }
  return all;
}

}  // namespace burnish::comm
