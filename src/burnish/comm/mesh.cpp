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
       {&mesh.world, &mesh.pipeline, &mesh.replicas.replicate, &mesh.expert_replicas.replicate})
    group->all_reduce(values(1));
  // A gather runs on a ring, which a small all-reduce need not connect.
  for (const Group* group :
       {&mesh.tensor, &mesh.context, &mesh.replicas.shard, &mesh.expert_replicas.shard}) {
    group->all_reduce(values(1));
    group->all_gather(values(group->size()));
  }
  if (const int64_t size = mesh.experts.size(); size > 1) {
    const std::vector<int64_t> counts(size, 1);
    mesh.experts.all_to_all(values(size), values(size), counts, counts)();
  }
  const Group& pipeline = mesh.pipeline;
  if (pipeline.is_single_rank()) return;
  const auto greet = [&](const Group& group, int64_t peer, bool sends) {
    if (group.is_single_rank()) return;
    (sends ? group.send(values(1), peer) : group.recv(values(1), peer))();
  };
  for (int64_t stage = 0; stage < pipeline.size(); ++stage) {
    const bool is_near = pipeline.rank() == stage;
    if (!is_near && pipeline.rank() != (stage + 1) % pipeline.size()) continue;
    const Mesh::P2pChannel& onward = is_near ? mesh.forward.out : mesh.forward.in;
    const Mesh::P2pChannel& back = is_near ? mesh.backward.in : mesh.backward.out;
    greet(onward.pair, onward.peer(), is_near);
    greet(back.pair, back.peer(), !is_near);
  }
  // The two ends exchange the gradients of tied weights.
  if (pipeline.rank() > 0 && !mesh.is_last_stage()) return;
  for (const bool first_sends : {true, false})
    greet(pipeline, pipeline.size() - 1 - pipeline.rank(), first_sends == (pipeline.rank() == 0));
}

}  // namespace

Mesh::Mesh() : comm_stream_(CommStream::create(at::kCPU)) {}

const MeshPtr& Mesh::single_process() {
  static const auto* mesh = new MeshPtr(new Mesh);
  return *mesh;
}

Mesh::Mesh(const ParallelDims& layout, at::Device device, const GroupFactory& connect)
    : dims(layout), comm_stream_(CommStream::create(device)) {
  const auto along = [&](const char* axis, int64_t count, int64_t stride,
                         WaitCause cause = WaitCause::kCommunication) {
    return count > 1 ? Group(connect(layout.rank_groups(count, stride)), axis, cause) : Group();
  };
  world = along("the job", layout.world_size, 1);
  const std::string own =
      formatted("{}, in buckets of {} bytes of {}", layout.describe(), layout.bucket_bytes,
                layout.reduce_dtype ? toString(*layout.reduce_dtype) : "");
  const auto all = world.all_gather_object("laying out the job", own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    require(all[rank] == all[0],
            "Rank 0 has the layout {}, but rank {} has {}. Give all one config.", all[0], rank,
            all[rank]);
  }
  checkpoints = along("the job", layout.world_size, 1);
  results = along("the job", layout.world_size, 1);
  tensor = along("the tensor axis", layout.tp, 1);
  context = along("the context axis", layout.cp, layout.tp);
  data = along("the data axis", layout.dp(), layout.tp * layout.cp);
  experts = along("the expert axis", layout.ep, layout.tp);
  const auto replicas_of = [&](int64_t count, int64_t shards, int64_t stride) {
    return ReplicaGroups{along("the shards", shards, stride),
                         along("the replicas", count / shards, stride * shards)};
  };
  expert_replicas = replicas = replicas_of(layout.replicas(), layout.zero_shards, layout.tp);
  if (layout.ep > 1) {
    expert_replicas = replicas_of(layout.replicas() / layout.ep, layout.expert_zero_shards(),
                                  layout.tp * layout.ep);
  }
  pipeline = along("the pipeline", layout.pp, layout.world_size / layout.pp, WaitCause::kPipeline);
  if (!pipeline.is_single_rank()) connect_stages(connect);
  if (!device.is_cpu()) start_communicators(*this, device);
}

void Mesh::connect_stages(const GroupFactory& connect) {
  const int64_t stages = dims.pp;
  for (int64_t stage = 0; stage < (dims.virtual_stages > 1 ? stages : stages - 1); ++stage) {
    std::vector<std::vector<int64_t>> pairs;
    for (const auto& line : dims.rank_groups(stages, dims.world_size / stages)) {
      const auto [low, high] = std::minmax(line[stage], line[(stage + 1) % stages]);
      pairs.push_back({low, high});
    }
    const bool is_near = pipeline.rank() == stage;
    for (P2pChannel* edge :
         {is_near ? &forward.out : &forward.in, is_near ? &backward.in : &backward.out}) {
      if (auto link = connect(pairs))
        edge->pair = {std::move(link), "the pipeline", WaitCause::kPipeline};
    }
  }
}

Tensor Mesh::sum_over_reporting_ranks(const Tensor& values) const {
  if (is_single_process()) return values;
  Tensor sum = ops::zeros(values.sizes(), values.options());
  if (is_reporting_rank()) sum.copy_(values);
  world.all_reduce(sum);
  return sum;
}

}  // namespace burnish::comm
