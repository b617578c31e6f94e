#include "burnish/objectives/reference_model.h"

#include <set>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/nn/vision/vision_model.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/store/safetensors.h"

namespace burnish::objectives {
namespace {

/// Not named .safetensors, since servers load every such file beside a model.
constexpr const char* kCacheFile = "reference.cache";
constexpr const char* kSyncedStem = "reference_weights";

std::shared_ptr<const nn::Backbone> load_separate(const nn::Backbone& policy,
                                                  const ReferenceSource& source) {
  if (!source.separate) return nullptr;
  expect(static_cast<bool>(source.load), "ReferenceModel: `separate` needs `load`");
  auto model = source.load();
  require(model.get() != &policy, "ref_model is the model that is trained. Leave ref_model out.");
  require(model->spec().vocab_size == policy.spec().vocab_size,
          "ref_model has {} tokens, but the model has {}. Use one with the same tokenizer.",
          model->spec().vocab_size, policy.spec().vocab_size);
  return model;
}

}  // namespace

ReferenceSync ReferenceSync::read(const Fields& fields) {
  const int64_t steps = fields.size("ref_model_sync_steps", 512);
  return {fields.get("sync_ref_model", false) ? steps : 0,
          fields.fraction("ref_model_mixup_alpha", 0.6)};
}

ReferenceModel::ReferenceModel(nn::Backbone& policy, ReferenceSource source, ReferenceSync sync,
                               bool for_sampled_completions)
    : policy_(policy),
      source_(std::move(source)),
      sync_(sync),
      for_sampled_completions_(for_sampled_completions),
      separate_(load_separate(policy, source_)),
      fingerprint_((separate_ ? *separate_ : policy).fingerprint()) {
  require(!separate_ || sync.steps == 0,
          "sync_ref_model starts the reference from the model itself. Leave out ref_model.");
  // An adapter is small enough to copy even when the log-probabilities are cached.
  if (separate_ || (cached() && !policy.parameters().has_adapters())) return;
  // A sync may move a weight by less than bf16's spacing, so it needs master weights.
  for (const nn::FlatBuffer* buffer : policy.parameters().trainable())
    copy_.push_back(buffer->copy_weights(sync.steps > 0));
}

uint64_t ReferenceModel::key_of(const data::CompletionGroup& group, data::TokenSpan completion,
                                const ExecutionOptions& execution) const {
  Hash key = Hash().add(fingerprint_);
  // The reference uses the policy's FP8 recipe, so that the two start out equal.
  if (execution.fp8.active()) key.add(execution.fp8.blockwise ? "fp8 blocks" : "fp8");
  return group.hash_prompt(key).add_all(completion).value();
}

std::shared_ptr<const nn::Backbone> ReferenceModel::open() {
  if (separate_) return separate_;
  if (!source_.separate && policy_.fingerprint() == fingerprint_) {
    return {std::shared_ptr<void>(), &policy_};
  }
  auto model = source_.load ? source_.load() : nullptr;
  require(model && model->fingerprint() == fingerprint_,
          "These rows need the reference model, but its weights have changed since the trainer was "
          "made. "
          "Give the rows to the trainer before training, or name the reference as ref_model.");
  return model;
}

Tensor ReferenceModel::score_with_copy(CompletionGroups groups, const ScoringOptions& options) {
  const auto swap_weights = [&] {
    const auto buffers = policy_.parameters().trainable();
    for (size_t i = 0; i < buffers.size(); ++i) buffers[i]->swap_values(copy_.at(i).value);
  };
  swap_weights();
  Tensor scores;
  try {
    scores = score(policy_, groups, options);
  } catch (...) {
    swap_weights();
    throw;
  }
  swap_weights();
  return scores;
}

void ReferenceModel::prepare(
    const std::function<void(const std::function<void(CompletionGroups)>&)>& for_each_batch,
    const RunPlan& run_plan) {
  if (!cached()) return;
  if (!run_plan.folder.empty()) cache_.read(run_plan.folder / kCacheFile);
  // The uncached completions, grouped by prompt so that they share its forward pass.
  std::vector<data::CompletionGroup> missing;
  std::map<uint64_t, size_t> by_prompt;
  std::set<uint64_t> listed;
  for_each_batch([&](CompletionGroups groups) {
    for (const data::CompletionGroup& group : groups) {
      for (const data::TokenSpan completion : group.completions) {
        const uint64_t key = key_of(group, completion, run_plan.execution);
        if (cache_.has(key) || !listed.insert(key).second) continue;
        const auto [entry, is_new] = by_prompt.try_emplace(key_of(group, {}, {}), missing.size());
        if (is_new) missing.push_back({.prompt = group.prompt, .images = group.images});
        missing[entry->second].completions.push_back(completion);
      }
    }
  });

  if (!missing.empty()) precompute(missing, run_plan);
  // The training objective is prepared last, so the model is no longer needed.
  if (run_plan.indices_at) separate_.reset();
}

void ReferenceModel::precompute(CompletionGroups missing, const RunPlan& run_plan) {
  const auto model = copy_.empty() ? open() : nullptr;
  const comm::Mesh& mesh = policy_.mesh();
  const auto save_cache = [&] {
    if (!run_plan.folder.empty() && mesh.is_rank_zero()) cache_.write(run_plan.folder / kCacheFile);
  };
  const nn::VisionModel::PrefetchScope prefetch((model ? *model : policy_).vision());
  const auto chunks = index_chunks(std::ssize(missing),
                                   (ops::is_gpu(policy_.device()) ? 256 : 32) * mesh.data.size());
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    if (chunk * 10 % chunks.size() < 10) {  // at each tenth
      if (chunk > 0) save_cache();
      run_plan.notify(
          formatted("Precomputing reference log-probabilities: {} of {} prompts are done.",
                    chunks[chunk].front(), missing.size()));
    }
    // The label catches ranks that read different caches, and so have different work left.
    const std::string purpose = formatted("scoring {} reference prompts", missing.size());
    if (mesh.world.host_any(purpose, run_plan.wants_stop && run_plan.wants_stop())) {
      if (chunk > 0) save_cache();
      throw RunError(
          "Stopped before the first step. The reference log-probabilities so far are kept for the "
          "next run.");
    }
    const CompletionGroups part = missing.subspan(chunks[chunk].front(), chunks[chunk].size());
    const Tensor scores = model ? score(*model, part, {run_plan.execution})
                                : score_with_copy(part, {run_plan.execution});
    const Tensor host = log_probs_in(scores).cpu().contiguous();
    std::span rest(host.const_data_ptr<float>(), host.numel());
    for (const data::CompletionGroup& group : part) {
      for (const data::TokenSpan completion : group.completions) {
        cache_.add(key_of(group, completion, run_plan.execution), rest.first(completion.size()));
        rest = rest.subspan(completion.size());
      }
    }
  }
  save_cache();
}

void ReferenceModel::sync_with_policy(int64_t global_step) {
  if (!syncs_after(global_step)) return;
  const auto buffers = policy_.parameters().trainable();
  constexpr int64_t kChunkElements = int64_t{1} << 22;
  for (size_t i = 0; i < buffers.size(); ++i) {
    nn::ZeroSharding& zero = buffers[i]->zero();
    for (const nn::Shard& shard : zero.shards(kChunkElements)) {
      const ops::MasterWeight target = zero.weights_of(shard, copy_[i]);
      target.write(target.read().lerp(zero.weights_of(shard, buffers[i]->weights()).read(),
                                      sync_.mixup_alpha));
    }
    zero.all_gather_weights(copy_[i].value);
  }
}

Tensor ReferenceModel::log_probs(CompletionGroups groups, const ExecutionOptions& execution,
                                 double temperature) {
  if (!cached()) {
    const ScoringOptions options{.execution = execution, .temperature = temperature};
    const Tensor scores =
        separate_ ? score(*separate_, groups, options) : score_with_copy(groups, options);
    return log_probs_in(scores).to(policy_.device());
  }
  std::vector<float> all;
  for (const data::CompletionGroup& group : groups) {
    for (const data::TokenSpan completion : group.completions) {
      const uint64_t key = key_of(group, completion, execution);
      expect(
          cache_.has(key),
          "ReferenceModel: a completion was not prepared. Train on the indices that `prepare` was "
          "given, and for KTO's KL term, pass each step's whole batch in one call");
      all.insert(all.end(), cache_.at(key).begin(), cache_.at(key).end());
    }
  }
  return ops::to_tensor(all, policy_.device());
}

void ReferenceModel::add_to_signature(RunSignature& signature) const {
  signature.strict["the reference's fingerprint"] = formatted("{:016x}", fingerprint_);
  signature.strict["sync_ref_model"] = formatted("{}", sync_.steps > 0);
}

std::vector<models::WeightBinding> ReferenceModel::bind_copy() const {
  std::vector<models::WeightBinding> bindings;
  const auto buffers = policy_.parameters().trainable();
  for (size_t i = 0; i < buffers.size(); ++i)
    std::ranges::move(models::bind_copy(*buffers[i], copy_.at(i)), std::back_inserter(bindings));
  return bindings;
}

void ReferenceModel::save(store::FolderContents& checkpoint) const {
  if (sync_.steps > 0)
    checkpoint.add_tensors(kSyncedStem, models::sources_of(bind_copy(), at::kFloat));
}

void ReferenceModel::restore(const store::Path& folder) {
  if (sync_.steps == 0) return;
  models::read_tensors(bind_copy(), store::open_weights(folder, kSyncedStem), folder);
}

}  // namespace burnish::objectives
