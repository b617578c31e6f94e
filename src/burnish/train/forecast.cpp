#include "burnish/train/forecast.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/objectives/method.h"
#include "burnish/objectives/workload.h"
#include "burnish/train/checkpoint/tensors.h"
#include "burnish/train/trainer.h"

namespace burnish::train {
namespace {

constexpr size_t kAlternatives = 5;

/// One row that stands for all.
class StandIn {
 public:
  StandIn(const ForecastRequest& run, std::vector<std::string>& assumptions) {
    const int64_t tokens = std::min(
        run.assumed_tokens, run.model->decoder().spec().learned_positions.value_or(INT64_MAX));
    const int64_t answers = run.method == "dpo" ? 2 : run.method == "grpo" ? 0 : 1;
    const bool is_plain = run.method == "sft";
    assumptions.push_back(formatted("With no data set, every {} is taken to have {} tokens{}.",
                                    answers == 0 ? "prompt" : "row", tokens,
                                    is_plain || answers == 0 ? "" : ", half of them its prompt"));
    if (is_plain) {
      data::Examples examples;
      examples.add(std::vector<int32_t>(tokens));
      dataset.emplace(examples, data::DatasetOptions{.max_length = 0});
      return;
    }
    data::PromptExamples examples{.num_completions = answers, .locations = {0}};
    for (int32_t run_of_tokens = 0; run_of_tokens <= answers; ++run_of_tokens) {
      examples.tokens.insert(examples.tokens.end(), answers > 0 ? tokens / 2 : tokens,
                             run_of_tokens);
      examples.offsets.push_back(std::ssize(examples.tokens));
    }
    prompts.emplace(std::move(examples));
  }

  std::optional<data::Dataset> dataset;
  std::optional<data::PromptDataset> prompts;
};

plan::Workload demand_in(const ForecastRequest& run, const data::Dataset* dataset,
                         const data::PromptDataset* prompts) {
  const nn::DecoderSpec& spec = run.model->decoder().spec();
  if (prompts != nullptr)
    return objectives::Method::workload(run.method, run.method_options, spec, *prompts);
  plan::Workload demand = objectives::workload_of(spec, *dataset);
  demand.run_mtp = run.options.mtp_loss_weight > 0;
  return demand;
}

plan::WorkloadStats load_of(const ForecastRequest& run, Forecast& forecast) {
  const TrainOptions& options = run.options;
  data::SamplerOptions order = options.sampler;
  order.batch_size *= run.layout.dp();
  forecast.rows_per_step = order.batch_size * order.batches_per_step;
  forecast.accumulation_steps = order.batches_per_step;
  std::optional<StandIn> stand_in;
  const bool has_data = run.dataset != nullptr || run.prompts != nullptr;
  if (!has_data) stand_in.emplace(run, forecast.assumptions);
  plan::Workload demand = has_data
                              ? demand_in(run, run.dataset, run.prompts)
                              : demand_in(run, stand_in->dataset ? &*stand_in->dataset : nullptr,
                                          stand_in->prompts ? &*stand_in->prompts : nullptr);
  if (demand.order) order = demand.order(order);
  if (!has_data) {
    demand.rows = order.batch_size * order.batches_per_step;
    demand.longest_example = {};
    demand.work_of = [work = demand.work_of(0)](int64_t) { return work; };
  }
  require(demand.rows >= order.batch_size || !order.drop_last,
          "An update takes {} rows, but there are only {}. Add some, or lower "
          "per_device_train_batch_size.",
          order.batch_size, demand.rows);
  const data::Sampler sampler(demand.rows, order);
  if (has_data || options.max_steps > 0) forecast.steps = count_steps(options, sampler);
  if (demand.generations > 0) {
    forecast.assumptions.push_back(formatted(
        "Every completion is taken to reach its limit of {} tokens{}.", demand.completion_tokens,
        run.method == "grpo" ? ", and reward functions to take no time" : ""));
  }
  plan::WorkloadStats load = plan::WorkloadStats::of(std::move(demand), sampler,
                                                     has_data ? forecast.steps.value_or(1) : 1);
  if (!has_data) load.distinct_steps = static_cast<double>(forecast.steps.value_or(0));
  load.workload.work_of = nullptr;
  return load;
}

plan::Job job_of(const ForecastRequest& run, Forecast& forecast) {
  const auto inventory = [](const models::Model* model) {
    return model != nullptr ? std::optional(plan::ParameterCounts::of(model->decoder()))
                            : std::nullopt;
  };
  const nn::Decoder& model = run.model->decoder();
  const plan::Hardware& hardware = run.hardware;
  // A GPU has no fused attention in fp32, and none of its own for the rarer mixers.
  const plan::Fallbacks twins =
      hardware.is_measured ? plan::Fallbacks::on(hardware.device, run.dtype, model.spec())
                           : plan::Fallbacks{false, run.dtype == at::kFloat, true, true, false};
  if (hardware.memory_bytes > 0) forecast.limit_bytes = hardware.memory_bytes;
  if (const auto most = run.options.max_memory_bytes)
    forecast.limit_bytes = std::min<double>(*most, forecast.limit_bytes.value_or(INFINITY));
  return {plan::ParameterCounts::of(model),
          load_of(run, forecast),
          hardware.device,
          run.dtype,
          twins,
          run.options.optimizer,
          run.options.fp8.active(),
          inventory(run.teacher),
          inventory(run.reward_model),
          inventory(run.reference),
          run.program_bytes,
          forecast.limit_bytes};
}

}  // namespace

Forecast Forecast::of(const ForecastRequest& run) {
  Forecast forecast{run.hardware};
  plan::Job job = job_of(run, forecast);
  const auto accepts = [&](const comm::ParallelDims& layout) {
    for (const models::Model* model : {run.model, run.teacher, run.reference}) {
      if (model != nullptr) model->check_parallel_dims(layout);
    }
    optim::require_supported_layout(job.optimizer, layout);
    if (job.stats.workload.completions > 0) generate::require_supported_layout(layout, run.method);
  };
  nn::require_trained_layout(job.model.spec, run.layout);
  accepts(run.layout);
  const TrainOptions& options = run.options;
  forecast.was_lean = options.memory_mode == MemoryMode::kLean;
  forecast.optimizer = options.optimizer;
  forecast.parameters = job.model.parameters();
  forecast.trainable = job.model.trainable();
  forecast.tokens_per_step = job.stats.mean().tokens;
  const double saved = job.model.has_adapters() ? forecast.trainable : forecast.parameters;
  forecast.model_bytes = saved * c10::elementSize(options.save_dtype);
  forecast.checkpoint_bytes = train::checkpoint_bytes(options, saved, forecast.trainable);

  const plan::ShardedJob given(job, run.layout);
  const plan::MemoryOverrides wish{options.micro_batch_tokens, options.gradient_checkpointing};
  forecast.given = plan::Estimate::of(given, wish, run.hardware);
  if (!forecast.given.fits)
    forecast.out_of_memory = plan::explain_out_of_memory(given, wish, forecast.given.memory);
  const auto look = [&] {
    forecast.best =
        plan::search(job, run.hardware, run.layout, forecast.rows_per_step, accepts, kAlternatives);
  };
  look();
  if (forecast.best.empty() && job.optimizer.kind != optim::OptimizerOptions::kMuon) {
    job.optimizer.kind = optim::OptimizerOptions::kAdamW8Bit;
    job.optimizer.grad_dtype = at::kBFloat16;
    look();
    forecast.best_is_lean = !forecast.best.empty();
  }
  return forecast;
}

std::vector<std::string> Forecast::flags_for(const plan::Estimate& estimate, bool lean) const {
  const comm::ParallelDims& own = estimate.layout;
  const comm::ParallelDims& before = given.layout;
  std::vector<std::string> flags;
  const auto add = [&](const char* name, const auto& value) {
    flags.insert(flags.end(), {formatted("--{}", name), formatted("{}", value)});
  };
  // A flag is left out only where neither its default nor the given options would differ.
  const auto size = [&](const char* name, int64_t comm::ParallelDims::* member) {
    if (own.*member != 1 || before.*member != 1) add(name, own.*member);
  };
  if (own.world_size > 1 && own.world_size <= hardware.ranks_per_node)
    add("num_processes", own.world_size);
  size("tensor_parallel_size", &comm::ParallelDims::tp);
  size("pipeline_parallel_size", &comm::ParallelDims::pp);
  size("virtual_pipeline_size", &comm::ParallelDims::virtual_stages);
  size("context_parallel_size", &comm::ParallelDims::cp);
  size("expert_parallel_size", &comm::ParallelDims::ep);
  if (own.replicas() > 1) add("zero_stage", own.zero_stage);
  if (own.zero_stage > 0 && (own.zero_shards < own.replicas() ||
                             (before.zero_stage > 0 && before.zero_shards < before.replicas())))
    add("zero_shard_size", own.zero_shards);
  if (own.dp() != before.dp()) {
    const int64_t rows = rows_per_step / own.dp();
    const int64_t batches = rows % accumulation_steps == 0 ? accumulation_steps : 1;
    add("per_device_train_batch_size", rows / batches);
    add("gradient_accumulation_steps", batches);
  }
  if (estimate.overrides.micro_batch_tokens != given.overrides.micro_batch_tokens)
    add("micro_batch_tokens", estimate.overrides.micro_batch_tokens);
  if (estimate.overrides.recompute != given.overrides.recompute) {
    add("memory_mode", "auto");
    add("gradient_checkpointing", "null");
  }
  // What memory_mode lean had chosen must then be named.
  const bool leaves_lean = was_lean && estimate.overrides.recompute != given.overrides.recompute;
  if (lean || (leaves_lean && optimizer.kind == optim::OptimizerOptions::kAdamW8Bit))
    add("optim", "adamw_8bit");
  if (lean || (leaves_lean && optimizer.grad_dtype == at::kBFloat16))
    add("grad_accum_dtype", "bf16");
  return flags;
}

}  // namespace burnish::train
