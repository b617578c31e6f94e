#include "burnish/train/deepspeed.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"

namespace burnish::train {
namespace {

using Names = std::initializer_list<const char*>;

constexpr const char* kOneProcess = "training runs in one process";
constexpr const char* kOwnWay = "Burnish has its own kernels, buffers and logs";

/// A block that changes the result and has no counterpart, and what comes nearest.
struct Unsupported {
  const char* key;
  const char* fix;
};

constexpr const char* kOwnOrder =
    "Sort the data and set train_sampling_strategy to sequential, or mix it with datasets";
constexpr const char* kQuantize = "Use the option qat, load_in_4bit, load_in_8bit or fp8";
constexpr std::array kUnsupported{
    Unsupported{"amp", "Enable bf16 or fp16"},
    Unsupported{"autotuning", "Remove it, and find a layout with `burnish plan`"},
    Unsupported{"compression_training", kQuantize},
    Unsupported{"curriculum_learning", kOwnOrder},
    Unsupported{"data_efficiency", kOwnOrder},
    Unsupported{"eigenvalue", kQuantize},
    Unsupported{"elasticity", "Set train_batch_size, which holds on any number of ranks"},
    Unsupported{"expert_parallel", "Use the option expert_parallel_size"},
    Unsupported{"progressive_layer_drop", "Remove it to train every layer at every step"},
    Unsupported{"quantization", kQuantize},
    Unsupported{"quantize_training", kQuantize},
    Unsupported{"sparse_attention", "Remove it to use the model's own attention"},
    Unsupported{"weight_quantization", kQuantize},
};

/// A feature that is switched off asks for nothing, whatever it is.
bool is_off(const Json& value) {
  return value.is_object() && value.value("enabled", Json()) == false;
}

/// One object of the config, and the path that leads to it.
struct Block {
  Fields fields;
  std::string path;

  [[nodiscard]] Block in(const std::string& key) const {
    return {fields.object(key), path + key + "."};
  }

  /// Nothing where the key is missing or "auto".
  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& key) const {
    if (fields.is_string(key) && fields.get<std::string>(key) == "auto") return std::nullopt;
    return fields.find<T>(key);
  }

  /// Unlike those of Fields, these messages never quote the value: the file may hold credentials.
  [[noreturn]] void fail(const std::string& key, const std::string& problem) const {
    reject("{}: `{}` {}.", fields.source(), key, problem);
  }

  [[nodiscard]] std::optional<size_t> choice(const std::string& key,
                                             const std::vector<std::string>& choices) const {
    const auto text = find<std::string>(key);
    if (!text) return std::nullopt;
    const auto found = std::ranges::find(choices, *text);
    if (found == choices.end()) fail(key, "is not supported. Use one of: " + joined(choices));
    return found - choices.begin();
  }

  void refuse_if_on(const std::string& key, const std::string& fix) const {
    if (fields.has(key) && !is_off(fields.json().at(key)))
      fail(key, "is not supported, and would change the result. " + fix);
  }
};

class Reader {
 public:
  Reader(const Fields& config, const Fields& given) : top_{config, ""}, given_(given) {}

  DeepSpeedSettings read() {
    read_tensor_parallel();
    read_batch();
    copy<double>(top_, "gradient_clipping", "max_grad_norm");
    read_precision();
    read_optimizer(read_scheduler());
    read_zero();
    for (const auto& [key, fix] : kUnsupported) top_.refuse_if_on(key, fix);
    if (top_.choice("gradient_allreduce_op", {"mean", "sum"}) == 1U && ranks() > 1)
      top_.fail("gradient_allreduce_op", "must be mean. Scale learning_rate instead");
    if (top_.find<bool>("dataloader_drop_last") == true)
      set("dataloader_drop_last", true, "dataloader_drop_last");
    if (top_.find<bool>("deterministic_mode") == true)
      set("full_determinism", true, "deterministic_mode");
    pass_over(top_, own_transfers(),
              {"prescale_gradients", "gradient_predivide_factor", "sparse_gradients",
               "disable_allgather", "comms_logger", "timers", "fp32_allreduce", "pipeline",
               "seq_parallel_communication_data_type", "use_data_before_expert_parallelism"});
    pass_over(top_, "the option report_to picks the trackers",
              {"tensorboard", "wandb", "csv_monitor", "comet"});
    pass_over(top_, kOwnWay,
              {"steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state",
               "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "aio",
               "activation_checkpointing", "checkpoint", "compile", "flops_profiler", "log_level",
               "disable_python_gc", "graph_harvesting", "hybrid_engine", "nebula", "datastates",
               "managed_gradient_accumulation", "use_node_local_storage"});
    collect_unknown(top_);
    require(unknown_.empty(),
            "{}: Burnish does not know {}. Check the spelling, or start a key with _ to make it a "
            "comment.",
            top_.fields.source(), joined(unknown_));

    DeepSpeedSettings settings{options_.dump()};
    for (const auto& [why, keys] : idle_) {
      settings.notices.push_back(
          formatted("no effect from {} in {}: {}.", joined(keys), top_.fields.source(), why));
    }
    return settings;
  }

 private:
  /// Refuses a value that differs from a given option's.
  void check(const std::string& option, const Json& value, const std::string& source) const {
    // Unordered, so that objects compare by their contents.
    if (!given_.has(option) || nlohmann::json(given_.json().at(option)) == nlohmann::json(value))
      return;
    reject("{}: `{}` makes {} {}, but the option {} is {}. Make them agree, or leave one out.",
           top_.fields.source(), source, option, value.dump(), option,
           given_.json().at(option).dump());
  }

  void set(const std::string& option, const Json& value, const std::string& source) {
    check(option, value, source);
    options_[option] = value;
  }

  template <class T>
  void copy(const Block& block, const std::string& key, const std::string& option) {
    if (const auto value = block.find<T>(key)) set(option, *value, block.path + key);
  }

  void pass_over(const Block& block, const std::string& why, Names keys) {
    for (const char* key : keys) {
      if (block.fields.has(key)) idle_[why].push_back(block.path + key);
    }
  }

  void collect_unknown(const Block& block) {
    for (const std::string& key : block.fields.keys()) {
      const Json& value = block.fields.json().at(key);
      if (!block.fields.was_accessed(key) && !value.is_null() && !is_off(value))
        unknown_.push_back("`" + block.path + key + "`");
    }
  }

  [[nodiscard]] std::optional<int64_t> settled(const char* option) const {
    return options_.contains(option) ? options_[option].get<int64_t>()
                                     : given_.find<int64_t>(option);
  }

  [[nodiscard]] int64_t ranks() const { return given_.get<int64_t>("ranks", 1); }
  [[nodiscard]] const char* own_transfers() const {
    return ranks() == 1 ? kOneProcess : "Burnish schedules its own transfers";
  }

  void read_tensor_parallel() {
    const Block tensor = top_.in("tensor_parallel");
    if (const auto size = tensor.find<int64_t>("autotp_size"); size > 0)
      set("tensor_parallel_size", *size, "tensor_parallel.autotp_size");
    pass_over(tensor, own_transfers(),
              {"tp_overlap_comm", "tp_grain_size", "partition_config", "preset_model",
               "keep_module_on_host", "vocab_parallel_lm_head", "vocab_parallel_embedding",
               "vocab_parallel_ce_backend"});
    collect_unknown(tensor);
    copy<int64_t>(top_, "sequence_parallel_size", "context_parallel_size");
  }

  void read_batch() {
    constexpr const char* kRows = "per_device_train_batch_size";
    constexpr const char* kSteps = "gradient_accumulation_steps";
    for (const char* key : {"train_batch_size", "train_micro_batch_size_per_gpu", kSteps}) {
      if (top_.find<int64_t>(key)) static_cast<void>(top_.fields.size(key));
    }
    copy<int64_t>(top_, "train_micro_batch_size_per_gpu", kRows);
    copy<int64_t>(top_, kSteps, kSteps);
    const auto whole = top_.find<int64_t>("train_batch_size");
    if (!whole) return;
    int64_t data = ranks();
    for (const char* axis :
         {"tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size"})
      data = std::max<int64_t>(data / std::max<int64_t>(settled(axis).value_or(1), 1), 1);
    const auto share = [&](int64_t factor) {
      return std::max<int64_t>(*whole / data / std::max<int64_t>(factor, 1), 1);
    };
    const int64_t steps = settled(kSteps).value_or(share(settled(kRows).value_or(*whole)));
    const int64_t rows = settled(kRows).value_or(share(steps));
    require(rows == share(steps) && rows * steps * data == *whole,
            "{}: `train_batch_size` is {}, but {} {} x {} {} x {} is not. Change one of them, "
            "or let the file say \"auto\".",
            top_.fields.source(), *whole, kRows, rows, kSteps, steps,
            data == 1 ? "1 process" : formatted("{} data-parallel ranks", data));
    options_[kRows] = rows;
    options_[kSteps] = steps;
  }

  void read_precision() {
    const Block bf16 = top_.in(top_.fields.has("bfloat16") ? "bfloat16" : "bf16");
    const Block fp16 = top_.in("fp16");
    const Block autocast = top_.in("torch_autocast");
    if (autocast.find<bool>("enabled") == true) {
      // DeepSpeed takes it in place of the other two. CUDA's autocast is in fp16 by default.
      const size_t type = autocast
                              .choice("dtype", {"fp16", "bf16", "float16", "bfloat16",
                                                "torch.float16", "torch.bfloat16"})
                              .value_or(0);
      set(type % 2 == 1 ? "bf16" : "fp16", true, "torch_autocast");
    }
    for (const auto& [block, option] : {std::pair{&bf16, "bf16"}, std::pair{&fp16, "fp16"}}) {
      if (block->fields.has("enabled") && !options_.contains(option))
        copy<bool>(*block, "enabled", option);
    }
    pass_over(bf16, "weights and moments stay in fp32, and memory_mode lean saves memory instead",
              {"bf16_master_weights_and_grads", "bf16_optimizer_states"});
    pass_over(bf16, kOwnWay, {"immediate_grad_update", "check_grad_overflow"});
    pass_over(bf16, "bf16 needs no loss scale",
              {"loss_scale", "initial_scale_power", "loss_scale_window", "min_loss_scale",
               "hysteresis", "consecutive_hysteresis", "auto_cast"});
    collect_unknown(bf16);

    if (options_.value("fp16", false)) {
      if (options_.value("bf16", false))
        fp16.fields.fail("enabled", "cannot be true while bf16 is. Keep one");
      check("bf16", false, "fp16.enabled");
    }
    if (options_.value("bf16", false)) check("fp16", false, bf16.path + "enabled");
    if (options_.value("fp16", given_.get("fp16", false))) {
      for (const char* key :
           {"loss_scale", "initial_scale_power", "loss_scale_window", "min_loss_scale"})
        copy<double>(fp16, key, key);
      pass_over(fp16, "an update that overflows is made again at once, and not skipped",
                {"hysteresis", "consecutive_hysteresis"});
      pass_over(fp16, kOwnWay, {"auto_cast", "fp16_master_weights_and_grads", "opt_level"});
      collect_unknown(fp16);
    }

    const Block types = top_.in("data_types");
    if (const auto type = types.choice("grad_accum_dtype", {"fp32", "bf16", "float32", "bfloat16"}))
      set("grad_accum_dtype", *type % 2 == 1 ? "bf16" : "fp32", "data_types.grad_accum_dtype");
    pass_over(types, "master weights and buffers stay in fp32",
              {"param_dtype", "buffer_dtype", "keep_in_fp32_modules"});
    collect_unknown(types);
    constexpr const char* kWire = "communication_data_type";
    const auto wire = top_.choice(
        kWire, {"fp32", "bf16", "fp16", "float32", "bfloat16", "float16", "float", "bfp16"});
    if (ranks() == 1) return pass_over(top_, kOneProcess, {kWire});
    if (wire) set(kWire, std::array{"fp32", "bf16", "fp16"}.at(*wire % 3), kWire);
  }

  /// Returns whether it sets the peak rate, which then overrides the optimizer's.
  bool read_scheduler() {
    const Block scheduler = top_.in("scheduler");
    if (scheduler.fields.keys().empty()) return false;
    const auto type = scheduler.fields.get<std::string>("type");
    const bool is_cosine =
        scheduler.choice("type", {"WarmupCosineLR", "WarmupLR", "WarmupDecayLR"}) == 0U;
    set("lr_scheduler_type", type, "scheduler.type");
    const Block params = scheduler.in("params");
    copy<int64_t>(params, "warmup_num_steps", "warmup_steps");
    if (!params.fields.has("warmup_num_steps") && !given_.has("warmup_steps"))
      options_["warmup_steps"] = 1000;
    if (!is_cosine) copy<double>(params, "warmup_max_lr", "learning_rate");

    Json arguments = Json::object();
    if (const auto shape = params.choice("warmup_type", {"log", "linear"}))
      arguments["warmup_type"] = *shape == 0 ? "log" : "linear";
    for (const char* key :
         {"warmup_min_lr", "warmup_min_ratio", "cos_min_ratio", "total_num_steps"}) {
      if (const auto value = params.find<double>(key)) arguments[key] = *value;
    }
    if (const auto total = params.find<int64_t>("total_num_steps");
        total && given_.get<int64_t>("max_steps", 0) > 0)
      check("max_steps", *total, "scheduler.params.total_num_steps");
    if (!arguments.empty()) set("lr_scheduler_kwargs", arguments, "scheduler.params");
    if (params.find<int64_t>("last_batch_iteration").value_or(-1) != -1)
      params.fields.fail("last_batch_iteration",
                         "is kept by checkpoints. Remove it, and use resume_from_checkpoint");
    collect_unknown(params);
    collect_unknown(scheduler);
    return options_.contains("learning_rate");
  }

  void read_optimizer(bool rate_is_set) {
    const Block optimizer = top_.in("optimizer");
    if (optimizer.fields.keys().empty()) return;
    auto type = optimizer.fields.get<std::string>("type");
    std::ranges::transform(type, type.begin(), [](unsigned char c) { return std::tolower(c); });
    const bool is_muon = type == "muon";
    if (!is_muon && type != "adam" && type != "adamw")
      optimizer.fail("type", "is not supported. Use Adam, AdamW or Muon");
    if (is_muon || given_.get<std::string>("optim", "") == "muon")
      set("optim", is_muon ? "muon" : "adamw_torch", "optimizer.type");

    if (given_.get<std::string>("optim", "").ends_with("8bit"))
      pass_over(optimizer, "optim picks AdamW's 8-bit form", {"type"});

    const Block params = optimizer.in("params");
    if (!rate_is_set) {
      copy<double>(params, "lr", "learning_rate");
    } else if (params.find<double>("lr").value_or(options_["learning_rate"]) !=
               options_["learning_rate"]) {
      pass_over(params, "the scheduler's warmup_max_lr overrides it, as in DeepSpeed", {"lr"});
    }
    copy<double>(params, "eps", "adam_epsilon");
    copy<double>(params, "weight_decay", "weight_decay");
    if (const auto betas = params.find<std::vector<double>>("betas")) {
      if (betas->size() != 2) params.fields.fail("betas", "must hold two numbers");
      set("adam_beta1", betas->front(), "optimizer.params.betas");
      set("adam_beta2", betas->back(), "optimizer.params.betas");
    }
    if (is_muon) {
      // DeepSpeed sizes its steps in Muon's original way.
      const double momentum = params.find<double>("momentum").value_or(0.95);
      set("optim_args", formatted("momentum={},adjust_lr_fn=original", momentum),
          "optimizer.params");
    }
    const bool decays = options_.value("weight_decay", given_.get("weight_decay", 0.0)) > 0;
    if (!params.fields.get("adam_w_mode", true) && type == "adam" && decays)
      params.fields.fail("adam_w_mode",
                         "asks for decay through the gradient, which Burnish lacks. Use AdamW");
    if (!params.fields.get("bias_correction", true))
      params.fields.fail("bias_correction", "is not supported. Remove it");
    params.fields.reject_if_set("amsgrad");
    pass_over(params, kOwnWay, {"torch_adam", "fused"});
    pass_over(optimizer, kOwnWay, {"legacy_fusion"});
    collect_unknown(params);
    collect_unknown(optimizer);
  }

  void read_zero() {
    const Block zero = top_.in("zero_optimization");
    if (const auto stage = zero.find<int64_t>("stage")) {
      if (*stage < 0 || *stage > 3) zero.fields.fail("stage", "must be 0, 1, 2 or 3");
      check("zero_stage", *stage, "zero_optimization.stage");
      if (*stage > 0 && ranks() == 1) pass_over(zero, kOneProcess, {"stage"});
    }
    if (ranks() > 1) {
      const int64_t stage =
          zero.find<int64_t>("stage").value_or(given_.get<int64_t>("zero_stage", 0));
      set("zero_stage", stage, "zero_optimization.stage");
      if (const auto size = zero.find<int64_t>("mics_shard_size"); size > 0)
        set("zero_shard_size", *size, "zero_optimization.mics_shard_size");
    }
    const Block offload = zero.in("offload_optimizer");
    if (const auto place = offload.choice("device", {"none", "cpu", "nvme"})) {
      set("offload_optimizer", std::array{"none", "cpu", "disk"}.at(*place),
          offload.path + "device");
    }
    if (options_.value("offload_optimizer", "") == "disk") {
      copy<std::string>(offload, "nvme_path", "offload_folder");
    } else {
      pass_over(offload, "the device is not nvme", {"nvme_path"});
    }
    if (zero.fields.get("cpu_offload", false))
      set("offload_optimizer", "cpu", zero.path + "cpu_offload");
    pass_over(zero, "the weights stay on the device",
              {"offload_param", "cpu_offload_param", "cpu_offload_params"});
    pass_over(offload, kOwnWay,
              {"pin_memory", "buffer_count", "fast_init", "ratio", "pipeline_read",
               "pipeline_write", "super_offload", "cpuadam_cores_perc"});
    collect_unknown(offload);
    zero.refuse_if_on("zenflow",
                      "Remove it: offload_optimizer alone updates every weight at every step");
    // The rest tunes how ranks talk, and DeepSpeed keeps adding to it.
    for (const std::string& key : zero.fields.keys()) {
      if (!zero.fields.was_accessed(key)) pass_over(zero, own_transfers(), {key.c_str()});
    }
  }

  Block top_;
  const Fields& given_;
  Json options_ = Json::object();
  std::vector<std::string> unknown_;
  std::map<std::string, std::vector<std::string>> idle_;  // keys, by why they have no effect
};

}  // namespace

DeepSpeedSettings read_deepspeed(const Fields& config, const Fields& given) {
  return Reader(config, given).read();
}

}  // namespace burnish::train
