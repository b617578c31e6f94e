// Group relative policy optimization (GRPO; Shao et al., 2024). One generation batch is split over
// `parts` consecutive optimizer steps, and is reused `iterations` times.

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "burnish/core/error.h"
#include "burnish/objectives/advantages.h"
#include "burnish/objectives/method.h"
#include "burnish/objectives/rollouts.h"
#include "burnish/objectives/workload.h"
#include "burnish/ops/loss/policy_loss.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::objectives {
namespace {

using ops::TokenScore;

/// Present in the checkpoints of a run whose rewards have not yet produced a gradient.
constexpr const char* kNoGradientFile = "no_gradient_yet.txt";

struct GrpoOptions {
  ops::PolicyOptions loss;
  RewardOptions rewards;
  generate::GenerateOptions generation;
  int64_t num_generations = 8;
  int64_t num_generations_eval = 8;
  int64_t prompts = 1;  // per generation batch
  int64_t parts = 1;
  int64_t iterations = 1;
  bool masks_truncated = false;

  [[nodiscard]] int64_t steps() const { return parts * iterations; }
};

void read_batching(const Fields& fields, GrpoOptions& options) {
  options.num_generations = fields.size("num_generations", 8);
  if (options.num_generations < 2)
    fields.fail("num_generations", "must be at least 2, for completions to be compared");
  options.num_generations_eval = fields.size("num_generations_eval", options.num_generations);
  options.iterations = fields.size("num_iterations", 1);
  const int64_t batch =
      fields.size("per_device_train_batch_size", 8) * fields.size("batch_ranks", 1);
  const int64_t step_size = batch * fields.size("gradient_accumulation_steps", 1);
  if (fields.has("steps_per_generation") && fields.has("generation_batch_size")) {
    fields.fail("generation_batch_size",
                "cannot be set together with steps_per_generation. Keep one");
  }
  int64_t size = fields.size("generation_batch_size",
                             batch * fields.size("steps_per_generation", step_size / batch));
  require(size % options.num_generations == 0,
          "A generation has {} completions, which is not a multiple of num_generations, {}. Change "
          "per_device_train_batch_size, gradient_accumulation_steps or steps_per_generation.",
          size, options.num_generations);
  // Several generation batches from the same weights are equivalent to one larger one.
  if (step_size % size == 0 && options.iterations == 1) size = step_size;
  require(size % step_size == 0,
          "A generation has {} completions, which is not a multiple of a step's {}. Make "
          "steps_per_generation a multiple of gradient_accumulation_steps.",
          size, step_size);
  options.prompts = size / options.num_generations;
  options.parts = size / step_size;
}

plan::Workload workload_for(const GrpoOptions& options, const nn::DecoderSpec& model,
                            const data::PromptDataset& data) {
  plan::Workload workload =
      workload_of(model, data, false, options.num_generations, options.loss.max_completion_length);
  workload.order = [prompts = options.prompts,
                    steps = options.steps()](const data::SamplerOptions& requested) {
    return data::SamplerOptions{prompts, 1, requested.shuffle, true, requested.seed, steps};
  };
  workload.generations = 1 / static_cast<double>(options.steps());
  workload.trained_fraction = 1 / static_cast<double>(options.parts);
  workload.no_grad_passes = static_cast<double>(options.parts - 1) * workload.generations;
  workload.needs_all_logprobs = options.loss.beta != 0 || options.steps() > 1;
  return workload;
}

class Grpo final : public PromptObjective {
 public:
  Grpo(Method& method, const data::PromptDataset& data, GrpoOptions options)
      : PromptObjective(method, data, 0), options_(std::move(options)) {
    require(static_cast<bool>(method.resources().on_samples), "GRPO needs a reward function.");
    require_generation_support("GRPO");
  }

  [[nodiscard]] plan::Workload workload() const override {
    require(size() >= options_.prompts,
            "A generation takes {} prompts, but there are only {}. Add some, or lower "
            "per_device_train_batch_size.",
            options_.prompts, size());
    return PromptObjective::workload();
  }

  void add_to_signature(RunSignature& signature) const override {
    PromptObjective::add_to_signature(signature);
    signature.strict["the completions and updates of a generation"] =
        formatted("{} a prompt, in {} parts, {} times", options_.num_generations, options_.parts,
                  options_.iterations);
    signature.strict["the use of a reference"] = formatted("{}", options_.loss.beta != 0);
    if (options_.steps() == 1) return;
    // The stored log-probabilities depend on these.
    signature.strict["temperature"] = formatted("{}", temperature());
    signature.strict["mask_truncated_completions"] = formatted("{}", options_.masks_truncated);
  }

  void prepare(const RunPlan& /*run_plan*/) override {
    rollouts_ = {};
    had_advantage_ = had_gradient_ = false;
  }

  [[nodiscard]] std::string no_gradient_reason() const override {
    if (had_gradient_) return {};
    return had_advantage_ ? kAllCompletionsMasked : kAllRewardsEqual;
  }

  [[nodiscard]] bool changes_state_after(int64_t global_step) const override {
    const bool renews = options_.steps() > 1 && global_step % options_.steps() == 0;
    return renews || PromptObjective::changes_state_after(global_step);
  }

  PendingResult forward_backward(const StepInput& input,
                                 const ExecutionOptions& execution) override {
    expect_whole_batch(input, "GRPO keeps one batch of rollouts for a step");
    const int64_t offset = input.step % options_.steps();
    if (!input.is_retry) {
      known_ = {};
      // A run that resumes on different data has no rollouts, even in the middle of a generation
      // batch.
      if (offset == 0 || rollouts_.all.empty())
        rollouts_ = roll_out(input, true, execution, known_);
    }
    expect(rollouts_.first_step == input.step - offset, "GRPO: the step's rollouts are missing");
    expect(has_rollouts_of(input.indices),
           "GRPO: the step reuses the rollouts of other prompts. Pass the same indices to every "
           "step of a generation batch, and to the repeat of a step that overflowed");
    const size_t size = (rollouts_.all.size() + options_.parts - 1) / options_.parts;
    const auto part = std::span(rollouts_.all).subspan(offset % options_.parts * size, size);
    for (const Rollout& rollout : part) {
      // Equal rewards leave an advantage that is only rounding error.
      if (std::abs(rollout.advantage) <= 1e-8) continue;
      had_advantage_ = true;
      had_gradient_ = had_gradient_ || !trained_tokens(rollout).empty();
    }
    return compute_loss(
        part, static_cast<double>(token_counts(groups_for(rollouts_.all)).targets) / options_.parts,
        {execution, method_.dropout_seed(input), temperature()}, true, known_);
  }

  StepResult evaluate(const ExecutionOptions& execution, int64_t steps) override {
    constexpr int64_t kCompletionsPerChunk = 128;

    const int64_t prompts =
        std::max<int64_t>(kCompletionsPerChunk / options_.num_generations_eval, 1);
    return evaluate_in_chunks(size(), prompts, [&](std::span<const int64_t> indices) {
      StepResult known;
      Rollouts rollouts = roll_out({steps, indices}, false, execution, known);
      return compute_loss(rollouts.all, {}, {execution, {}, temperature()}, false,
                          std::move(known));
    });
  }

  void save(store::FolderContents& checkpoint) const override {
    PromptObjective::save(checkpoint);
    if (options_.steps() > 1) rollouts_.add_to(checkpoint.files);
    if (!had_gradient_) checkpoint.files[kNoGradientFile] = no_gradient_reason() + "\n";
  }

  void restore(const store::Path& folder, bool has_same_data) override {
    PromptObjective::restore(folder, has_same_data);
    had_gradient_ = !std::filesystem::exists(folder / kNoGradientFile);
    if (options_.steps() == 1 || !has_same_data) return;
    rollouts_ = Rollouts::read(folder);
    const auto fits = [&](const Rollout& rollout) {
      const auto known = [&](int32_t id) { return id >= 0 && id < model().spec().vocab_size; };
      return rollout.prompt_index >= 0 && rollout.prompt_index < size() &&
             std::ranges::all_of(rollout.completion.tokens, known);
    };
    require(std::ssize(rollouts_.all) == options_.prompts * options_.num_generations &&
                std::ranges::all_of(rollouts_.all, fits),
            "{} holds completions that are not this run's. Resume from an earlier checkpoint.",
            folder.string());
  }

 private:
  using Stored = std::vector<float> Rollout::*;

  [[nodiscard]] double temperature() const { return options_.generation.sampling.temperature; }

  [[nodiscard]] bool has_rollouts_of(std::span<const int64_t> indices) const {
    std::vector<int64_t> prompts;
    for (const int64_t index : indices)
      prompts.insert(prompts.end(), options_.num_generations, index);
    return std::ranges::equal(rollouts_.all, prompts, {}, &Rollout::prompt_index);
  }

  /// The tokens that are trained on: none, for a masked completion.
  [[nodiscard]] data::TokenSpan trained_tokens(const Rollout& rollout) const {
    if (options_.masks_truncated && !rollout.completion.stopped) return {};
    return rollout.completion.tokens;
  }

  [[nodiscard]] std::vector<data::CompletionGroup> groups_for(
      std::span<const Rollout> rollouts) const {
    std::vector<data::CompletionGroup> groups;
    for (const Rollout& rollout : rollouts) {
      if (groups.empty() || groups.back().index != rollout.prompt_index) {
        groups.push_back(
            {.prompt = data_.prompt(rollout.prompt_index), .index = rollout.prompt_index});
      }
      groups.back().completions.push_back(trained_tokens(rollout));
    }
    return groups;
  }

  void store_log_probs(std::span<Rollout> rollouts, Stored member, const Tensor& log_probs) const {
    const Tensor host = log_probs.cpu().contiguous();
    const float* next = host.const_data_ptr<float>();
    for (Rollout& rollout : rollouts) {
      (rollout.*member).assign(next, next + trained_tokens(rollout).size());
      next += trained_tokens(rollout).size();
    }
  }

  /// Concatenates `field` of each trained completion. Undefined if any is missing.
  template <class Field>
  [[nodiscard]] Tensor concatenated(std::span<const Rollout> rollouts, const Field& field) const {
    std::vector<float> all;
    for (const Rollout& rollout : rollouts) {
      const std::vector<float>& values = std::invoke(field, rollout);
      if (trained_tokens(rollout).empty()) continue;
      if (values.size() != trained_tokens(rollout).size()) return {};
      all.insert(all.end(), values.begin(), values.end());
    }
    return ops::to_tensor(all, model().device());
  }

  /// Samples and scores completions. `known` receives their metrics and token count.
  Rollouts roll_out(const StepInput& input, bool training, const ExecutionOptions& execution,
                    StepResult& known) const {
    const int64_t num_generations =
        training ? options_.num_generations : options_.num_generations_eval;
    auto [completions, rewards] =
        sample_completions(model(), input, training, num_generations, options_.generation);
    const Advantages advantages =
        compute_advantages(rewards, std::ssize(completions), num_generations, options_.rewards);
    const int64_t offset = input.step % options_.steps();
    Rollouts rollouts{.first_step = input.step - offset};
    for (size_t i = 0; i < completions.size(); ++i) {
      const int64_t index = input.indices[i / num_generations];
      known.tokens += std::ssize(data_.prompt(index)) + std::ssize(completions[i].tokens);
      rollouts.all.push_back({index, std::move(completions[i]), advantages.values[i]});
    }
    known.metrics = advantages.metrics;
    std::ranges::copy(rollouts.length_metrics(), std::back_inserter(known.metrics));

    const auto groups = groups_for(rollouts.all);
    if (ReferenceModel* reference = method_.reference()) {
      store_log_probs(rollouts.all, &Rollout::ref_log_probs,
                      reference->log_probs(groups, execution, temperature()));
    }
    // The first step's own forward pass gives the old log-probabilities of its part.
    if (training && options_.parts > 1) {
      const auto rest =
          std::span(rollouts.all).subspan(offset == 0 ? rollouts.all.size() / options_.parts : 0);
      store_log_probs(
          rest, &Rollout::old_log_probs,
          log_probs_in(score(model(), groups_for(rest), {execution, {}, temperature()})));
    }
    return rollouts;
  }

  PendingResult compute_loss(std::span<Rollout> part, std::optional<double> token_count,
                             const ScoringOptions& options, bool training, StepResult known) const {
    const ops::PolicyOptions& settings = options_.loss;
    const auto groups = groups_for(part);
    const ops::Completions segments = completion_segments(groups, model().device());
    std::vector<float> advantages;
    for (const Rollout& rollout : part) advantages.push_back(static_cast<float>(rollout.advantage));
    ops::PolicyInputs in{.old_log_probs = concatenated(part, &Rollout::old_log_probs),
                         .ref_log_probs = concatenated(part, &Rollout::ref_log_probs),
                         .advantages = ops::to_tensor(advantages, model().device()),
                         .token_count = token_count > 0 ? token_count : std::nullopt};
    const auto terms_of = [&](const Tensor& log_probs, const Tensor& scores) {
      in.log_probs = log_probs;
      in.entropy = scores.select(1, TokenScore::kEntropy);
      return ops::policy_loss(in, segments, settings);
    };
    const auto loss = [&](const Tensor& log_probs, const Tensor& scores) {
      return terms_of(log_probs, scores).loss;
    };
    const bool on_policy = !in.old_log_probs.defined();
    LossScope scope = on_policy && settings.beta == 0 ? LossScope::kNone : LossScope::kCompletion;
    if (settings.top_entropy_quantile < 1) scope = LossScope::kBatch;
    const Tensor scores = training ? loss_forward_backward(model(), groups, options, loss, scope)
                                   : score(model(), groups, options);
    if (on_policy && training && options_.iterations > 1)
      store_log_probs(part, &Rollout::old_log_probs, log_probs_in(scores));

    const ops::PolicyTerms terms = terms_of(log_probs_in(scores), scores);
    DeviceMetrics metrics(terms.loss);
    metrics.add("entropy", in.entropy.mean());
    if (terms.kl.defined()) metrics.add("kl", terms.kl.mean());
    if (terms.phi.defined()) metrics.add("vespo/phi_seq_mean", terms.phi.mean());
    add_clip_metrics(metrics, terms.ratio, in.advantages, segments);
    if (on_policy && scores.size(0) > 0) {
      const auto sampled = [](const Rollout& rollout) -> const auto& {
        return rollout.completion.log_probs;
      };
      const Tensor gap = (concatenated(part, sampled) - in.log_probs).abs();
      metrics.add("sampling/sampling_logp_difference/mean", gap.mean());
      metrics.add("sampling/sampling_logp_difference/max", gap.max());
    }
    const StepResult counts = result_for(groups);
    return metrics.pending({std::move(known.metrics), known.tokens, counts.targets,
                            counts.suspect_rows, counts.tokens});
  }

  void add_clip_metrics(DeviceMetrics& metrics, const Tensor& ratio, const Tensor& advantages,
                        const ops::Completions& segments) const {
    const ops::PolicyOptions& settings = options_.loss;
    const Tensor advantage =
        settings.sequence_level_ratios ? advantages : segments.broadcast(advantages);
    if (settings.type == ops::PolicyOptions::kCispo) {
      metrics.add(
          "cispo_clip_ratio",
          ratio.gt(settings.epsilon_high).logical_and(advantage.gt(0)).to(at::kFloat).mean());
    }
    if (!settings.clips()) return;
    const Tensor low =
        ratio.lt(1 - settings.epsilon_low).logical_and(advantage.lt(0)).to(at::kFloat);
    const Tensor high =
        ratio.gt(1 + settings.epsilon_high).logical_and(advantage.gt(0)).to(at::kFloat);
    const auto per_completion = [&](const Tensor& clipped) {
      return settings.sequence_level_ratios ? clipped : segments.mean(clipped);
    };
    metrics.add("clip_ratio/low_mean", low.mean());
    metrics.add("clip_ratio/low_min",
                per_completion(low).masked_fill(segments.lengths.eq(0), 1).min());
    metrics.add("clip_ratio/high_mean", high.mean());
    metrics.add("clip_ratio/high_max", per_completion(high).max());
    metrics.add("clip_ratio/region_mean", (low + high).mean());
  }

  GrpoOptions options_;
  StepResult known_;  // the latest step's rollout metrics
  Rollouts rollouts_;
  bool had_advantage_ = false;
  bool had_gradient_ = false;  // from the rewards, at any step of the run
};

}  // namespace

Method::Spec grpo_spec(const Fields& fields) {
  GrpoOptions options{ops::PolicyOptions::read(fields), RewardOptions::read(fields),
                      read_generation_options(fields, 1)};
  if (options.generation.sampling.temperature == 0) {
    fields.fail("temperature", "must be above 0, or a prompt's completions would all be the same");
  }
  options.generation.max_new_tokens = options.loss.max_completion_length;
  read_batching(fields, options);
  fields.update("mask_truncated_completions", options.masks_truncated);
  return {[options](Method& method, const data::PromptDataset& data) {
            return std::make_unique<Grpo>(method, data, options);
          },
          [options](const nn::DecoderSpec& model, const data::PromptDataset& data) {
            return workload_for(options, model, data);
          },
          options.loss.beta != 0 ? Method::Spec::kSampledCompletions : Method::Spec::kNoReference,
          ReferenceSync::read(fields), false};
}

}  // namespace burnish::objectives
