#include "burnish/comm/mesh.h"

#include "burnish/core/error.h"

namespace burnish::comm {
namespace {

/// NCCL makes a group's communicator and buffers at their first use, and blocks until all members
/// have come to it. That must be before memory is planned, and in the same order on every rank.
void start_communicators(const Mesh& mesh, at::Device device) {
  const auto values = [&](int64_t count) {
    return ops::zeros({count}, at::TensorOptions(device).dtype(at::kFloat));
  };
  // The other groups carry only the host's tensors.
  for (const Group* group :
       {&mesh.world, &mesh.pipeline, &mesh.replicas.repeats, &mesh.expert_replicas.repeats})
    group->all_reduce(values(1));
  // A gather runs on a ring, which a small all-reduce need not connect.
  for (const Group* group :
       {&mesh.tensor, &mesh.context, &mesh.replicas.shards, &mesh.expert_replicas.shards}) {
    group->all_reduce(values(1));
    group->all_gather(values(group->size()));
  }
  if (const int64_t size = mesh.experts.size(); size > 1) {
    const std::vector<int64_t> counts(size, 1);
    mesh.experts.all_to_all(values(size), values(size), counts, counts)();
  }
  const Group& pipeline = mesh.pipeline;
  if (pipeline.alone()) return;
  const auto greet = [&](const Group& group, int64_t peer, bool sends) {
    if (group.alone()) return;
    (sends ? group.send(values(1), peer) : group.receive(values(1), peer))();
  };
  for (int64_t stage = 0; stage < pipeline.size(); ++stage) {
    const bool is_near = pipeline.rank() == stage;
    if (!is_near && pipeline.rank() != (stage + 1) % pipeline.size()) continue;
    const Mesh::Edge& onward = is_near ? mesh.onward.out : mesh.onward.in;
    const Mesh::Edge& back = is_near ? mesh.back.in : mesh.back.out;
    greet(onward.pair, onward.peer(), is_near);
    greet(back.pair, back.peer(), !is_near);
  }
  // The two ends exchange the gradients of tied weights.
  if (pipeline.rank() > 0 && !mesh.is_last_stage()) return;
  for (const bool first_sends : {true, false})
    greet(pipeline, pipeline.size() - 1 - pipeline.rank(), first_sends == (pipeline.rank() == 0));
}

}  // namespace

Mesh::Mesh() : lane_(Lane::on(at::kCPU)) {}

const MeshPtr& Mesh::solo() {
  static const auto* mesh = new MeshPtr(new Mesh);
  return *mesh;
}

Mesh::Mesh(const Layout& layout, at::Device device, const Connect& connect)
    : layout(layout), lane_(Lane::on(device)) {
  const auto along = [&](const char* axis, int64_t count, int64_t stride,
                         Cause cause = Cause::kCommunication) {
    return count > 1 ? Group(connect(layout.sets(count, stride)), axis, cause) : Group();
  };
  world = along("the job", layout.ranks, 1);
  const std::string own = formatted("{}, in buckets of {} bytes of {}", layout.describe(),
                                    layout.bucket_bytes, layout.wire ? toString(*layout.wire) : "");
  const auto all = world.exchange("laying out the job", own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    require(all[rank] == all[0],
            "Rank 0 has the layout {}, but rank {} has {}. Give all one config.", all[0], rank,
            all[rank]);
  }
  checkpoints = along("the job", layout.ranks, 1);
  results = along("the job", layout.ranks, 1);
  tensor = along("the tensor axis", layout.tensor, 1);
  context = along("the context axis", layout.context, layout.tensor);
  data = along("the data axis", layout.data(), layout.tensor * layout.context);
  experts = along("the expert axis", layout.expert, layout.tensor);
  const auto replicas_of = [&](int64_t count, int64_t shards, int64_t stride) {
    return Replicas{along("the shards", shards, stride),
                    along("the replicas", count / shards, stride * shards)};
  };
  expert_replicas = replicas = replicas_of(layout.replicas(), layout.shards, layout.tensor);
  if (layout.expert > 1) {
    expert_replicas = replicas_of(layout.replicas() / layout.expert, layout.expert_shards(),
                                  layout.tensor * layout.expert);
  }
  pipeline =
      along("the pipeline", layout.pipeline, layout.ranks / layout.pipeline, Cause::kPipeline);
  if (!pipeline.alone()) connect_stages(connect);
  if (!device.is_cpu()) start_communicators(*this, device);
}

void Mesh::connect_stages(const Connect& connect) {
  const int64_t stages = layout.pipeline;
  for (int64_t stage = 0; stage < (layout.chunks > 1 ? stages : stages - 1); ++stage) {
    std::vector<std::vector<int64_t>> pairs;
    for (const auto& line : layout.sets(stages, layout.ranks / stages)) {
      const auto [low, high] = std::minmax(line[stage], line[(stage + 1) % stages]);
      pairs.push_back({low, high});
    }
    const bool is_near = pipeline.rank() == stage;
    for (Edge* edge : {is_near ? &onward.out : &onward.in, is_near ? &back.in : &back.out}) {
      if (auto link = connect(pairs))
        edge->pair = {std::move(link), "the pipeline", Cause::kPipeline};
    }
  }
}

Tensor Mesh::total(const Tensor& values) const {
  if (alone()) return values;
  Tensor sum = ops::zeros(values.sizes(), values.options());
  if (reports()) sum.copy_(values);
  world.all_reduce(sum);
  return sum;
}

}  // namespace burnish::comm
