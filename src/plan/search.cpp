#include "burnish/plan/search.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"

namespace burnish::plan {
namespace {

using comm::Layout;

std::vector<int64_t> divisors(int64_t number, int64_t most) {
  std::vector<int64_t> all;
  for (int64_t each = 1; each <= std::min(number, most); ++each) {
    if (number % each == 0) all.push_back(each);
  }
  return all;
}

/// Replaces each layout by one for each of its choices.
template <class Choices>
void branch(std::vector<Layout>& layouts, int64_t Layout::* member, const Choices& choices) {
  std::vector<Layout> all;
  for (Layout layout : layouts) {
    for (const int64_t choice : choices(std::as_const(layout))) {
      layout.*member = choice;
      all.push_back(layout);
    }
  }
  layouts = std::move(all);
}

std::vector<Layout> all_layouts(const Job& job, const Hardware& hardware, const Layout& given,
                                int64_t rows) {
  using Sizes = std::vector<int64_t>;
  constexpr int64_t kLeastContext = 2048;  // tokens, for each rank of that axis
  const nn::DecoderSpec& spec = job.model.spec;
  std::vector<Layout> all{{.ranks = given.ranks,
                           .local_ranks = given.local_ranks,
                           .wire = given.wire,
                           .bucket_bytes = given.bucket_bytes,
                           .overlap = given.overlap}};
  // The tensor axis talks most, and so never leaves a node.
  branch(all, &Layout::tensor,
         [&](const Layout& own) { return divisors(own.ranks, hardware.ranks_a_node); });
  branch(all, &Layout::pipeline,
         [&](const Layout& own) { return divisors(own.data(), spec.trunk()); });
  branch(all, &Layout::context, [&](const Layout& own) {
    return divisors(own.data(),
                    std::max<int64_t>(job.load.demand.longest_document / kLeastContext, 1));
  });
  std::erase_if(all, [&](const Layout& own) { return rows % own.data() != 0; });
  branch(all, &Layout::chunks, [&](const Layout& own) {
    // Interleaving would pad the micro-batches to a multiple of the stages.
    return own.pipeline > 1 && rows / own.data() >= own.pipeline ? Sizes{1, 2, 4} : Sizes{1};
  });
  branch(all, &Layout::expert, [&](const Layout& own) {
    const nn::ExpertsSpec* experts = spec.experts();
    return divisors(own.replicas(), experts != nullptr ? experts->count / own.tensor + 1 : 1);
  });
  branch(all, &Layout::zero_stage,
         [&](const Layout& own) { return own.replicas() > 1 ? Sizes{1, 0, 2, 3} : Sizes{0}; });
  branch(all, &Layout::shards, [&](const Layout& own) {
    if (own.zero_stage == 0) return Sizes{1};
    const int64_t near = hardware.ranks_a_node / own.tensor;
    const bool can_stay = near > 1 && near < own.replicas() && own.replicas() % near == 0;
    return can_stay ? Sizes{own.replicas(), near} : Sizes{own.replicas()};
  });
  return all;
}

/// The seconds, and a little more for each thing that a user must set and that can go wrong.
double burden(const Estimate& estimate) {
  const Layout& own = estimate.layout;
  const bool is_usual = own.zero_stage == (own.replicas() > 1 ? 1 : 0);
  const std::array extras{own.tensor > 1,
                          own.pipeline > 1,
                          own.context > 1,
                          own.chunks > 1,
                          own.expert > 1,
                          !is_usual,
                          own.zero_stage > 0 && own.shards < own.replicas(),
                          estimate.wish.micro_batch_tokens > 0,
                          estimate.wish.recompute.has_value()};
  return estimate.timing.total() * (1 + 0.015 * std::ranges::count(extras, true));
}

/// Where each micro-batch moves the weights, fewer and larger ones can repay recomputing.
std::vector<Wish> wishes_for(const Job& job, const Layout& layout, const Way& chosen) {
  const int64_t usual = job.pass_tokens() * layout.context;
  std::vector<Wish> wishes;
  if (chosen.micro_batch_tokens < usual) wishes.push_back({usual});
  if (layout.zero_stage >= 2) wishes.push_back({2 * usual});
  return wishes;
}

}  // namespace

Estimate Estimate::of(const Arrangement& run, const Wish& wish, const Hardware& hardware) {
  const Way way = choose_way(run, wish);
  const Memory memory = memory_of(run, way);
  return {run.layout(),
          wish,
          way,
          memory,
          timing_of(run, way, hardware),
          memory.total() <= run.job().limit_bytes.value_or(INFINITY)};
}

std::vector<Estimate> search(const Job& job, const Hardware& hardware, const Layout& given,
                             int64_t rows, const std::function<void(const Layout&)>& accepts,
                             size_t most) {
  const double limit = job.limit_bytes.value_or(INFINITY);
  // One that leaves less than a tenth free would start, but is not advised over any other.
  const auto rank = [&](const Estimate& own) {
    return std::pair(own.memory.total() > 0.9 * limit, burden(own));
  };
  std::vector<Estimate> found;
  for (const Layout& layout : all_layouts(job, hardware, given, rows)) {
    try {
      nn::require_trained_layout(job.model.spec, layout);
      accepts(layout);
      const Arrangement run(job, layout);
      if (memory_of(run, ladder(run, {}).back()).total() > limit) continue;
      Estimate best = Estimate::of(run, {}, hardware);
      for (const Wish& wish : wishes_for(job, layout, best.way)) {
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
