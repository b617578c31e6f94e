#include "burnish/comm/parallel_dims.h"

#include <array>
#include <numeric>

#include "burnish/core/error.h"

namespace burnish::comm {
namespace {

struct SizeOption {
  const char* option;
  int64_t ParallelDims::* member;
};
constexpr std::array<SizeOption, 5> kSizeOptions{
    {{"tensor_parallel_size", &ParallelDims::tp},
     {"pipeline_parallel_size", &ParallelDims::pp},
     {"context_parallel_size", &ParallelDims::cp},
     {"virtual_pipeline_size", &ParallelDims::virtual_stages},
     {"expert_parallel_size", &ParallelDims::ep}}};

void require_divisible(const ParallelDims& dims) {
  ParallelDims fitted = dims;
  fitted.tp = largest_divisor(dims.world_size, dims.tp);
  fitted.pp = largest_divisor(dims.world_size / fitted.tp, dims.pp);
  fitted.cp = largest_divisor(dims.world_size / fitted.tp / fitted.pp, dims.cp);
  if (fitted.tp != dims.tp || fitted.pp != dims.pp || fitted.cp != dims.cp) {
    const double needed = 1.0 * dims.tp * dims.pp * dims.cp;
    dims.reject_layout(
        formatted("The tensor, pipeline and context sizes multiply to {0}, so they need "
                  "num_processes {0} or a multiple, but the job has {1}",
                  needed, dims.world_size),
        fitted);
  }
  fitted.ep = largest_divisor(dims.replicas(), dims.ep);
  if (fitted.ep != dims.ep) {
    dims.reject_layout(
        formatted(
            "expert_parallel_size must divide the {} ranks that the tensor and pipeline axes leave",
            dims.replicas()),
        fitted);
  }
}

}  // namespace

int64_t largest_divisor(int64_t number, int64_t limit) {
  int64_t divisor = std::max<int64_t>(std::min(number, limit), 1);
  while (number % divisor != 0) --divisor;
  return divisor;
}

ParallelDims ParallelDims::read(const Fields& options, int64_t ranks) {
  ParallelDims dims{ranks, options.size("local_ranks", 1)};
  for (const auto& [option, member] : kSizeOptions) dims.*member = options.size(option, 1);
  if (dims.pp == 1) dims.virtual_stages = 1;
  require_divisible(dims);

  dims.zero_stage = options.get<int64_t>("zero_stage", 1);
  if (dims.zero_stage < 0 || dims.zero_stage > 3)
    options.fail("zero_stage", "must be 0, 1, 2 or 3");
  const int64_t requested = options.size("zero_shard_size", dims.replicas());
  // A job that restarts on fewer ranks than zero_shard_size shards over those that it has.
  dims.zero_shards = dims.zero_stage > 0 ? std::min(requested, dims.replicas()) : 1;
  if (dims.replicas() % dims.zero_shards != 0) {
    options.fail("zero_shard_size",
                 formatted("must divide the {} ranks that hold the same weights. Use {}",
                           dims.replicas(), largest_divisor(dims.replicas(), requested)));
  }
  if (dims.zero_shards == 1) dims.zero_stage = 0;

  if (options.has("communication_data_type")) {
    dims.reduce_dtype = std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(
        options.choice("communication_data_type", {"fp32", "bf16", "fp16"}));
  }
  if (options.has("ddp_bucket_cap_mb")) {
    const double bytes = std::min(options.positive("ddp_bucket_cap_mb"), 1e6) * 0x1p20;
    dims.bucket_bytes = std::max<int64_t>(static_cast<int64_t>(bytes), 1);
  }
  options.update("overlap_comm", dims.overlap_comm);
  options.reject_unknown();
  return dims;
}

int64_t ParallelDims::expert_zero_shards() const { return zero_shards / std::gcd(zero_shards, ep); }

std::string ParallelDims::describe() const {
  std::vector<std::string> axes;
  if (dp() > 1) axes.push_back(formatted("data {}", dp()));
  if (cp > 1) axes.push_back(formatted("context {}", cp));
  if (tp > 1) axes.push_back(formatted("tensor {}", tp));
  if (pp > 1) axes.push_back(formatted("pipeline {}", pp));
  std::string text = axes.empty() ? "one process" : joined(axes, " x ");
  if (virtual_stages > 1) text += formatted(" in {} chunks each", virtual_stages);
  if (ep > 1) text += formatted(", experts over {}", ep);
  if (zero_stage > 0) text += formatted(", ZeRO {} over {}", zero_stage, zero_shards);
  return text;
}

void ParallelDims::reject_layout(const std::string& problem, ParallelDims suggestion) const {
  if (suggestion.pp == 1) suggestion.virtual_stages = virtual_stages;
  std::vector<std::string> changes;
  for (const auto& [option, member] : kSizeOptions) {
    if (suggestion.*member != this->*member)
      changes.push_back(formatted("{} {}", option, suggestion.*member));
  }
  if (suggestion.zero_stage != zero_stage)
    changes.push_back(formatted("zero_stage {}", suggestion.zero_stage));
  burnish::reject("{}. This job would work with {}.", problem, joined(changes, " and "));
}

std::vector<std::vector<int64_t>> ParallelDims::rank_groups(int64_t count, int64_t stride) const {
  std::vector<std::vector<int64_t>> all;
  for (int64_t first = 0; first < world_size; ++first) {
    if (first / stride % count != 0) continue;
    std::vector<int64_t>& set = all.emplace_back();
    for (int64_t i = 0; i < count; ++i) set.push_back(first + i * stride);
  }
  return all;
}

}  // namespace burnish::comm
