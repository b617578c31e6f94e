#include "burnish/objectives/method.h"

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/objectives/workload.h"
#include "burnish/ops/runtime/profiling.h"

namespace burnish::objectives {
namespace {

Method::Spec recipe_for(const std::string& name, const Fields& options) {
  const std::map<std::string, Method::Spec (*)(const Fields&)> readers{
      {"dpo", dpo_spec}, {"kto", kto_spec}, {"grpo", grpo_spec}, {"gkd", gkd_spec}};
  require(readers.contains(name), "'{}' is not a method. Use dpo, kto, grpo or gkd.", name);
  Method::Spec recipe = readers.at(name)(options);
  options.update("disable_dropout", recipe.disable_dropout);
  options.reject_unknown();
  return recipe;
}

}  // namespace

Method::Method(const std::string& name, const std::string& options, nn::Decoder& model,
               MethodResources parts)
    : name_(name),
      options_(Fields::parse(options, "Options")),
      model_(model),
      resources_(std::move(parts)) {
  require(!model.spec().is_classifier,
          "A reward model cannot be trained with {}. Use a language model.", name);
  const Spec recipe = recipe_for(name, options_);
  make_ = recipe.make;
  disable_dropout_ = recipe.disable_dropout;
  if (recipe.reference_use == Spec::kNoReference) return;
  reference_ = std::make_unique<ReferenceModel>(model, resources_.reference, recipe.sync,
                                                recipe.reference_use == Spec::kSampledCompletions);
}

void Method::check(const std::string& name, const std::string& options) {
  recipe_for(name, Fields::parse(options, "Options"));
}

plan::Workload Method::workload(const std::string& name, const std::string& options,
                                const nn::DecoderSpec& model, const data::PromptDataset& data) {
  const Spec recipe = recipe_for(name, Fields::parse(options, "Options"));
  plan::Workload demand = recipe.workload(model, data);
  if (recipe.reference_use == Spec::kSampledCompletions) {
    // Each completion is scored once, however many updates learn from it.
    demand.no_grad_passes += demand.generations / demand.trained_fraction;
  } else if (recipe.reference_use == Spec::kFixedCompletions) {
    (recipe.sync.steps > 0 ? demand.no_grad_passes : demand.precompute_passes) +=
        1 + demand.no_grad_passes;
  }
  demand.copies_weights =
      recipe.reference_use == Spec::kSampledCompletions ||
      (recipe.reference_use == Spec::kFixedCompletions && recipe.sync.steps > 0);
  return demand;
}

plan::Workload Method::workload(const data::PromptDataset& data) const {
  return workload(name_, options_.json().dump(), model_.spec(), data);
}

std::optional<uint64_t> Method::dropout_seed(const StepInput& update) const {
  return disable_dropout_ ? std::nullopt : std::optional(update.dropout_seed);
}

void Method::add_to_signature(RunSignature& identity) const {
  identity.strict["the objective"] = name_;
  for (const auto& [name, value] : options_.json().items()) identity.advisory[name] = value.dump();
  if (reference_) reference_->add_to_signature(identity);
  if (resources_.teacher != nullptr) {
    identity.advisory["the teacher's fingerprint"] =
        formatted("{:016x}", resources_.teacher->fingerprint());
  }
}

PromptObjective::PromptObjective(Method& method, const data::PromptDataset& data, int64_t answers)
    : method_(method), data_(data) {
  require(data.num_completions() == answers,
          "This method takes rows with {} answers, but these have {}. Give rows of its kind.",
          answers, data.num_completions());
  data.check_model_limits(model().spec().vocab_size, model().spec().learned_positions);
  for (int64_t row = 0; row < data.size(); ++row) {
    if (data.images(row).empty()) continue;
    data::Batch batch;
    batch.append(data.prompt(row));
    batch.add_images(data.images(row), 0);
    nn::validate_images(model().spec(), batch, data.location(row));
    max_patches_ = std::max(max_patches_, nn::count_patches(model().spec(), batch.images));
  }
}

plan::LongestExample PromptObjective::longest_example() const { return longest_of(data_); }

void PromptObjective::save(store::FolderContents& checkpoint) const {
  if (const ReferenceModel* reference = method_.reference()) reference->save(checkpoint);
}

void PromptObjective::restore(const store::Path& folder, bool /*has_same_data*/) {
  if (ReferenceModel* reference = method_.reference()) reference->restore(folder);
}

void PromptObjective::after_step(int64_t updates_done) {
  if (ReferenceModel* reference = method_.reference()) reference->sync_with_policy(updates_done);
}

bool PromptObjective::changes_state_after(int64_t updates_done) const {
  const ReferenceModel* reference = method_.reference();
  return reference != nullptr && reference->syncs_after(updates_done);
}

std::vector<data::CompletionGroup> PromptObjective::groups_at(std::span<const int64_t> rows) const {
  std::vector<data::CompletionGroup> exchanges;
  for (const int64_t row : rows) exchanges.push_back(data_.completion_group(row));
  return exchanges;
}

StepResult PromptObjective::result_for(CompletionGroups exchanges) const {
  StepResult outcome = token_counts(exchanges);
  for (const data::CompletionGroup& exchange : exchanges)
    outcome.suspect_rows.push_back(data_.location(exchange.index));
  return outcome;
}

void PromptObjective::require_generation_support(const char* name) const {
  require(max_patches_ == 0, "{} cannot train on pictures. Use sft, dpo or kto.", name);
  generate::require_supported_layout(model().mesh().dims, name);
}

std::pair<std::vector<generate::Completion>, Rewards> PromptObjective::sample_completions(
    const nn::Decoder& writer, const StepInput& update, bool training, int64_t times,
    generate::GenerateOptions options) const {
  Samples samples{.global_step = update.step, .training = training};
  std::vector<generate::Tokens> prompts;
  for (const int64_t row : update.indices) {
    const data::TokenSpan prompt = data_.prompt(row);
    prompts.insert(prompts.end(), times, {prompt.begin(), prompt.end()});
    samples.examples.insert(samples.examples.end(), times, data_.example(row));
  }
  // Each evaluation makes the same draws, so that its figures move only as the model does.
  options.seed =
      Hash().add(options.seed).add(training ? update.step : -1 - update.indices.front()).value();
  samples.completions.resize(prompts.size());
  const auto on_token = [&](int64_t row, int32_t token) {
    samples.completions[row].push_back(token);
    return !method_.resources().should_stop ||
           !method_.resources().should_stop(samples.completions[row]);
  };
  std::optional<ops::PhaseTimer> phase(std::in_place, ops::Phase::kGeneration, model().device());
  auto completions =
      generate::generate_distributed(model().mesh().data, writer, prompts, options, on_token);
  phase.reset();
  phase.emplace(ops::Phase::kRewards, model().device());
  for (size_t i = 0; i < completions.size(); ++i) samples.completions[i] = completions[i].tokens;
  const auto& tell = method_.resources().on_samples;
  return {std::move(completions), tell ? tell(samples) : Rewards{}};
}

generate::GenerateOptions read_generation_options(const Fields& options, double temperature) {
  generate::GenerateOptions writing{.sampling =
                                        generate::SamplingParams{temperature}.updated(options)};
  options.update("stop_token_ids", writing.stop_token_ids);
  writing.keep_unsharded = options.get("ds3_gather_for_generation", true);
  writing.seed = options.get<int64_t>("seed", 42);
  return writing;
}

}  // namespace burnish::objectives
