#include "burnish/objectives/reference_model.h"

#include <set>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/store/safetensors.h"

namespace burnish::objectives {
namespace {

/// Not named .safetensors, since servers load every such file beside a model.
constexpr const char* kCacheFile = "reference.cache";
constexpr const char* kSyncedStem = "reference_weights";

std::shared_ptr<const nn::Decoder> load_separate(const nn::Decoder& policy,
                                                 const ReferenceSource& source) {
  if (!source.separate) return nullptr;
  expect(static_cast<bool>(source.load), "Reference: a separate one needs a way to load it");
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

ReferenceModel::ReferenceModel(nn::Decoder& policy, ReferenceSource source, ReferenceSync sync,
                               bool for_any_answer)
    : policy_(policy),
      source_(std::move(source)),
      sync_(sync),
      for_sampled_completions_(for_any_answer),
      separate_(load_separate(policy, source_)),
      fingerprint_((separate_ ? *separate_ : policy).fingerprint()) {
  require(!separate_ || sync.steps == 0,
          "sync_ref_model starts the reference from the model itself. Leave out ref_model.");
  // An adapter is small enough to keep in any case.
  if (separate_ || (cached() && !policy.parameters().has_adapters())) return;
  // A sync may move a weight by less than the spacing of bf16.
  for (const nn::FlatBuffer* group : policy.parameters().trainable())
    copy_.push_back(group->copy_weights(sync.steps > 0));
}

uint64_t ReferenceModel::key_of(const data::CompletionGroup& exchange, data::TokenSpan answer,
                                const ExecutionOptions& execution) const {
  Hash key = Hash().add(fingerprint_);
  // The reference is rounded as the policy is, so that the two start out equal.
  if (execution.fp8.active()) key.add(execution.fp8.blockwise ? "fp8 blocks" : "fp8");
  return exchange.hash_prompt(key).add_all(answer).value();
}

std::shared_ptr<const nn::Decoder> ReferenceModel::open() {
  if (separate_) return separate_;
  if (!source_.separate && policy_.fingerprint() == fingerprint_) {
    return {std::shared_ptr<void>(), &policy_};
  }
  auto model = source_.load ? source_.load() : nullptr;
  require(model && model->fingerprint() == fingerprint_,
          "These rows need the reference, but its weights have changed since the trainer was made. "
          "Give the rows to the trainer before training, or name the reference as ref_model.");
  return model;
}

Tensor ReferenceModel::with_copy(CompletionGroups exchanges, const ScoringOptions& options) {
  const auto change_places = [&] {
    const auto groups = policy_.parameters().trainable();
    for (size_t i = 0; i < groups.size(); ++i) groups[i]->swap_values(copy_.at(i).value);
  };
  change_places();
  Tensor scores;
  try {
    scores = score(policy_, exchanges, options);
  } catch (...) {
    change_places();
    throw;
  }
  change_places();
  return scores;
}

void ReferenceModel::prepare(
    const std::function<void(const std::function<void(CompletionGroups)>&)>& each,
    const RunPlan& agenda) {
  if (!cached()) return;
  if (!agenda.folder.empty()) cache_.read(agenda.folder / kCacheFile);
  // The answers that are lacking, by prompt, so that all of a prompt's answers share it.
  std::vector<data::CompletionGroup> lacking;
  std::map<uint64_t, size_t> by_prompt;
  std::set<uint64_t> listed;
  each([&](CompletionGroups exchanges) {
    for (const data::CompletionGroup& exchange : exchanges) {
      for (const data::TokenSpan answer : exchange.completions) {
        const uint64_t key = key_of(exchange, answer, agenda.execution);
        if (cache_.has(key) || !listed.insert(key).second) continue;
        const auto [place, fresh] = by_prompt.try_emplace(key_of(exchange, {}, {}), lacking.size());
        if (fresh) lacking.push_back({.prompt = exchange.prompt, .images = exchange.images});
        lacking[place->second].completions.push_back(answer);
      }
    }
  });

  if (!lacking.empty()) fill(lacking, agenda);
  // Training is prepared last.
  if (agenda.indices_at) separate_.reset();
}

void ReferenceModel::fill(CompletionGroups lacking, const RunPlan& agenda) {
  const auto model = copy_.empty() ? open() : nullptr;
  const comm::Mesh& mesh = policy_.mesh();
  const auto keep = [&] {
    if (!agenda.folder.empty() && mesh.is_rank_zero()) cache_.write(agenda.folder / kCacheFile);
  };
  const nn::VisionModel::PrefetchScope session((model ? *model : policy_).vision());
  const auto turns = index_chunks(std::ssize(lacking),
                                  (ops::is_gpu(policy_.device()) ? 256 : 32) * mesh.data.size());
  for (size_t turn = 0; turn < turns.size(); ++turn) {
    if (turn * 10 % turns.size() < 10) {  // at each tenth
      if (turn > 0) keep();
      agenda.notify(formatted("Scoring answers with the reference: {} of {} prompts are done.",
                              turns[turn].front(), lacking.size()));
    }
    // Ranks that had read different caches would be at different points.
    const std::string purpose = formatted("scoring {} reference prompts", lacking.size());
    if (mesh.world.host_any(purpose, agenda.wants_stop && agenda.wants_stop())) {
      if (turn > 0) keep();
      throw RunError(
          "Stopped before the first update. What the reference has scored is kept for the next "
          "run.");
    }
    const CompletionGroups part = lacking.subspan(turns[turn].front(), turns[turn].size());
    const Tensor scores =
        model ? score(*model, part, {agenda.execution}) : with_copy(part, {agenda.execution});
    const Tensor host = log_probs_in(scores).cpu().contiguous();
    std::span rest(host.const_data_ptr<float>(), host.numel());
    for (const data::CompletionGroup& exchange : part) {
      for (const data::TokenSpan answer : exchange.completions) {
        cache_.add(key_of(exchange, answer, agenda.execution), rest.first(answer.size()));
        rest = rest.subspan(answer.size());
      }
    }
  }
  keep();
}

void ReferenceModel::sync_with_policy(int64_t updates_done) {
  if (!syncs_after(updates_done)) return;
  const auto groups = policy_.parameters().trainable();
  constexpr int64_t kPiece = int64_t{1} << 22;
  for (size_t i = 0; i < groups.size(); ++i) {
    nn::ZeroSharding& shards = groups[i]->zero();
    for (const nn::Shard& share : shards.shards(kPiece)) {
      const ops::MasterWeight piece = shards.weights_of(share, copy_[i]);
      piece.write(piece.read().lerp(shards.weights_of(share, groups[i]->weights()).read(),
                                    sync_.mixup_alpha));
    }
    shards.all_gather_weights(copy_[i].value);
  }
}

Tensor ReferenceModel::log_probs(CompletionGroups exchanges, const ExecutionOptions& execution,
                                 double temperature) {
  if (!cached()) {
    const ScoringOptions options{.execution = execution, .temperature = temperature};
    const Tensor scores =
        separate_ ? score(*separate_, exchanges, options) : with_copy(exchanges, options);
    return log_probs_in(scores).to(policy_.device());
  }
  std::vector<float> all;
  for (const data::CompletionGroup& exchange : exchanges) {
    for (const data::TokenSpan answer : exchange.completions) {
      const uint64_t key = key_of(exchange, answer, execution);
      expect(cache_.has(key), "Reference: an answer was not prepared");
      all.insert(all.end(), cache_.at(key).begin(), cache_.at(key).end());
    }
  }
  return ops::to_tensor(all, policy_.device());
}

void ReferenceModel::add_to_signature(RunSignature& identity) const {
  identity.strict["the reference's fingerprint"] = formatted("{:016x}", fingerprint_);
  identity.strict["sync_ref_model"] = formatted("{}", sync_.steps > 0);
}

std::vector<models::WeightBinding> ReferenceModel::bind_copy() const {
  std::vector<models::WeightBinding> bindings;
  const auto groups = policy_.parameters().trainable();
  for (size_t i = 0; i < groups.size(); ++i)
    std::ranges::move(models::bind_copy(*groups[i], copy_.at(i)), std::back_inserter(bindings));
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
