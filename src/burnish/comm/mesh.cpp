#include "burnish/comm/mesh.h"

#include "burnish/core/error.h"

namespace burnish::comm {
namespace {

/// NCCL creates a group's communicator and buffers lazily, in a call that blocks until all members
/// make it. Force that here, before memory is planned and in the same order on every rank.
void warm_up_communicators(const Mesh& mesh, at::Device device) {
  const auto values = [&](int64_t count) {
    return ops::zeros({count}, at::TensorOptions(device).dtype(at::kFloat));
  };
  // The groups that are not warmed up carry only host tensors.
  for (const Group* group :
       {&mesh.world, &mesh.pipeline, &mesh.replicas.replicate, &mesh.expert_replicas.replicate})
    group->all_reduce(values(1));
  // An all-gather uses a ring, which a small all-reduce may leave unconnected.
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
  const auto warm_up_p2p = [&](const Group& group, int64_t peer, bool sends) {
    if (group.is_single_rank()) return;
    (sends ? group.send(values(1), peer) : group.recv(values(1), peer))();
  };
  for (int64_t stage = 0; stage < pipeline.size(); ++stage) {
    const bool is_upstream = pipeline.rank() == stage;
    if (!is_upstream && pipeline.rank() != (stage + 1) % pipeline.size()) continue;
    const Mesh::P2pChannel& forward = is_upstream ? mesh.forward.out : mesh.forward.in;
    const Mesh::P2pChannel& backward = is_upstream ? mesh.backward.in : mesh.backward.out;
    warm_up_p2p(forward.pair, forward.peer(), is_upstream);
    warm_up_p2p(backward.pair, backward.peer(), !is_upstream);
  }
  // The first and last stages exchange the gradients of tied embeddings.
  if (pipeline.rank() > 0 && !mesh.is_last_stage()) return;
  for (const bool first_sends : {true, false})
    warm_up_p2p(pipeline, pipeline.size() - 1 - pipeline.rank(),
                first_sends == (pipeline.rank() == 0));
}

}  // namespace

Mesh::Mesh() : comm_stream_(CommStream::create(at::kCPU)) {}

const MeshPtr& Mesh::single_process() {
  static const auto* mesh = new MeshPtr(new Mesh);
  return *mesh;
}

Mesh::Mesh(const ParallelDims& dims, at::Device device, const GroupFactory& connect)
    : dims(dims), comm_stream_(CommStream::create(device)) {
  const auto make_group = [&](const char* axis, int64_t count, int64_t stride,
                              WaitCause cause = WaitCause::kCommunication) {
    return count > 1 ? Group(connect(dims.rank_groups(count, stride)), axis, cause) : Group();
  };
  world = make_group("the job", dims.world_size, 1);
  const std::string local =
      formatted("{}, in buckets of {} bytes of {}", dims.describe(), dims.bucket_bytes,
                dims.reduce_dtype ? toString(*dims.reduce_dtype) : "");
  const auto all = world.all_gather_object("creating the device mesh", local);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    require(all[rank] == all[0],
            "Rank 0 has the layout {}, but rank {} has {}. Give every rank the same config.",
            all[0], rank, all[rank]);
  }
  checkpoints = make_group("the job", dims.world_size, 1);
  results = make_group("the job", dims.world_size, 1);
  tensor = make_group("the tensor axis", dims.tp, 1);
  context = make_group("the context axis", dims.cp, dims.tp);
  data = make_group("the data axis", dims.dp(), dims.tp * dims.cp);
  experts = make_group("the expert axis", dims.ep, dims.tp);
  const auto replicas_of = [&](int64_t count, int64_t shards, int64_t stride) {
    return ReplicaGroups{make_group("the shards", shards, stride),
                         make_group("the replicas", count / shards, stride * shards)};
  };
  expert_replicas = replicas = replicas_of(dims.replicas(), dims.zero_shards, dims.tp);
  if (dims.ep > 1) {
    expert_replicas =
        replicas_of(dims.replicas() / dims.ep, dims.expert_zero_shards(), dims.tp * dims.ep);
  }
  pipeline = make_group("the pipeline", dims.pp, dims.world_size / dims.pp, WaitCause::kPipeline);
  if (!pipeline.is_single_rank()) connect_stages(connect);
  if (!device.is_cpu()) warm_up_communicators(*this, device);
}

void Mesh::connect_stages(const GroupFactory& connect) {
  const int64_t stages = dims.pp;
  for (int64_t stage = 0; stage < (dims.virtual_stages > 1 ? stages : stages - 1); ++stage) {
    std::vector<std::vector<int64_t>> pairs;
    for (const auto& stage_ranks : dims.rank_groups(stages, dims.world_size / stages)) {
      const auto [low, high] = std::minmax(stage_ranks[stage], stage_ranks[(stage + 1) % stages]);
      pairs.push_back({low, high});
    }
    const bool is_upstream = pipeline.rank() == stage;
    for (P2pChannel* channel :
         {is_upstream ? &forward.out : &forward.in, is_upstream ? &backward.in : &backward.out}) {
      if (auto transport = connect(pairs))
        channel->pair = {std::move(transport), "the pipeline", WaitCause::kPipeline};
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
