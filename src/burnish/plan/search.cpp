#include "burnish/plan/search.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"

namespace burnish::plan {
namespace {

using comm::ParallelDims;

std::vector<int64_t> divisors(int64_t number, int64_t most) {
  std::vector<int64_t> all;
  for (int64_t each = 1; each <= std::min(number, most); ++each) {
    if (number % each == 0) all.push_back(each);
  }
  return all;
}

/// Replaces each layout by one for each of its choices.
template <class Choices>
void branch(std::vector<ParallelDims>& layouts, int64_t ParallelDims::* member,
            const Choices& choices) {
  std::vector<ParallelDims> all;
  for (ParallelDims layout : layouts) {
    for (const int64_t choice : choices(std::as_const(layout))) {
      layout.*member = choice;
      all.push_back(layout);
    }
  }
  layouts = std::move(all);
}

std::vector<ParallelDims> all_layouts(const Job& job, const Hardware& hardware,
                                      const ParallelDims& given, int64_t rows) {
  using Sizes = std::vector<int64_t>;
  constexpr int64_t kLeastContext = 2048;  // tokens, for each rank of that axis
  const nn::DecoderSpec& spec = job.model.spec;
  std::vector<ParallelDims> all{{.world_size = given.world_size,
                                 .local_world_size = given.local_world_size,
                                 .reduce_dtype = given.reduce_dtype,
                                 .bucket_bytes = given.bucket_bytes,
                                 .overlap_comm = given.overlap_comm}};
  // The tensor axis talks most, and so never leaves a node.
  branch(all, &ParallelDims::tp, [&](const ParallelDims& own) {
    return divisors(own.world_size, hardware.ranks_per_node);
  });
  branch(all, &ParallelDims::pp,
         [&](const ParallelDims& own) { return divisors(own.dp(), spec.num_hidden_layers()); });
  branch(all, &ParallelDims::cp, [&](const ParallelDims& own) {
    return divisors(own.dp(),
                    std::max<int64_t>(job.stats.workload.longest_document / kLeastContext, 1));
  });
  std::erase_if(all, [&](const ParallelDims& own) { return rows % own.dp() != 0; });
  branch(all, &ParallelDims::virtual_stages, [&](const ParallelDims& own) {
    // Interleaving would pad the micro-batches to a multiple of the stages.
    return own.pp > 1 && rows / own.dp() >= own.pp ? Sizes{1, 2, 4} : Sizes{1};
  });
  branch(all, &ParallelDims::ep, [&](const ParallelDims& own) {
    const nn::MoeSpec* experts = spec.experts();
    return divisors(own.replicas(), experts != nullptr ? experts->num_experts / own.tp + 1 : 1);
  });
  branch(all, &ParallelDims::zero_stage, [&](const ParallelDims& own) {
    return own.replicas() > 1 ? Sizes{1, 0, 2, 3} : Sizes{0};
  });
  branch(all, &ParallelDims::zero_shards, [&](const ParallelDims& own) {
    if (own.zero_stage == 0) return Sizes{1};
    const int64_t near = hardware.ranks_per_node / own.tp;
    const bool can_stay = near > 1 && near < own.replicas() && own.replicas() % near == 0;
    return can_stay ? Sizes{own.replicas(), near} : Sizes{own.replicas()};
  });
  return all;
}

/// The seconds, and a little more for each thing that a user must set and that can go wrong.
double burden(const Estimate& estimate) {
  const ParallelDims& own = estimate.layout;
  const bool is_usual = own.zero_stage == (own.replicas() > 1 ? 1 : 0);
  const std::array extras{own.tp > 1,
                          own.pp > 1,
                          own.cp > 1,
                          own.virtual_stages > 1,
                          own.ep > 1,
                          !is_usual,
                          own.zero_stage > 0 && own.zero_shards < own.replicas(),
                          estimate.overrides.micro_batch_tokens > 0,
                          estimate.overrides.recompute.has_value()};
  return estimate.timing.total() * (1 + 0.015 * std::ranges::count(extras, true));
}

/// Where each micro-batch moves the weights, fewer and larger ones can repay recomputing.
std::vector<MemoryOverrides> wishes_for(const Job& job, const ParallelDims& layout,
                                        const MemoryPolicy& chosen) {
  const int64_t usual = job.default_micro_batch_tokens() * layout.cp;
  std::vector<MemoryOverrides> wishes;
  if (chosen.micro_batch_tokens < usual) wishes.push_back({usual});
  if (layout.zero_stage >= 2) wishes.push_back({2 * usual});
  return wishes;
}

}  // namespace

Estimate Estimate::of(const ShardedJob& run, const MemoryOverrides& wish,
                      const Hardware& hardware) {
  const MemoryPolicy way = choose_policy(run, wish);
  const Memory memory = memory_of(run, way);
  return {run.layout(),
          wish,
          way,
          memory,
          timing_of(run, way, hardware),
          memory.total() <= run.job().limit_bytes.value_or(INFINITY)};
}

std::vector<Estimate> search(const Job& job, const Hardware& hardware, const ParallelDims& given,
                             int64_t rows, const std::function<void(const ParallelDims&)>& accepts,
                             size_t most) {
  const double limit = job.limit_bytes.value_or(INFINITY);
  // One that leaves less than a tenth free would start, but is not advised over any other.
  const auto rank = [&](const Estimate& own) {
    return std::pair(own.memory.total() > 0.9 * limit, burden(own));
  };
  std::vector<Estimate> found;
  for (const ParallelDims& layout : all_layouts(job, hardware, given, rows)) {
    try {
      nn::require_trained_layout(job.model.spec, layout);
      accepts(layout);
      const ShardedJob run(job, layout);
      if (memory_of(run, candidate_policies(run, {}).back()).total() > limit) continue;
      Estimate best = Estimate::of(run, {}, hardware);
      for (const MemoryOverrides& wish : wishes_for(job, layout, best.policy)) {
        const Estimate other = Estimate::of(run, wish, hardware);
        if (other.fits && rank(other) < rank(best)) best = other;
      }
      found.push_back(best);
    } catch (const InputError&) {
      continue;  // The model or the method cannot be cut so.
    }
  }
  std::ranges::stable_sort(found, {}, rank);
  found.resize(std::min(found.size(), most));
  return found;
}

}  // namespace burnish::plan
