// Fits a job into its memory.

#include <algorithm>
#include <bit>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/plan/memory.h"

namespace burnish::plan {
namespace {

constexpr int64_t kFewestTokens = 256;

/// Halves the tokens or the patches of every document.
void halve(WorkloadStats& load, std::initializer_list<double Work::*> members) {
  for (const auto member : members) {
    load.heaviest.*member /= 2;
    for (Work& update : load.sampled) update.*member /= 2;
  }
}

double least_bytes(const Job& job, const comm::ParallelDims& layout, const MemoryOverrides& wish) {
  const ShardedJob run(job, layout);
  return memory_of(run, candidate_policies(run, wish).back()).total();
}

/// At most what is left of a load once its examples are cut to `length` tokens.
WorkloadStats cut_to(WorkloadStats load, int64_t length) {
  Workload& demand = load.workload;
  demand.longest_eval_example.tokens = std::min(demand.longest_eval_example.tokens, length);
  if (length >= demand.longest_example.tokens) return load;
  // A document may also hold a second answer, or a generated completion.
  const int64_t given = std::max(demand.longest_document - demand.completion_tokens, int64_t{1});
  demand.longest_document =
      given * length / demand.longest_example.tokens + demand.completion_tokens;
  const auto cut = [most = static_cast<double>(demand.longest_document)](Work& update) {
    const double lost = std::max(update.longest - most, 0.0);
    const double tokens =
        std::clamp(update.tokens - lost, 1.0, std::max(update.documents, 1.0) * most);
    update.targets *= tokens / update.tokens;
    update.tokens = tokens;
    update.longest -= lost;
  };
  cut(load.heaviest);
  std::ranges::for_each(load.sampled, cut);
  return load;
}

/// Names the longest example, if the job would fit with shorter ones.
std::string shorter_examples(Job job, const comm::ParallelDims& layout,
                             const MemoryOverrides& wish) {
  const WorkloadStats whole = job.stats;
  const LongestExample& longest = std::max(
      whole.workload.longest_example, whole.workload.longest_eval_example,
      [](const LongestExample& a, const LongestExample& b) { return a.tokens < b.tokens; });
  if (!longest.place) return {};
  for (auto length = static_cast<int64_t>(std::bit_floor<uint64_t>(longest.tokens - 1));
       length >= kFewestTokens; length /= 2) {
    job.stats = cut_to(whole, length);
    if (least_bytes(job, layout, wish) > 0.9 * job.limit_bytes.value_or(INFINITY)) continue;
    return formatted(
        " The longest example, {}, has {} tokens, and the run would fit with none over {}. Shorten "
        "or remove the longer ones{}.",
        longest.place(), longest.tokens, length,
        whole.workload.completions > 0
            ? ""
            : formatted(", or set max_length to {} to cut them", length));
  }
  return {};
}

std::string remedies(Job job, const comm::ParallelDims& layout, MemoryOverrides wish) {
  const auto least = [&] { return least_bytes(job, layout, wish); };
  std::vector<std::string> found;
  double need = least();
  const auto offer = [&](const char* change) {
    const double now = least();
    if (now >= 0.98 * need) return;
    found.push_back(
        formatted("{:.2f} GB {} {}", now / 1e9, found.empty() ? "with" : "also with", change));
    need = now;
  };
  wish = {.recompute = true};
  offer("gradient_checkpointing on and micro_batch_tokens unset");
  job.optimizer.grad_dtype = at::kBFloat16;
  job.optimizer.kind = optim::OptimizerOptions::kAdamW8Bit;
  offer("the bf16 gradients and 8-bit AdamW of memory_mode lean");
  const bool on_cpu = job.device.is_cpu();
  job.optimizer.offload.target = on_cpu ? optim::Offload::kDisk : optim::Offload::kHost;
  offer(on_cpu ? "offload_optimizer disk" : "offload_optimizer cpu");
  job.stats.workload.longest_document /= 2;
  job.stats.workload.longest_eval_example.tokens /= 2;
  halve(job.stats, {&Work::tokens, &Work::targets, &Work::longest});
  offer("examples or completions half as long");
  job.stats.workload.max_patches /= 2;
  halve(job.stats, {&Work::patches});
  offer("half the pixels in a row");
  return found.empty() ? "Use" : formatted("It would need {}. Or use", joined(found, "; "));
}

}  // namespace

std::vector<MemoryPolicy> candidate_policies(const ShardedJob& run, const MemoryOverrides& wish) {
  const Job& job = run.job();
  const Workload& demand = job.stats.workload;
  const bool given = wish.micro_batch_tokens > 0;
  int64_t budget =
      given ? wish.micro_batch_tokens : job.default_micro_batch_tokens() * run.layout().cp;
  // Tokens that one document needs anyway are free.
  const int64_t fewest =
      given ? budget : std::max(kFewestTokens, std::min(demand.longest_document, budget));
  const nn::Recompute all = nn::Recompute::all(job.model.spec);
  std::vector<MemoryPolicy> ways{{budget, wish.recompute == true ? all : nn::Recompute{}}};
  const auto shrink_to = [&](int64_t least) {
    while (budget > least) {
      budget = std::max(budget / 2, least);
      ways.push_back({budget, ways.back().recompute});
    }
  };
  // Below a quarter, a micro-batch spends so long reading the weights that recomputing is quicker.
  shrink_to(std::max(fewest, budget / 4));
  if (!wish.recompute) {
    const int64_t tower =
        demand.max_patches > 0 && job.model.tower_has_grad ? all.vision_layers : 0;
    for (int64_t layers = 1; layers <= tower; ++layers) ways.push_back({budget, {0, 0, layers}});
    // For the time that it takes, an MLP gives back more than a whole layer.
    for (int64_t mlps = 1; mlps <= all.mlps; ++mlps) ways.push_back({budget, {mlps, 0, tower}});
    for (int64_t layers = 1; layers <= all.layers; ++layers)
      ways.push_back({budget, {all.mlps, layers, tower}});
  }
  shrink_to(fewest);
  return ways;
}

int64_t first_to_fit(const ShardedJob& run, std::span<const MemoryPolicy> ways,
                     const ShardedJob::Stage& stage) {
  // A tenth is left for the system and for what the estimate misses.
  const double room = 0.9 * run.job().limit_bytes.value_or(INFINITY);
  const auto is_too_large = [&](const MemoryPolicy& way) {
    return memory_of(run, way, stage).total() > room;
  };
  if (!is_too_large(ways.front())) return 0;
  return std::ranges::partition_point(ways.first(ways.size() - 1), is_too_large) - ways.begin();
}

MemoryPolicy choose_policy(const ShardedJob& run, const MemoryOverrides& wish) {
  const std::vector<MemoryPolicy> ways = candidate_policies(run, wish);
  int64_t way = 0;
  // All ranks go the way of the one that has least room.
  for (const ShardedJob::Stage& stage : run.stages())
    way += first_to_fit(run, std::span(ways).subspan(way), stage);
  return ways[way];
}

std::string explain_out_of_memory(const ShardedJob& run, const MemoryOverrides& wish,
                                  const Memory& need) {
  const comm::ParallelDims& layout = run.layout();
  return formatted(
      "This run needs about {:.2f} GB of memory, {:.2f} GB of it for the weights, the optimizer "
      "and the program, but there is {:.2f} GB. {} {}{}a smaller model.{}",
      need.total() / 1e9, need.persistent() / 1e9, run.job().limit_bytes.value_or(0) / 1e9,
      remedies(run.job(), layout, wish),
      layout.replicas() > 1 && layout.zero_stage < 3 ? "zero_stage 3, " : "",
      run.job().model.has_adapters() ? "" : "LoRA or ", shorter_examples(run.job(), layout, wish));
}

}  // namespace burnish::plan
