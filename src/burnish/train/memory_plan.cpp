#include "burnish/train/memory_plan.h"

#include <cmath>

#include "burnish/core/error.h"

namespace burnish::train {
namespace {

/// The bits that narrow weights drop count as the optimizer's, but may have been read already.
double dropped_bits_held(const nn::Decoder& model) {
  double bytes = 0;
  for (const nn::FlatBuffer* group : model.parameters().all()) {
    if (const Tensor& rest = group->weights().remainder; rest.defined())
      bytes += static_cast<double>(rest.nbytes());
  }
  return bytes;
}

}  // namespace

MemoryPlan plan_memory(const nn::Decoder& model, const MemoryRequest& request) {
  const comm::Mesh& mesh = model.mesh();
  plan::Job job{.model = plan::ParameterCounts::of(model),
                .stats = request.stats,
                .device = model.device(),
                .dtype = model.dtype(),
                .fallbacks = plan::Fallbacks::on(model.device(), model.dtype(), model.spec()),
                .optimizer = request.optimizer,
                .limit_bytes = request.limit_bytes};
  job.stats.workload.copies_weights = false;  // Any copy is among what is held.
  const plan::ShardedJob run(job, mesh.dims);
  const plan::ShardedJob::Stage& stage = run.stages().at(mesh.pipeline.rank());
  const std::vector<plan::MemoryPolicy> ways = plan::candidate_policies(run, request.overrides);
  job.program_bytes = static_cast<double>(request.used_bytes) - dropped_bits_held(model) -
                      plan::memory_of(run, ways[0], stage).weights;
  // All ranks go the way of the one that has least room.
  const plan::MemoryPolicy way =
      ways.at(mesh.world.host_max("planning memory", plan::first_to_fit(run, ways, stage)));
  const plan::Memory need = plan::memory_of(run, way, stage);
  mesh.world.run_on_all_ranks("checking memory", [&] {
    if (need.total() > job.limit_bytes.value_or(INFINITY))
      throw InputError(plan::explain_out_of_memory(run, request.overrides, need));
    return std::string();
  });
  return {{way.micro_batch_tokens, way.recompute}, std::llround(need.total()), need};
}

}  // namespace burnish::train
