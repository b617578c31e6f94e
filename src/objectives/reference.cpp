#include "burnish/objectives/reference.h"

#include <set>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/device.h"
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
          fields.share("ref_model_mixup_alpha", 0.6)};
}

Reference::Reference(nn::Decoder& policy, ReferenceSource source, ReferenceSync sync,
                     bool for_any_answer)
    : policy_(policy),
      source_(std::move(source)),
      sync_(sync),
      for_any_answer_(for_any_answer),
      separate_(load_separate(policy, source_)),
      identity_((separate_ ? *separate_ : policy).fingerprint()) {
  require(!separate_ || sync.steps == 0,
          "sync_ref_model starts the reference from the model itself. Leave out ref_model.");
  // An adapter is small enough to keep in any case.
  if (separate_ || (cached() && !policy.parameters().has_adapters())) return;
  // A sync may move a weight by less than the spacing of bf16.
  for (const nn::FlatGroup* group : policy.parameters().trainable())
    copy_.push_back(group->copy_weights(sync.steps > 0));
}

uint64_t Reference::key_of(const data::Exchange& exchange, data::TokenSpan answer,
                           const Execution& execution) const {
  Hash key = Hash().add(identity_);
  // The reference is rounded as the policy is, so that the two start out equal.
  if (execution.fp8.active()) key.add(execution.fp8.blockwise ? "fp8 blocks" : "fp8");
  return exchange.with_prompt(key).add_all(answer).value();
}

std::shared_ptr<const nn::Decoder> Reference::open() {
  if (separate_) return separate_;
  if (!source_.separate && policy_.fingerprint() == identity_) {
    return {std::shared_ptr<void>(), &policy_};
  }
  auto model = source_.load ? source_.load() : nullptr;
  require(model && model->fingerprint() == identity_,
          "These rows need the reference, but its weights have changed since the trainer was made. "
          "Give the rows to the trainer before training, or name the reference as ref_model.");
  return model;
}

Tensor Reference::with_copy(Exchanges exchanges, const PassOptions& options) {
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

void Reference::prepare(const std::function<void(const std::function<void(Exchanges)>&)>& each,
                        const Agenda& agenda) {
  if (!cached()) return;
  if (!agenda.folder.empty()) cache_.read(agenda.folder / kCacheFile);
  // The answers that are lacking, by prompt, so that all of a prompt's answers share it.
  std::vector<data::Exchange> lacking;
  std::map<uint64_t, size_t> by_prompt;
  std::set<uint64_t> listed;
  each([&](Exchanges exchanges) {
    for (const data::Exchange& exchange : exchanges) {
      for (const data::TokenSpan answer : exchange.answers) {
        const uint64_t key = key_of(exchange, answer, agenda.execution);
        if (cache_.has(key) || !listed.insert(key).second) continue;
        const auto [place, fresh] = by_prompt.try_emplace(key_of(exchange, {}, {}), lacking.size());
        if (fresh) lacking.push_back({.prompt = exchange.prompt, .pictures = exchange.pictures});
        lacking[place->second].answers.push_back(answer);
      }
    }
  });

  if (!lacking.empty()) fill(lacking, agenda);
  // Training is prepared last.
  if (agenda.rows) separate_.reset();
}

void Reference::fill(Exchanges lacking, const Agenda& agenda) {
  const auto model = copy_.empty() ? open() : nullptr;
  const comm::Mesh& mesh = policy_.mesh();
  const auto keep = [&] {
    if (!agenda.folder.empty() && mesh.is_first()) cache_.write(agenda.folder / kCacheFile);
  };
  const nn::Vision::Session session((model ? *model : policy_).vision());
  const auto turns =
      turns_of(std::ssize(lacking), (ops::is_gpu(policy_.device()) ? 256 : 32) * mesh.data.size());
  for (size_t turn = 0; turn < turns.size(); ++turn) {
    if (turn * 10 % turns.size() < 10) {  // at each tenth
      if (turn > 0) keep();
      agenda.notify(formatted("Scoring answers with the reference: {} of {} prompts are done.",
                              turns[turn].front(), lacking.size()));
    }
    // Ranks that had read different caches would be at different points.
    const std::string purpose = formatted("scoring {} reference prompts", lacking.size());
    if (mesh.world.any(purpose, agenda.wants_stop && agenda.wants_stop())) {
      if (turn > 0) keep();
      throw RunError(
          "Stopped before the first update. What the reference has scored is kept for the next "
          "run.");
    }
    const Exchanges part = lacking.subspan(turns[turn].front(), turns[turn].size());
    const Tensor scores =
        model ? score(*model, part, {agenda.execution}) : with_copy(part, {agenda.execution});
    const Tensor host = log_probs_in(scores).cpu().contiguous();
    std::span rest(host.const_data_ptr<float>(), host.numel());
    for (const data::Exchange& exchange : part) {
      for (const data::TokenSpan answer : exchange.answers) {
        cache_.add(key_of(exchange, answer, agenda.execution), rest.first(answer.size()));
        rest = rest.subspan(answer.size());
      }
    }
  }
  keep();
}

void Reference::follow_policy(int64_t updates_done) {
  if (!follows_after(updates_done)) return;
  const auto groups = policy_.parameters().trainable();
  constexpr int64_t kPiece = int64_t{1} << 22;
  for (size_t i = 0; i < groups.size(); ++i) {
    nn::Shards& shards = groups[i]->shards();
    for (const nn::Share& share : shards.shares(kPiece)) {
      const ops::MasterWeight piece = shards.weights_of(share, copy_[i]);
      piece.write(
          piece.read().lerp(shards.weights_of(share, groups[i]->weights()).read(), sync_.share));
    }
    shards.publish(copy_[i].value);
  }
}

Tensor Reference::log_probs(Exchanges exchanges, const Execution& execution, double temperature) {
  if (!cached()) {
    const PassOptions options{.execution = execution, .temperature = temperature};
    const Tensor scores =
        separate_ ? score(*separate_, exchanges, options) : with_copy(exchanges, options);
    return log_probs_in(scores).to(policy_.device());
  }
  std::vector<float> all;
  for (const data::Exchange& exchange : exchanges) {
    for (const data::TokenSpan answer : exchange.answers) {
      const uint64_t key = key_of(exchange, answer, execution);
      expect(cache_.has(key), "Reference: an answer was not prepared");
      all.insert(all.end(), cache_.at(key).begin(), cache_.at(key).end());
    }
  }
  return ops::to_tensor(all, policy_.device());
}

void Reference::identify(RunIdentity& identity) const {
  identity.fixed["the reference's fingerprint"] = formatted("{:016x}", identity_);
  identity.fixed["sync_ref_model"] = formatted("{}", sync_.steps > 0);
}

std::vector<models::Binding> Reference::bind_copy() const {
  std::vector<models::Binding> bindings;
  const auto groups = policy_.parameters().trainable();
  for (size_t i = 0; i < groups.size(); ++i)
    std::ranges::move(models::bind_copy(*groups[i], copy_.at(i)), std::back_inserter(bindings));
  return bindings;
}

void Reference::save(store::Contents& checkpoint) const {
  if (sync_.steps > 0)
    checkpoint.add_tensors(kSyncedStem, models::sources_of(bind_copy(), at::kFloat));
}

void Reference::restore(const store::Path& folder) {
  if (sync_.steps == 0) return;
  models::read_tensors(bind_copy(), store::open_weights(folder, kSyncedStem), folder);
}

}  // namespace burnish::objectives
