#include "burnish/train/forecast.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/objectives/demands.h"
#include "burnish/objectives/method.h"
#include "burnish/train/checkpoint_tensors.h"
#include "burnish/train/trainer.h"

namespace burnish::train {
namespace {

constexpr size_t kAlternatives = 5;

/// One row that stands for all.
class StandIn {
 public:
  StandIn(const Proposal& run, std::vector<std::string>& assumptions) {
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
    data::PromptExamples examples{.answers = answers, .places = {0}};
    for (int32_t run_of_tokens = 0; run_of_tokens <= answers; ++run_of_tokens) {
      examples.tokens.insert(examples.tokens.end(), answers > 0 ? tokens / 2 : tokens,
                             run_of_tokens);
      examples.offsets.push_back(std::ssize(examples.tokens));
    }
    prompts.emplace(std::move(examples));
  }

  std::optional<data::Dataset> dataset;
  std::optional<data::Prompts> prompts;
};

plan::Demand demand_in(const Proposal& run, const data::Dataset* dataset,
                       const data::Prompts* prompts) {
  const nn::DecoderSpec& spec = run.model->decoder().spec();
  if (prompts != nullptr)
    return objectives::Method::demand(run.method, run.method_options, spec, *prompts);
  plan::Demand demand = objectives::demand_of(spec, *dataset);
  demand.predicts = run.options.ahead_weight > 0;
  return demand;
}

plan::Load load_of(const Proposal& run, Forecast& forecast) {
  const TrainOptions& options = run.options;
  data::SamplerOptions order = options.sampler;
  order.batch_size *= run.layout.data();
  forecast.rows_a_step = order.batch_size * order.batches_per_update;
  forecast.batches_a_step = order.batches_per_update;
  std::optional<StandIn> stand_in;
  const bool has_data = run.dataset != nullptr || run.prompts != nullptr;
  if (!has_data) stand_in.emplace(run, forecast.assumptions);
  plan::Demand demand = has_data ? demand_in(run, run.dataset, run.prompts)
                                 : demand_in(run, stand_in->dataset ? &*stand_in->dataset : nullptr,
                                             stand_in->prompts ? &*stand_in->prompts : nullptr);
  if (demand.order) order = demand.order(order);
  if (!has_data) {
    demand.rows = order.batch_size * order.batches_per_update;
    demand.longest_example = {};
    demand.row = [work = demand.row(0)](int64_t) { return work; };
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
  plan::Load load =
      plan::Load::of(std::move(demand), sampler, has_data ? forecast.steps.value_or(1) : 1);
  if (!has_data) load.distinct_steps = static_cast<double>(forecast.steps.value_or(0));
  load.demand.row = nullptr;
  return load;
}

plan::Job job_of(const Proposal& run, Forecast& forecast) {
  const auto inventory = [](const models::Model* model) {
    return model != nullptr ? std::optional(plan::Inventory::of(model->decoder())) : std::nullopt;
  };
  const nn::Decoder& model = run.model->decoder();
  const plan::Hardware& hardware = run.hardware;
  // A GPU has no fused attention in fp32, and none of its own for the rarer mixers.
  const plan::Twins twins = hardware.is_measured
                                ? plan::Twins::on(hardware.device, run.type, model.spec())
                                : plan::Twins{false, run.type == at::kFloat, true, true, false};
  if (hardware.memory_bytes > 0) forecast.limit_bytes = hardware.memory_bytes;
  if (const auto most = run.options.max_memory_bytes)
    forecast.limit_bytes = std::min<double>(*most, forecast.limit_bytes.value_or(INFINITY));
  return {plan::Inventory::of(model),
          load_of(run, forecast),
          hardware.device,
          run.type,
          twins,
          run.options.optimizer,
          run.options.fp8.active(),
          inventory(run.teacher),
          inventory(run.rewarder),
          inventory(run.reference),
          run.program_bytes,
          forecast.limit_bytes};
}

}  // namespace

Forecast Forecast::of(const Proposal& run) {
  Forecast forecast{run.hardware};
  plan::Job job = job_of(run, forecast);
  const auto accepts = [&](const comm::Layout& layout) {
    for (const models::Model* model : {run.model, run.teacher, run.reference}) {
      if (model != nullptr) model->require_layout(layout);
    }
    optim::require_layout(job.optimizer, layout);
    if (job.load.demand.completions > 0) generate::require_layout(layout, run.method);
  };
  nn::require_trained_layout(job.model.spec, run.layout);
  accepts(run.layout);
  const TrainOptions& options = run.options;
  forecast.was_lean = options.memory_mode == MemoryMode::kLean;
  forecast.optimizer = options.optimizer;
  forecast.parameters = job.model.parameters();
  forecast.trained = job.model.trained();
  forecast.tokens_a_step = job.load.mean().tokens;
  const double saved = job.model.is_adapted() ? forecast.trained : forecast.parameters;
  forecast.model_bytes = saved * c10::elementSize(options.save_type);
  forecast.checkpoint_bytes = train::checkpoint_bytes(options, saved, forecast.trained);

  const plan::Arrangement given(job, run.layout);
  const plan::Wish wish{options.micro_batch_tokens, options.gradient_checkpointing};
  forecast.given = plan::Estimate::of(given, wish, run.hardware);
  if (!forecast.given.fits)
    forecast.shortage = plan::explain_shortage(given, wish, forecast.given.memory);
  const auto look = [&] {
    forecast.best =
        plan::search(job, run.hardware, run.layout, forecast.rows_a_step, accepts, kAlternatives);
  };
  look();
  if (forecast.best.empty() && job.optimizer.kind != optim::OptimizerOptions::kMuon) {
    job.optimizer.kind = optim::OptimizerOptions::kAdamW8Bit;
    job.optimizer.grad_type = at::kBFloat16;
    look();
    forecast.best_is_lean = !forecast.best.empty();
  }
  return forecast;
}

std::vector<std::string> Forecast::flags_for(const plan::Estimate& estimate, bool lean) const {
  const comm::Layout& own = estimate.layout;
  const comm::Layout& before = given.layout;
  std::vector<std::string> flags;
  const auto add = [&](const char* name, const auto& value) {
    flags.insert(flags.end(), {formatted("--{}", name), formatted("{}", value)});
  };
  // A flag is left out only where neither its default nor the given options would differ.
  const auto size = [&](const char* name, int64_t comm::Layout::* member) {
    if (own.*member != 1 || before.*member != 1) add(name, own.*member);
  };
  if (own.ranks > 1 && own.ranks <= hardware.ranks_a_node) add("num_processes", own.ranks);
  size("tensor_parallel_size", &comm::Layout::tensor);
  size("pipeline_parallel_size", &comm::Layout::pipeline);
  size("virtual_pipeline_size", &comm::Layout::chunks);
  size("context_parallel_size", &comm::Layout::context);
  size("expert_parallel_size", &comm::Layout::expert);
  if (own.replicas() > 1) add("zero_stage", own.zero_stage);
  if (own.zero_stage > 0 &&
      (own.shards < own.replicas() || (before.zero_stage > 0 && before.shards < before.replicas())))
    add("zero_shard_size", own.shards);
  if (own.data() != before.data()) {
    const int64_t rows = rows_a_step / own.data();
    const int64_t batches = rows % batches_a_step == 0 ? batches_a_step : 1;
    add("per_device_train_batch_size", rows / batches);
    add("gradient_accumulation_steps", batches);
  }
  if (estimate.wish.micro_batch_tokens != given.wish.micro_batch_tokens)
    add("micro_batch_tokens", estimate.wish.micro_batch_tokens);
  if (estimate.wish.recompute != given.wish.recompute) {
    add("memory_mode", "auto");
    add("gradient_checkpointing", "null");
  }
  // What memory_mode lean had chosen must then be named.
  const bool leaves_lean = was_lean && estimate.wish.recompute != given.wish.recompute;
  if (lean || (leaves_lean && optimizer.kind == optim::OptimizerOptions::kAdamW8Bit))
    add("optim", "adamw_8bit");
  if (lean || (leaves_lean && optimizer.grad_type == at::kBFloat16))
    add("grad_accum_dtype", "bf16");
  return flags;
}

}  // namespace burnish::train
