// Fits a job into its memory.

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/plan/memory.h"

namespace burnish::plan {
namespace {

constexpr int64_t kFewestTokens = 256;

/// Halves the tokens or the patches of every document.
void halve(Load& load, std::initializer_list<double Work::*> members) {
  for (const auto member : members) {
    load.heaviest.*member /= 2;
    for (Work& update : load.first) update.*member /= 2;
  }
}

std::string remedies(Job job, const comm::Layout& layout, Wish wish) {
  const auto least = [&] {
    const Arrangement run(job, layout);
    return memory_of(run, ladder(run, wish).back()).total();
  };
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
  job.optimizer.grad_type = at::kBFloat16;
  job.optimizer.kind = optim::OptimizerOptions::kAdamW8Bit;
  offer("the bf16 gradients and 8-bit AdamW of memory_mode lean");
  const bool on_cpu = job.device.is_cpu();
  job.optimizer.offload.place = on_cpu ? optim::Offload::kDisk : optim::Offload::kHost;
  offer(on_cpu ? "offload_optimizer disk" : "offload_optimizer cpu");
  job.load.demand.longest_document /= 2;
  halve(job.load, {&Work::tokens, &Work::targets, &Work::longest});
  offer("half the max_length or length of completions");
  job.load.demand.most_patches /= 2;
  halve(job.load, {&Work::patches});
  offer("half the pixels in a row");
  return found.empty() ? "Use" : formatted("It would need {}. Or use", joined(found, "; "));
}

}  // namespace

std::vector<Way> ladder(const Arrangement& run, const Wish& wish) {
  const Job& job = run.job();
  const Demand& demand = job.load.demand;
  const bool given = wish.micro_batch_tokens > 0;
  int64_t budget = given ? wish.micro_batch_tokens : job.pass_tokens() * run.layout().context;
  // Tokens that one document needs anyway are free.
  const int64_t fewest =
      given ? budget : std::max(kFewestTokens, std::min(demand.longest_document, budget));
  const nn::Recompute all = nn::Recompute::all(job.model.spec);
  std::vector<Way> ways{{budget, wish.recompute == true ? all : nn::Recompute{}}};
  const auto shrink_to = [&](int64_t least) {
    while (budget > least) {
      budget = std::max(budget / 2, least);
      ways.push_back({budget, ways.back().recompute});
    }
  };
  // Below a quarter, a micro-batch spends so long reading the weights that recomputing is quicker.
  shrink_to(std::max(fewest, budget / 4));
  if (!wish.recompute) {
    const int64_t tower = demand.most_patches > 0 && job.model.tower_learns ? all.tower : 0;
    for (int64_t layers = 1; layers <= tower; ++layers) ways.push_back({budget, {0, 0, layers}});
    // For the time that it takes, an MLP gives back more than a whole layer.
    for (int64_t mlps = 1; mlps <= all.mlps; ++mlps) ways.push_back({budget, {mlps, 0, tower}});
    for (int64_t layers = 1; layers <= all.layers; ++layers)
      ways.push_back({budget, {all.mlps, layers, tower}});
  }
  shrink_to(fewest);
  return ways;
}

int64_t first_to_fit(const Arrangement& run, std::span<const Way> ways,
                     const Arrangement::Stage& stage) {
  // A tenth is left for the system and for what the estimate misses.
  const double room = 0.9 * run.job().limit_bytes.value_or(INFINITY);
  const auto is_too_large = [&](const Way& way) {
    return memory_of(run, way, stage).total() > room;
  };
  if (!is_too_large(ways.front())) return 0;
  return std::ranges::partition_point(ways.first(ways.size() - 1), is_too_large) - ways.begin();
}

Way choose_way(const Arrangement& run, const Wish& wish) {
  const std::vector<Way> ways = ladder(run, wish);
  int64_t way = 0;
  // All ranks go the way of the one that has least room.
  for (const Arrangement::Stage& stage : run.stages())
    way += first_to_fit(run, std::span(ways).subspan(way), stage);
  return ways[way];
}

std::string explain_shortage(const Arrangement& run, const Wish& wish, const Memory& need) {
  const comm::Layout& layout = run.layout();
  return formatted(
      "This run needs about {:.2f} GB of memory, {:.2f} GB of it for the weights, the optimizer "
      "and the program, but there is {:.2f} GB. {} {}{}a smaller model.",
      need.total() / 1e9, need.lasting() / 1e9, run.job().limit_bytes.value_or(0) / 1e9,
      remedies(run.job(), layout, wish),
      layout.replicas() > 1 && layout.zero_stage < 3 ? "zero_stage 3, " : "",
      run.job().model.is_adapted() ? "" : "LoRA or ");
}

}  // namespace burnish::plan
