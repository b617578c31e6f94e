#include "burnish/plan/search.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"

namespace burnish::plan {
namespace {

using comm::ParallelDims;

std::vector<int64_t> divisors(int64_t number, int64_t limit) {
  std::vector<int64_t> all;
  for (int64_t each = 1; each <= std::min(number, limit); ++each) {
    if (number % each == 0) all.push_back(each);
  }
  return all;
}

/// Replaces each layout with one for each choice of `member`.
template <class Choices>
void expand(std::vector<ParallelDims>& layouts, int64_t ParallelDims::* member,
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
  constexpr int64_t kMinContext = 2048;  // tokens per context-parallel rank
  const nn::DecoderSpec& spec = job.model.spec;
  std::vector<ParallelDims> all{{.world_size = given.world_size,
                                 .local_world_size = given.local_world_size,
                                 .reduce_dtype = given.reduce_dtype,
                                 .bucket_bytes = given.bucket_bytes,
                                 .overlap_comm = given.overlap_comm}};
  // Tensor parallelism communicates the most, so it stays within a node.
  expand(all, &ParallelDims::tp, [&](const ParallelDims& candidate) {
    return divisors(candidate.world_size, hardware.ranks_per_node);
  });
  expand(all, &ParallelDims::pp, [&](const ParallelDims& candidate) {
    return divisors(candidate.dp(), spec.num_hidden_layers());
  });
  expand(all, &ParallelDims::cp, [&](const ParallelDims& candidate) {
    return divisors(candidate.dp(),
                    std::max<int64_t>(job.stats.workload.longest_document / kMinContext, 1));
  });
  std::erase_if(all, [&](const ParallelDims& candidate) { return rows % candidate.dp() != 0; });
  expand(all, &ParallelDims::virtual_stages, [&](const ParallelDims& candidate) {
    // Interleaving would pad the micro-batches to a multiple of the stages.
    return candidate.pp > 1 && rows / candidate.dp() >= candidate.pp ? Sizes{1, 2, 4} : Sizes{1};
  });
  expand(all, &ParallelDims::ep, [&](const ParallelDims& candidate) {
    const nn::MoeSpec* experts = spec.experts();
    return divisors(candidate.replicas(),
                    experts != nullptr ? experts->num_experts / candidate.tp + 1 : 1);
  });
  expand(all, &ParallelDims::zero_stage, [&](const ParallelDims& candidate) {
    return candidate.replicas() > 1 ? Sizes{1, 0, 2, 3} : Sizes{0};
  });
  expand(all, &ParallelDims::zero_shards, [&](const ParallelDims& candidate) {
    if (candidate.zero_stage == 0) return Sizes{1};
    const int64_t per_node = hardware.ranks_per_node / candidate.tp;
    const bool fits_in_node =
        per_node > 1 && per_node < candidate.replicas() && candidate.replicas() % per_node == 0;
    return fits_in_node ? Sizes{candidate.replicas(), per_node} : Sizes{candidate.replicas()};
  });
  return all;
}

/// The step time, with a small penalty for each option that the user must set.
double penalized_seconds(const Estimate& estimate) {
  const ParallelDims& candidate = estimate.layout;
  const bool is_usual = candidate.zero_stage == (candidate.replicas() > 1 ? 1 : 0);
  const std::array extras{candidate.tp > 1,
                          candidate.pp > 1,
                          candidate.cp > 1,
                          candidate.virtual_stages > 1,
                          candidate.ep > 1,
                          !is_usual,
                          candidate.zero_stage > 0 && candidate.zero_shards < candidate.replicas(),
                          estimate.overrides.micro_batch_tokens > 0,
                          estimate.overrides.recompute.has_value()};
  return estimate.timing.total() * (1 + 0.015 * std::ranges::count(extras, true));
}

/// Under ZeRO 2 and 3 each micro-batch has its own collectives, so fewer, larger ones can be worth
/// recomputing for.
std::vector<MemoryOverrides> overrides_to_try(const Job& job, const ParallelDims& layout,
                                              const MemoryPolicy& chosen) {
  const int64_t usual = job.default_micro_batch_tokens() * layout.cp;
  std::vector<MemoryOverrides> candidates;
  if (chosen.micro_batch_tokens < usual) candidates.push_back({usual});
  if (layout.zero_stage >= 2) candidates.push_back({2 * usual});
  return candidates;
}

}  // namespace

Estimate Estimate::of(const ShardedJob& run, const MemoryOverrides& overrides,
                      const Hardware& hardware) {
  const MemoryPolicy policy = choose_policy(run, overrides);
  const Memory memory = memory_of(run, policy);
  return {run.layout(),
          overrides,
          policy,
          memory,
          timing_of(run, policy, hardware),
          memory.total() <= run.job().limit_bytes.value_or(INFINITY)};
}

std::vector<Estimate> search(const Job& job, const Hardware& hardware, const ParallelDims& given,
                             int64_t rows, const std::function<void(const ParallelDims&)>& accepts,
                             size_t max_results) {
  const double limit = job.limit_bytes.value_or(INFINITY);
  // A layout with under a tenth of its memory free would start, but ranks last.
  const auto rank = [&](const Estimate& candidate) {
    return std::pair(candidate.memory.total() > 0.9 * limit, penalized_seconds(candidate));
  };
  std::vector<Estimate> found;
  for (const ParallelDims& layout : all_layouts(job, hardware, given, rows)) {
    try {
      nn::check_training_parallel_dims(job.model.spec, layout);
      accepts(layout);
      const ShardedJob run(job, layout);
      if (memory_of(run, candidate_policies(run, {}).back()).total() > limit) continue;
      Estimate best = Estimate::of(run, {}, hardware);
      for (const MemoryOverrides& overrides : overrides_to_try(job, layout, best.policy)) {
        const Estimate other = Estimate::of(run, overrides, hardware);
        if (other.fits && rank(other) < rank(best)) best = other;
      }
      found.push_back(best);
    } catch (const InputError&) {
      continue;  // The model or method does not support this layout.
    }
  }
  std::ranges::stable_sort(found, {}, rank);
  found.resize(std::min(found.size(), max_results));
  return found;
}

}  // namespace burnish::plan
