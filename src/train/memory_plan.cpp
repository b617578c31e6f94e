#include "burnish/train/memory_plan.h"

#include <cmath>

#include "burnish/core/error.h"

namespace burnish::train {
namespace {

/// The bits that narrow weights drop count as the optimizer's, but may have been read already.
double dropped_bits_held(const nn::Decoder& model) {
  double bytes = 0;
  for (const nn::FlatGroup* group : model.parameters().all()) {
    if (const Tensor& rest = group->weights().rest; rest.defined())
      bytes += static_cast<double>(rest.nbytes());
  }
  return bytes;
}

}  // namespace

MemoryPlan plan_memory(const nn::Decoder& model, const MemoryRequest& request) {
  const comm::Mesh& mesh = model.mesh();
  plan::Job job{.model = plan::Inventory::of(model),
                .load = request.load,
                .device = model.device(),
                .type = model.type(),
                .twins = plan::Twins::on(model.device(), model.type(), model.spec()),
                .optimizer = request.optimizer,
                .limit_bytes = request.limit_bytes};
  job.load.demand.copies_weights = false;  // Any copy is among what is held.
  const plan::Arrangement run(job, mesh.layout);
  const plan::Arrangement::Stage& stage = run.stages().at(mesh.pipeline.rank());
  const std::vector<plan::Way> ways = plan::ladder(run, request.wish);
  job.program_bytes = static_cast<double>(request.held_bytes) - dropped_bits_held(model) -
                      plan::memory_of(run, ways[0], stage).weights;
  // All ranks go the way of the one that has least room.
  const plan::Way way =
      ways.at(mesh.world.most("planning memory", plan::first_to_fit(run, ways, stage)));
  const plan::Memory need = plan::memory_of(run, way, stage);
  mesh.world.together("checking memory", [&] {
    if (need.total() > job.limit_bytes.value_or(INFINITY))
      throw InputError(plan::explain_shortage(run, request.wish, need));
    return std::string();
  });
  return {{way.micro_batch_tokens, way.recompute}, std::llround(need.total()), need};
}

}  // namespace burnish::train
