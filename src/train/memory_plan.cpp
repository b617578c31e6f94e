#include "burnish/train/memory_plan.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/logit_chunks.h"
#include "burnish/parallel/dealing.h"

namespace burnish::train {
namespace {

using objectives::Execution;
using optim::Optimizer;
using optim::OptimizerOptions;

constexpr int64_t kFewestTokens = 256;

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

int64_t peak_of(nn::Decoder& model, const MemoryRequest& request, const Optimizer::Bytes& state,
                const Execution& execution) {
  // A twin that is at work holds several fp32 temporaries of its input's size.
  constexpr int64_t kTemporaries = 6;
  const auto twin = [&](ops::Op op) { return !ops::fused(op, model.device(), model.type()); };
  int64_t twin_bytes = 0;  // for each token
  for (const nn::LayerSpec& layer : model.spec().layers) {
    const int64_t scores = layer.attention.heads * ops::kTileQueries;
    if (twin(ops::Op::kActivation))
      twin_bytes = std::max(twin_bytes, kTemporaries * 4 * layer.mlp.width);
    const nn::AttentionSpec& attention = layer.attention;
    const bool beyond_flash =
        !model.device().is_cpu() && (attention.softcap != 0 || attention.dropout > 0);
    if (attention.is_recurrent()) {
      const int64_t chunked = 3 * attention.heads * (attention.head_dim + attention.value_dim);
      if (twin(ops::Op::kScan)) twin_bytes = std::max(twin_bytes, kTemporaries * 4 * chunked);
    } else if (attention.is_sparse() ? twin(ops::Op::kSparseAttention)
                                     : twin(ops::Op::kAttention) || beyond_flash) {
      twin_bytes = std::max(twin_bytes, kTemporaries * 4 * scores);
    }
  }
  const int64_t tokens = std::max(std::min(execution.micro_batch_tokens, request.largest_update),
                                  request.longest_document);
  const int64_t logits =
      std::min(ops::logit_chunk_bytes(model.device()),
               tokens * model.spec().vocab_size * 4 / model.mesh().layout.tensor);
  const int64_t head = logits * (twin(ops::Op::kCrossEntropy) ? kTemporaries : 1);
  const auto language = [&](int64_t count) {
    return model.activation_bytes(count, execution.recompute, head) + count * twin_bytes;
  };
  int64_t in_a_pass = language(tokens);
  if (request.most_patches > 0) {
    // Pictures take the place of tokens in a micro-batch, but one document must go in whole.
    const int64_t documents =
        (request.largest_update + request.longest_document - 1) / request.longest_document;
    const int64_t patches = std::clamp<int64_t>(
        std::llround(static_cast<double>(execution.micro_batch_tokens) /
                     parallel::tokens_a_patch(model)),
        request.most_patches, request.most_patches * std::max<int64_t>(documents, 1));
    in_a_pass = std::max(in_a_pass,
                         language(request.longest_document) +
                             model.vision()->activation_bytes(patches, execution.recompute.tower));
  }
  // ZeRO 3 has the values of the unit at work, and of the next.
  int64_t gathered = 0;
  for (const nn::FlatGroup* group : model.parameters().layered()) {
    if (group->shards().stage() == 3)
      gathered +=
          2 * group->shards().largest_unit() * static_cast<int64_t>(c10::elementSize(model.type()));
  }
  return request.held_bytes + gathered + state.on_device + std::max(in_a_pass, state.in_a_step);
}

/// The ways that the request allows, from the fastest to the leanest.
std::vector<Execution> ladder(const nn::Decoder& model, const MemoryRequest& request) {
  const bool given = request.micro_batch_tokens > 0;
  int64_t budget =
      given ? request.micro_batch_tokens : model.pass_tokens() * model.mesh().context.size();
  // Tokens that one document needs anyway are free.
  const int64_t fewest =
      given ? budget : std::max(kFewestTokens, std::min(request.longest_document, budget));
  const nn::Recompute all = nn::Recompute::all(model.spec());
  std::vector<Execution> ways{{budget, request.recompute == true ? all : nn::Recompute{}}};
  const auto shrink_to = [&](int64_t least) {
    while (budget > least) {
      budget = std::max(budget / 2, least);
      ways.push_back({budget, ways.back().recompute});
    }
  };
  // Below a quarter, a micro-batch spends so long reading the weights that recomputing is quicker.
  shrink_to(std::max(fewest, budget / 4));
  if (!request.recompute) {
    const bool sees = request.most_patches > 0 && !model.vision()->tower_parameters().frozen;
    const int64_t tower = sees ? all.tower : 0;
    for (int64_t layers = 1; layers <= tower; ++layers) ways.push_back({budget, {0, 0, layers}});
    // For the time that it takes, an MLP gives back more than a whole layer.
    for (int64_t mlps = 1; mlps <= all.mlps; ++mlps) ways.push_back({budget, {mlps, 0, tower}});
    for (int64_t layers = 1; layers <= all.layers; ++layers)
      ways.push_back({budget, {all.mlps, layers, tower}});
  }
  shrink_to(fewest);
  return ways;
}

int64_t least_peak(nn::Decoder& model, const MemoryRequest& request) {
  return peak_of(model, request, Optimizer::bytes(model.parameters(), request.optimizer),
                 ladder(model, request).back());
}

/// Changes that would each lower the need further, with what it would then be.
std::string remedies(nn::Decoder& model, MemoryRequest request) {
  std::vector<std::string> found;
  int64_t need = least_peak(model, request);
  const auto offer = [&](const char* change) {
    const int64_t now = least_peak(model, request);
    if (now >= need / 100 * 98) return;
    found.push_back(
        formatted("{:.2f} GB {} {}", gigabytes(now), found.empty() ? "with" : "also with", change));
    need = now;
  };
  request.recompute = true;
  request.micro_batch_tokens = 0;
  offer("gradient_checkpointing on and micro_batch_tokens unset");
  request.optimizer.grad_type = at::kBFloat16;
  request.optimizer.kind = OptimizerOptions::kAdamW8Bit;
  offer("the bf16 gradients and 8-bit AdamW of memory_mode lean");
  const bool on_cpu = model.device().is_cpu();
  request.optimizer.offload.place = on_cpu ? optim::Offload::kDisk : optim::Offload::kHost;
  offer(on_cpu ? "offload_optimizer disk" : "offload_optimizer cpu");
  request.longest_document /= 2;
  offer("half the max_length or length of completions");
  request.most_patches /= 2;
  offer("half the pixels in a row");
  return found.empty() ? "Use" : formatted("It would need {}. Or use", joined(found, "; "));
}

}  // namespace

MemoryPlan plan_memory(nn::Decoder& model, const MemoryRequest& request) {
  const Optimizer::Bytes state = Optimizer::bytes(model.parameters(), request.optimizer);
  const std::vector<Execution> ways = ladder(model, request);
  const auto plan_of = [&](int64_t way) {
    return MemoryPlan{ways.at(way), peak_of(model, request, state, ways[way])};
  };
  const int64_t limit = request.limit_bytes.value_or(INT64_MAX);
  int64_t way = 0;
  // A tenth is left for the system and for what the estimate misses.
  while (way + 1 < std::ssize(ways) && plan_of(way).peak_bytes > limit / 10 * 9) ++way;
  // All ranks go the way of the one that has least room.
  const comm::Mesh& mesh = model.mesh();
  const MemoryPlan plan = plan_of(mesh.world.most("planning memory", way));
  mesh.world.together("checking memory", [&] {
    if (plan.peak_bytes <= limit) return std::string();
    refuse(
        "This run needs about {:.2f} GB of memory, {:.2f} GB of it for the weights, the optimizer "
        "and the program, but there is {:.2f} GB. {} {}{}a smaller model.",
        gigabytes(plan.peak_bytes), gigabytes(request.held_bytes + state.on_device),
        gigabytes(limit), remedies(model, request),
        mesh.layout.replicas() > 1 && mesh.layout.zero_stage < 3 ? "zero_stage 3, " : "",
        model.parameters().has_adapters() ? "" : "LoRA or ");
  });
  return plan;
}

}  // namespace burnish::train
