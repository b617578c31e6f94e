#include "burnish/train/options.h"

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/fields.h"

namespace burnish::train {
namespace {

template <class T>
void update_non_negative(const Fields& fields, const std::string& key, T& value) {
  fields.update(key, value);
  if (value < 0) fields.fail(key, "must not be negative");
}

Cadence read_cadence(const Fields& fields, const std::string& name, Cadence cadence) {
  const std::string steps = name + "_steps";
  cadence.unit = static_cast<Cadence::Unit>(
      fields.choice(name + "_strategy", {"no", "steps", "epoch"}, cadence.unit));
  fields.update(steps, cadence.steps);
  const bool valid =
      cadence.steps > 0 && (cadence.steps < 1 || cadence.steps == std::floor(cadence.steps));
  if (cadence.unit == Cadence::kSteps && !valid) {
    fields.fail(steps, "must be a whole number of steps, or a share of all steps between 0 and 1");
  }
  return cadence;
}

void read_data_order(const Fields& fields, TrainOptions& options) {
  data::SamplerOptions& sampler = options.sampler;
  sampler.batch_size = fields.size("per_device_train_batch_size", sampler.batch_size);
  sampler.batches_per_update =
      fields.size("gradient_accumulation_steps", sampler.batches_per_update);
  sampler.shuffle = fields.choice("train_sampling_strategy", {"random", "sequential"}) == 0;
  fields.update("dataloader_drop_last", sampler.drop_last);
  const auto seed = fields.get("seed", static_cast<int64_t>(options.seed));
  options.seed = seed;
  sampler.seed = fields.get("data_seed", seed);
  fields.update("max_steps", options.max_steps);
  fields.update("num_train_epochs", options.num_train_epochs);
  if (options.max_steps <= 0 && (options.num_train_epochs <= 0 || options.num_train_epochs > 1e9)) {
    fields.fail("num_train_epochs", "must be above 0 and at most 1e9, unless max_steps is set");
  }
}

void read_optimisation(const Fields& fields, TrainOptions& options) {
  update_non_negative(fields, "learning_rate", options.schedule.learning_rate);
  update_non_negative(fields, "warmup_steps", options.schedule.warmup_steps);
  fields.update("lr_scheduler_type", options.schedule.type);
  options.schedule.arguments = fields.object("lr_scheduler_kwargs").json().dump();

  optim::AdamWOptions& adamw = options.adamw;
  adamw.beta1 = fields.probability("adam_beta1", adamw.beta1);
  adamw.beta2 = fields.probability("adam_beta2", adamw.beta2);
  adamw.eps = fields.positive("adam_epsilon", adamw.eps);
  if (adamw.eps < 1e-30) fields.fail("adam_epsilon", "is too small for fp32. Use at least 1e-30");
  update_non_negative(fields, "weight_decay", adamw.weight_decay);
  update_non_negative(fields, "max_grad_norm", adamw.max_grad_norm);

  options.loss.label_smoothing = fields.probability("label_smoothing_factor", 0);
  options.loss.scale_by_probability = fields.choice("loss_type", {"nll", "dft"}) == 1;
  if (options.loss.scale_by_probability && options.loss.label_smoothing > 0) {
    fields.fail("label_smoothing_factor",
                "cannot be used with the dft loss. Leave out one of them");
  }
}

}  // namespace

bool Cadence::due(int64_t step, int64_t total_steps, bool ends_epoch) const {
  if (unit != kSteps) return unit == kEpoch && (ends_epoch || step == total_steps);
  const double period = steps < 1 ? std::ceil(steps * static_cast<double>(total_steps)) : steps;
  return std::fmod(static_cast<double>(step), period) == 0;
}

TrainOptions TrainOptions::from_json(const std::string& text) {
  const Fields fields = Fields::parse(text, "Options");
  TrainOptions options;
  options.output_dir = fields.get<std::string>("output_dir", "");
  fields.update("overwrite_output_dir", options.overwrite_output_dir);
  fields.update("resume_from_checkpoint", options.resume_from_checkpoint);
  read_data_order(fields, options);
  read_optimisation(fields, options);

  options.logging = read_cadence(fields, "logging", options.logging);
  options.evaluation = read_cadence(fields, "eval", {Cadence::kNever, options.logging.steps});
  options.saving = read_cadence(fields, "save", options.saving);
  fields.update("logging_first_step", options.logging_first_step);
  fields.update("eval_on_start", options.eval_on_start);
  fields.update("save_only_model", options.save_only_model);
  update_non_negative(fields, "eval_delay", options.eval_delay);
  update_non_negative(fields, "save_total_limit", options.save_total_limit);
  options.save_type = std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(
      fields.choice("save_dtype", {"float32", "bfloat16", "float16"}));

  fields.update("gradient_checkpointing", options.gradient_checkpointing);
  update_non_negative(fields, "micro_batch_tokens", options.micro_batch_tokens);
  fields.refuse_unread();
  return options;
}

}  // namespace burnish::train
