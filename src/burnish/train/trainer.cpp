#include "burnish/train/trainer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "burnish/comm/watchdog.h"
#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/core/hash.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/store/folder_lock.h"
#include "burnish/train/checkpoint/compatibility.h"
#include "burnish/train/loop.h"
#include "burnish/train/rank_checks.h"

namespace burnish::train {
namespace {

void check_output(const TrainOptions& options) {
  const auto& checkpoint = options.resume_from_checkpoint;
  require(
      !checkpoint || options.resumes_latest() || std::filesystem::is_directory(*checkpoint),
      "resume_from_checkpoint: {} is not a folder. Name a checkpoint, or use true for the newest.",
      checkpoint.value_or(""));
  check_output_dir(options.output_dir, options.overwrite_output_dir, options.resumes_in_place());
}

int64_t batch_ranks(const TrainOptions& options, const models::Model& model) {
  return options.batch_ranks.value_or(model.decoder().mesh().data.size());
}

data::SamplerOptions order_for(const plan::Workload& demand, data::SamplerOptions order,
                               int64_t ranks) {
  order.batch_size *= ranks;
  return demand.order ? demand.order(order) : order;
}

}  // namespace

int64_t count_steps(const TrainOptions& options, const data::Sampler& sampler) {
  if (options.max_steps > 0) return options.max_steps;
  return std::llround(
      std::ceil(options.num_train_epochs * static_cast<double>(sampler.steps_per_epoch())));
}

uint64_t step_dropout_seed(uint64_t seed, int64_t update) {
  return Hash().add(seed).add(update).value();
}

Trainer::Trainer(models::Model& model, objectives::Objective& objective,
                 objectives::Objective* evaluation, TrainOptions options, store::Files files)
    : model_(model),
      objective_(objective),
      evaluation_(evaluation),
      options_(std::move(options)),
      balancing_(model.decoder(), options_.router_balancing),
      files_(std::move(files)),
      workload_(objective.workload()),
      sampler_options_(order_for(workload_, options_.sampler, batch_ranks(options_, model))),
      sampler_(objective.size(), sampler_options_),
      total_steps_(count_steps(options_, sampler_)),
      schedule_(optim::make_lr_schedule(options_.schedule, total_steps_)) {
  require(evaluation != nullptr ||
              (options_.eval_interval.strategy == StepInterval::kNever && !options_.eval_on_start),
          "eval_strategy or eval_on_start is set, but there is no evaluation data. Give some, or "
          "unset it.");
  model.decoder().mesh().world.run_on_rank_zero("checking output_dir",
                                                [&] { check_output(options_); });
  require(!options_.fp8.active() || model.decoder().dtype() != at::kHalf,
          "fp8 needs the range of bf16 or fp32 around it. Leave out fp16.");
  nn::require_trained_layout(model.decoder().spec(), model.decoder().mesh().dims);
  model.decoder().parameters().require_trainable();
  require(!options_.fp8.active() ||
              !(model.decoder().parameters().quant_format || model.decoder().fake_quant().active()),
          "fp8 needs weights in floats. Leave it out, or leave out quantisation.");
  require(options_.optimizer.loraplus_lr_ratio == 1 || model.has_adapter(),
          "loraplus_lr_ratio needs an adapter. Set use_peft, or leave it out.");
  require(objective.max_patches() > 0 || !model.frozen().language,
          "The language model is frozen and no row has a picture, so nothing would train. Give "
          "rows with pictures, or leave out freeze_language_model.");
  make_plan();
}

void Trainer::make_plan() {
  nn::Decoder& model = model_.decoder();
  const int64_t local_ranks = model.mesh().dims.local_world_size;
  ops::MemoryUsage memory = ops::memory_usage_per_rank(model.device(), local_ranks);
  if (const auto most = options_.max_memory_bytes)
    memory.limit_bytes = std::min(*most, memory.limit_bytes.value_or(*most));
  if (evaluation_ != nullptr) workload_.longest_eval_example = evaluation_->longest_example();
  plan_ = plan_memory(model, {plan::WorkloadStats::of(workload_, sampler_, total_steps_),
                              {options_.micro_batch_tokens, options_.gradient_checkpointing},
                              options_.optimizer,
                              memory.used_bytes,
                              memory.limit_bytes});
  plan_.execution.fp8 = options_.fp8;

  int64_t free = memory.limit_bytes.value_or(0) - plan_.peak_bytes;
  if (!model.device().is_cpu()) {
    const ops::MemoryUsage host = ops::memory_usage_per_rank(at::kCPU, local_ranks);
    const int64_t room = host.limit_bytes.value_or(0) - host.used_bytes;
    const int64_t state = options_.optimizer.offload.target == optim::Offload::kHost
                              ? std::llround(plan_.parts.offloaded)
                              : 0;
    require(state <= room,
            "The optimizer's state takes {}, but the host has {}. Set "
            "offload_optimizer to disk, or optim to adamw_8bit.",
            format_bytes(static_cast<double>(state)), format_bytes(static_cast<double>(room)));
    free = room - state;
  }
  spare_bytes_ = options_.memory_mode == MemoryMode::kLean ? 0 : std::max<int64_t>(free / 4, 0);
}

RunSignature Trainer::signature() const {
  const auto text = [](const auto& value) { return formatted("{}", value); };
  const optim::OptimizerOptions& adamw = options_.optimizer;
  const bool is_muon = adamw.kind == optim::OptimizerOptions::kMuon;
  RunSignature identity{
      .strict = {{"the optimizer", is_muon ? "Muon" : "AdamW"},
                 {"the method", model_.has_adapter() ? "LoRA" : "full training"}},
      .advisory = {{"the number of steps", text(total_steps_)},
                   {"learning_rate", text(options_.schedule.learning_rate)},
                   {"lr_scheduler_type", options_.schedule.type},
                   {"lr_scheduler_kwargs", options_.schedule.kwargs},
                   {"warmup_steps", text(options_.schedule.warmup_steps)},
                   {"weight_decay", text(adamw.weight_decay)},
                   {"max_grad_norm", text(adamw.max_grad_norm)},
                   {"adam_beta1", text(adamw.beta1)},
                   {"adam_beta2", text(adamw.beta2)},
                   {"adam_epsilon", text(adamw.eps)},
                   {"the moments' type",
                    adamw.kind == optim::OptimizerOptions::kAdamW8Bit ? "8-bit" : "fp32"},
                   {"grad_accum_dtype", models::dtype_name(adamw.grad_dtype)},
                   {"fp8", std::string(ops::Fp8::kNames.at(options_.fp8.format))},
                   {"fp8_recipe", options_.fp8.blockwise ? "blockwise" : "tensorwise"},
                   {"seed", text(options_.seed)},
                   {"the compute type", models::dtype_name(model_.decoder().dtype())}}};
  identity.strict.merge(
      data_settings(objective_.fingerprint(), sampler_options_, sampler_.steps_per_epoch()));
  identity.strict.merge(base_settings(model_));
  if (const optim::MuonOptions& muon = adamw.muon; is_muon) {
    identity.advisory["optim_args"] =
        formatted("momentum={},nesterov={},ns_steps={},adjust_lr_fn={}", muon.momentum,
                  muon.nesterov, muon.ns_steps, muon.match_adamw ? "match_rms_adamw" : "original");
  }
  identity.advisory["batch_ranks"] = text(batch_ranks(options_, model_));
  identity.advisory["a rank's rows in an update"] =
      text(options_.sampler.batch_size * options_.sampler.batches_per_step);
  if (const auto& lora = model_.lora()) {
    if (adamw.loraplus_lr_ratio != 1)
      identity.advisory["loraplus_lr_ratio"] = text(adamw.loraplus_lr_ratio);
    identity.strict["LoRA's scale"] = model_.lora_scales();
    identity.advisory["lora_dropout"] = text(lora->dropout);
  }
  if (const ops::FakeQuant& rounding = model_.decoder().fake_quant(); rounding.active()) {
    identity.advisory["qat"] =
        formatted("int{} in groups of {}{}", rounding.bits, rounding.group_size,
                  rounding.activations ? " with int8 activations" : "");
  }
  if (model_.decoder().vision() != nullptr && !model_.has_adapter())
    identity.strict["what is frozen"] = model_.frozen().to_string();
  if (objective_.max_patches() > 0)
    identity.advisory["processor_kwargs"] = options_.processor_kwargs;
  balancing_.add_to_signature(identity);
  objective_.add_to_signature(identity);
  return identity;
}

TrainResult Trainer::train(const Callbacks& callbacks) {
  const comm::Mesh& mesh = model_.decoder().mesh();
  std::optional<store::FolderLock> lock;
  mesh.world.run_on_rank_zero("starting to train", [&] {
    lock.emplace(options_.output_dir);
    check_output(options_);
  });
  const comm::Watchdog::ActiveScope at_work;
  require_shared_folder(mesh, options_.output_dir);
  return Loop(*this, callbacks).to_end();
}

}  // namespace burnish::train
