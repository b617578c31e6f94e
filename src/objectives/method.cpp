#include "burnish/objectives/method.h"

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/objectives/demands.h"
#include "burnish/ops/phases.h"

namespace burnish::objectives {
namespace {

Method::Recipe recipe_for(const std::string& name, const Fields& options) {
  const std::map<std::string, Method::Recipe (*)(const Fields&)> readers{
      {"dpo", dpo_recipe}, {"kto", kto_recipe}, {"grpo", grpo_recipe}, {"gkd", gkd_recipe}};
  require(readers.contains(name), "'{}' is not a method. Use dpo, kto, grpo or gkd.", name);
  Method::Recipe recipe = readers.at(name)(options);
  options.update("disable_dropout", recipe.disable_dropout);
  options.refuse_unread();
  return recipe;
}

}  // namespace

Method::Method(const std::string& name, const std::string& options, nn::Decoder& model,
               MethodParts parts)
    : name_(name),
      options_(Fields::parse(options, "Options")),
      model_(model),
      parts_(std::move(parts)) {
  require(!model.spec().is_classifier,
          "A reward model cannot be trained with {}. Use a language model.", name);
  const Recipe recipe = recipe_for(name, options_);
  make_ = recipe.make;
  disable_dropout_ = recipe.disable_dropout;
  if (recipe.need == Recipe::kNoReference) return;
  reference_ = std::make_unique<Reference>(model, parts_.reference, recipe.sync,
                                           recipe.need == Recipe::kForAnyAnswer);
}

void Method::check(const std::string& name, const std::string& options) {
  recipe_for(name, Fields::parse(options, "Options"));
}

plan::Demand Method::demand(const std::string& name, const std::string& options,
                            const nn::DecoderSpec& model, const data::Prompts& data) {
  const Recipe recipe = recipe_for(name, Fields::parse(options, "Options"));
  plan::Demand demand = recipe.demand(model, data);
  if (recipe.need == Recipe::kForAnyAnswer) {
    // Each completion is scored once, however many updates learn from it.
    demand.scorings += demand.generations / demand.trained_share;
  } else if (recipe.need == Recipe::kForKnownAnswers) {
    (recipe.sync.steps > 0 ? demand.scorings : demand.scorings_before) += 1 + demand.scorings;
  }
  demand.copies_weights = recipe.need == Recipe::kForAnyAnswer ||
                          (recipe.need == Recipe::kForKnownAnswers && recipe.sync.steps > 0);
  return demand;
}

plan::Demand Method::demand(const data::Prompts& data) const {
  return demand(name_, options_.json().dump(), model_.spec(), data);
}

std::optional<uint64_t> Method::noise(const Update& update) const {
  return disable_dropout_ ? std::nullopt : std::optional(update.noise_seed);
}

void Method::identify(RunIdentity& identity) const {
  identity.fixed["the objective"] = name_;
  for (const auto& [name, value] : options_.json().items()) identity.flexible[name] = value.dump();
  if (reference_) reference_->identify(identity);
  if (parts_.teacher != nullptr) {
    identity.flexible["the teacher's fingerprint"] =
        formatted("{:016x}", parts_.teacher->fingerprint());
  }
}

PromptObjective::PromptObjective(Method& method, const data::Prompts& data, int64_t answers)
    : method_(method), data_(data) {
  require(data.answers() == answers,
          "This method takes rows with {} answers, but these have {}. Give rows of its kind.",
          answers, data.answers());
  data.require_fit(model().spec().vocab_size, model().spec().learned_positions);
  for (int64_t row = 0; row < data.size(); ++row) {
    if (data.pictures(row).empty()) continue;
    data::Batch batch;
    batch.append(data.prompt(row));
    batch.show(data.pictures(row), 0);
    nn::require_pictures(model().spec(), batch, data.place(row));
    most_patches_ = std::max(most_patches_, nn::count_patches(model().spec(), batch.pictures));
  }
}

plan::LongestExample PromptObjective::longest_example() const { return longest_of(data_); }

void PromptObjective::save(store::Contents& checkpoint) const {
  if (const Reference* reference = method_.reference()) reference->save(checkpoint);
}

void PromptObjective::restore(const store::Path& folder, bool /*has_same_data*/) {
  if (Reference* reference = method_.reference()) reference->restore(folder);
}

void PromptObjective::after_update(int64_t updates_done) {
  if (Reference* reference = method_.reference()) reference->follow_policy(updates_done);
}

bool PromptObjective::turns_after(int64_t updates_done) const {
  const Reference* reference = method_.reference();
  return reference != nullptr && reference->follows_after(updates_done);
}

std::vector<data::Exchange> PromptObjective::exchanges_of(std::span<const int64_t> rows) const {
  std::vector<data::Exchange> exchanges;
  for (const int64_t row : rows) exchanges.push_back(data_.exchange(row));
  return exchanges;
}

Outcome PromptObjective::outcome_of(Exchanges exchanges) const {
  Outcome outcome = counts_of(exchanges);
  for (const data::Exchange& exchange : exchanges)
    outcome.suspects.push_back(data_.place(exchange.row));
  return outcome;
}

void PromptObjective::require_whole_passes(const char* name) const {
  require(most_patches_ == 0, "{} cannot train on pictures. Use sft, dpo or kto.", name);
  generate::require_layout(model().mesh().layout, name);
}

std::pair<std::vector<generate::Completion>, Rewards> PromptObjective::write(
    const nn::Decoder& writer, const Update& update, bool training, int64_t times,
    generate::GenerateOptions options) const {
  Samples samples{.updates_done = update.number, .training = training};
  std::vector<generate::Tokens> prompts;
  for (const int64_t row : update.rows) {
    const data::TokenSpan prompt = data_.prompt(row);
    prompts.insert(prompts.end(), times, {prompt.begin(), prompt.end()});
    samples.examples.insert(samples.examples.end(), times, data_.example(row));
  }
  // Each evaluation makes the same draws, so that its figures move only as the model does.
  options.seed =
      Hash().add(options.seed).add(training ? update.number : -1 - update.rows.front()).value();
  samples.completions.resize(prompts.size());
  const auto on_token = [&](int64_t row, int32_t token) {
    samples.completions[row].push_back(token);
    return !method_.parts().should_stop || !method_.parts().should_stop(samples.completions[row]);
  };
  std::optional<ops::InPhase> phase(std::in_place, ops::Phase::kGeneration, model().device());
  auto completions =
      generate::complete_together(model().mesh().data, writer, prompts, options, on_token);
  phase.reset();
  phase.emplace(ops::Phase::kRewards, model().device());
  for (size_t i = 0; i < completions.size(); ++i) samples.completions[i] = completions[i].tokens;
  const auto& tell = method_.parts().on_samples;
  return {std::move(completions), tell ? tell(samples) : Rewards{}};
}

generate::GenerateOptions read_writing(const Fields& options, double temperature) {
  generate::GenerateOptions writing{.sampling = generate::Sampling{temperature}.updated(options)};
  options.update("stop_token_ids", writing.stop_token_ids);
  writing.gathers_once = options.get("ds3_gather_for_generation", true);
  writing.seed = options.get<int64_t>("seed", 42);
  return writing;
}

}  // namespace burnish::objectives
