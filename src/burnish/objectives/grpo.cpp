// GRPO. One generation feeds `parts` successive updates, and that `iterations` times over.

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

/// In the checkpoints of a run whose rewards have given no gradient yet.
constexpr const char* kNoGradientFile = "no_gradient_yet.txt";

struct GrpoOptions {
  ops::PolicyOptions loss;
  RewardOptions rewards;
  generate::GenerateOptions writing;
  int64_t group = 8;
  int64_t evaluation_group = 8;
  int64_t prompts = 1;  // in a generation
  int64_t parts = 1;
  int64_t iterations = 1;
  bool masks_truncated = false;

  [[nodiscard]] int64_t updates() const { return parts * iterations; }
};

void read_batching(const Fields& fields, GrpoOptions& options) {
  options.group = fields.size("num_generations", 8);
  if (options.group < 2)
    fields.fail("num_generations", "must be at least 2, for completions to be compared");
  options.evaluation_group = fields.size("num_generations_eval", options.group);
  options.iterations = fields.size("num_iterations", 1);
  const int64_t batch =
      fields.size("per_device_train_batch_size", 8) * fields.size("batch_ranks", 1);
  const int64_t update = batch * fields.size("gradient_accumulation_steps", 1);
  if (fields.has("steps_per_generation") && fields.has("generation_batch_size")) {
    fields.fail("generation_batch_size",
                "cannot be set together with steps_per_generation. Keep one");
  }
  int64_t size = fields.size("generation_batch_size",
                             batch * fields.size("steps_per_generation", update / batch));
  require(size % options.group == 0,
          "A generation has {} completions, which is no multiple of num_generations, {}. Change "
          "per_device_train_batch_size, gradient_accumulation_steps or steps_per_generation.",
          size, options.group);
  // Several generations from the same weights are as good as one.
  if (update % size == 0 && options.iterations == 1) size = update;
  require(size % update == 0,
          "A generation has {} completions, which is no multiple of an update's {}. Make "
          "steps_per_generation a multiple of gradient_accumulation_steps.",
          size, update);
  options.prompts = size / options.group;
  options.parts = size / update;
}

plan::Workload demand_under(const GrpoOptions& options, const nn::DecoderSpec& model,
                            const data::PromptDataset& data) {
  plan::Workload demand =
      workload_of(model, data, false, options.group, options.loss.max_completion_length);
  demand.order = [prompts = options.prompts,
                  updates = options.updates()](const data::SamplerOptions& asked) {
    return data::SamplerOptions{prompts, 1, asked.shuffle, true, asked.seed, updates};
  };
  demand.generations = 1 / static_cast<double>(options.updates());
  demand.trained_fraction = 1 / static_cast<double>(options.parts);
  demand.no_grad_passes = static_cast<double>(options.parts - 1) * demand.generations;
  demand.needs_all_logprobs = options.loss.beta != 0 || options.updates() > 1;
  return demand;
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

  void add_to_signature(RunSignature& identity) const override {
    PromptObjective::add_to_signature(identity);
    identity.strict["the completions and updates of a generation"] = formatted(
        "{} a prompt, in {} parts, {} times", options_.group, options_.parts, options_.iterations);
    identity.strict["the use of a reference"] = formatted("{}", options_.loss.beta != 0);
    if (options_.updates() == 1) return;
    // Stored log-probabilities depend on these.
    identity.strict["temperature"] = formatted("{}", temperature());
    identity.strict["mask_truncated_completions"] = formatted("{}", options_.masks_truncated);
  }

  void prepare(const RunPlan& /*agenda*/) override {
    rollouts_ = {};
    had_advantage_ = had_gradient_ = false;
  }

  [[nodiscard]] std::string no_gradient_reason() const override {
    if (had_gradient_) return {};
    if (had_advantage_)
      return "Every completion with an advantage was truncated and masked. Raise "
             "max_completion_length, or turn off mask_truncated_completions.";
    return "Each prompt's completions got the same reward, or none. See completions.jsonl, and "
           "give partial credit, or raise num_generations, temperature or max_completion_length.";
  }

  [[nodiscard]] bool changes_state_after(int64_t updates_done) const override {
    const bool renews = options_.updates() > 1 && updates_done % options_.updates() == 0;
    return renews || PromptObjective::changes_state_after(updates_done);
  }

  PendingResult forward_backward(const StepInput& update,
                                 const ExecutionOptions& execution) override {
    const int64_t turn = update.step % options_.updates();
    if (!update.is_retry) {
      known_ = {};
      // A run that resumes on other data has no completions, wherever in a generation it is.
      if (turn == 0 || rollouts_.all.empty()) rollouts_ = roll_out(update, true, execution, known_);
    }
    expect(rollouts_.first_step == update.step - turn, "GRPO: an update's generation is missing");
    const size_t size = (rollouts_.all.size() + options_.parts - 1) / options_.parts;
    const auto part = std::span(rollouts_.all).subspan(turn % options_.parts * size, size);
    for (const Rollout& rollout : part) {
      // Equal rewards leave an advantage of rounding's size.
      if (std::abs(rollout.advantage) <= 1e-8) continue;
      had_advantage_ = true;
      had_gradient_ = had_gradient_ || !answer_of(rollout).empty();
    }
    return learn(
        part,
        static_cast<double>(token_counts(exchanges_for(rollouts_.all)).targets) / options_.parts,
        {execution, method_.dropout_seed(update), temperature()}, true, known_);
  }

  StepResult evaluate(const ExecutionOptions& execution, int64_t updates) override {
    constexpr int64_t kCompletionsAtOnce = 128;

    const int64_t prompts = std::max<int64_t>(kCompletionsAtOnce / options_.evaluation_group, 1);
    return evaluate_in_chunks(size(), prompts, [&](std::span<const int64_t> rows) {
      StepResult known;
      Rollouts rollouts = roll_out({updates, rows}, false, execution, known);
      return learn(rollouts.all, {}, {execution, {}, temperature()}, false, std::move(known));
    });
  }

  void save(store::FolderContents& checkpoint) const override {
    PromptObjective::save(checkpoint);
    if (options_.updates() > 1) rollouts_.add_to(checkpoint.files);
    if (!had_gradient_) checkpoint.files[kNoGradientFile] = no_gradient_reason() + "\n";
  }

  void restore(const store::Path& folder, bool has_same_data) override {
    PromptObjective::restore(folder, has_same_data);
    had_gradient_ = !std::filesystem::exists(folder / kNoGradientFile);
    if (options_.updates() == 1 || !has_same_data) return;
    rollouts_ = Rollouts::read(folder);
    const auto fits = [&](const Rollout& rollout) {
      const auto known = [&](int32_t id) { return id >= 0 && id < model().spec().vocab_size; };
      return rollout.prompt_index >= 0 && rollout.prompt_index < size() &&
             std::ranges::all_of(rollout.completion.tokens, known);
    };
    require(std::ssize(rollouts_.all) == options_.prompts * options_.group &&
                std::ranges::all_of(rollouts_.all, fits),
            "{} holds completions that are not this run's. Resume from an earlier checkpoint.",
            folder.string());
  }

 private:
  using Stored = std::vector<float> Rollout::*;

  [[nodiscard]] double temperature() const { return options_.writing.sampling.temperature; }

  /// What is trained of a completion.
  [[nodiscard]] data::TokenSpan answer_of(const Rollout& rollout) const {
    if (options_.masks_truncated && !rollout.completion.stopped) return {};
    return rollout.completion.tokens;
  }

  [[nodiscard]] std::vector<data::CompletionGroup> exchanges_for(
      std::span<const Rollout> rollouts) const {
    std::vector<data::CompletionGroup> exchanges;
    for (const Rollout& rollout : rollouts) {
      if (exchanges.empty() || exchanges.back().index != rollout.prompt_index) {
        exchanges.push_back(
            {.prompt = data_.prompt(rollout.prompt_index), .index = rollout.prompt_index});
      }
      exchanges.back().completions.push_back(answer_of(rollout));
    }
    return exchanges;
  }

  void keep(std::span<Rollout> rollouts, Stored member, const Tensor& log_probs) const {
    const Tensor host = log_probs.cpu().contiguous();
    const float* next = host.const_data_ptr<float>();
    for (Rollout& rollout : rollouts) {
      (rollout.*member).assign(next, next + answer_of(rollout).size());
      next += answer_of(rollout).size();
    }
  }

  /// The values that `pick` gives of each trained completion, end to end. Undefined if any are
  /// lacking.
  template <class Pick>
  [[nodiscard]] Tensor gathered(std::span<const Rollout> rollouts, const Pick& pick) const {
    std::vector<float> all;
    for (const Rollout& rollout : rollouts) {
      const std::vector<float>& values = std::invoke(pick, rollout);
      if (answer_of(rollout).empty()) continue;
      if (values.size() != answer_of(rollout).size()) return {};
      all.insert(all.end(), values.begin(), values.end());
    }
    return ops::to_tensor(all, model().device());
  }

  /// Writes and scores completions. `known` gets their figures and their count of tokens.
  Rollouts roll_out(const StepInput& update, bool training, const ExecutionOptions& execution,
                    StepResult& known) const {
    const int64_t group = training ? options_.group : options_.evaluation_group;
    auto [completions, rewards] =
        sample_completions(model(), update, training, group, options_.writing);
    const Advantages advantages =
        compute_advantages(rewards, std::ssize(completions), group, options_.rewards);
    const int64_t turn = update.step % options_.updates();
    Rollouts rollouts{.first_step = update.step - turn};
    for (size_t i = 0; i < completions.size(); ++i) {
      const int64_t row = update.indices[i / group];
      known.tokens += std::ssize(data_.prompt(row)) + std::ssize(completions[i].tokens);
      rollouts.all.push_back({row, std::move(completions[i]), advantages.values[i]});
    }
    known.metrics = advantages.metrics;
    std::ranges::copy(rollouts.length_metrics(), std::back_inserter(known.metrics));

    const auto exchanges = exchanges_for(rollouts.all);
    if (ReferenceModel* reference = method_.reference()) {
      keep(rollouts.all, &Rollout::ref_log_probs,
           reference->log_probs(exchanges, execution, temperature()));
    }
    // The first update's own pass gives its part's.
    if (training && options_.parts > 1) {
      const auto rest =
          std::span(rollouts.all).subspan(turn == 0 ? rollouts.all.size() / options_.parts : 0);
      keep(rest, &Rollout::old_log_probs,
           log_probs_in(score(model(), exchanges_for(rest), {execution, {}, temperature()})));
    }
    return rollouts;
  }

  PendingResult learn(std::span<Rollout> part, std::optional<double> token_count,
                      const ScoringOptions& options, bool training, StepResult known) const {
    const ops::PolicyOptions& settings = options_.loss;
    const auto exchanges = exchanges_for(part);
    const ops::Completions answers = completion_segments(exchanges, model().device());
    std::vector<float> advantages;
    for (const Rollout& rollout : part) advantages.push_back(static_cast<float>(rollout.advantage));
    ops::PolicyInputs in{.old_log_probs = gathered(part, &Rollout::old_log_probs),
                         .ref_log_probs = gathered(part, &Rollout::ref_log_probs),
                         .advantages = ops::to_tensor(advantages, model().device()),
                         .token_count = token_count > 0 ? token_count : std::nullopt};
    const auto terms_of = [&](const Tensor& log_probs, const Tensor& scores) {
      in.log_probs = log_probs;
      in.entropy = scores.select(1, TokenScore::kEntropy);
      return ops::policy_loss(in, answers, settings);
    };
    const auto loss = [&](const Tensor& log_probs, const Tensor& scores) {
      return terms_of(log_probs, scores).loss;
    };
    const bool on_policy = !in.old_log_probs.defined();
    LossScope reach = on_policy && settings.beta == 0 ? LossScope::kNone : LossScope::kCompletion;
    if (settings.top_entropy_quantile < 1) reach = LossScope::kBatch;
    const Tensor scores = training ? loss_forward_backward(model(), exchanges, options, loss, reach)
                                   : score(model(), exchanges, options);
    if (on_policy && training && options_.iterations > 1)
      keep(part, &Rollout::old_log_probs, log_probs_in(scores));

    const ops::PolicyTerms terms = terms_of(log_probs_in(scores), scores);
    DeviceMetrics figures(terms.loss);
    figures.add("entropy", in.entropy.mean());
    if (terms.kl.defined()) figures.add("kl", terms.kl.mean());
    if (terms.phi.defined()) figures.add("vespo/phi_seq_mean", terms.phi.mean());
    add_clipping(figures, terms.ratio, in.advantages, answers);
    if (on_policy && scores.size(0) > 0) {
      const auto sampled = [](const Rollout& rollout) -> const auto& {
        return rollout.completion.log_probs;
      };
      const Tensor gap = (gathered(part, sampled) - in.log_probs).abs();
      figures.add("sampling/sampling_logp_difference/mean", gap.mean());
      figures.add("sampling/sampling_logp_difference/max", gap.max());
    }
    const StepResult counts = result_for(exchanges);
    return figures.pending({std::move(known.metrics), known.tokens, counts.targets,
                            counts.suspect_rows, counts.tokens});
  }

  void add_clipping(DeviceMetrics& figures, const Tensor& ratio, const Tensor& advantages,
                    const ops::Completions& answers) const {
    const ops::PolicyOptions& settings = options_.loss;
    const Tensor advantage =
        settings.sequence_level_ratios ? advantages : answers.broadcast(advantages);
    if (settings.type == ops::PolicyOptions::kCispo) {
      figures.add(
          "cispo_clip_ratio",
          ratio.gt(settings.epsilon_high).logical_and(advantage.gt(0)).to(at::kFloat).mean());
    }
    if (!settings.clips()) return;
    const Tensor low =
        ratio.lt(1 - settings.epsilon_low).logical_and(advantage.lt(0)).to(at::kFloat);
    const Tensor high =
        ratio.gt(1 + settings.epsilon_high).logical_and(advantage.gt(0)).to(at::kFloat);
    const auto by_answer = [&](const Tensor& clipped) {
      return settings.sequence_level_ratios ? clipped : answers.mean(clipped);
    };
    figures.add("clip_ratio/low_mean", low.mean());
    figures.add("clip_ratio/low_min", by_answer(low).masked_fill(answers.lengths.eq(0), 1).min());
    figures.add("clip_ratio/high_mean", high.mean());
    figures.add("clip_ratio/high_max", by_answer(high).max());
    figures.add("clip_ratio/region_mean", (low + high).mean());
  }

  GrpoOptions options_;
  StepResult known_;  // of the latest update, before its passes
  Rollouts rollouts_;
  bool had_advantage_ = false;
  bool had_gradient_ = false;  // from the rewards, at any step of the run
};

}  // namespace

Method::Spec grpo_spec(const Fields& fields) {
  GrpoOptions options{ops::PolicyOptions::read(fields), RewardOptions::read(fields),
                      read_generation_options(fields, 1)};
  if (options.writing.sampling.temperature == 0) {
    fields.fail("temperature", "must be above 0, or a prompt's completions would all be the same");
  }
  options.writing.max_new_tokens = options.loss.max_completion_length;
  read_batching(fields, options);
  fields.update("mask_truncated_completions", options.masks_truncated);
  return {[options](Method& method, const data::PromptDataset& data) {
            return std::make_unique<Grpo>(method, data, options);
          },
          [options](const nn::DecoderSpec& model, const data::PromptDataset& data) {
            return demand_under(options, model, data);
          },
          options.loss.beta != 0 ? Method::Spec::kSampledCompletions : Method::Spec::kNoReference,
          ReferenceSync::read(fields), false};
}

}  // namespace burnish::objectives
