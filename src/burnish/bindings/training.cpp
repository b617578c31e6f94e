#include "burnish/bindings/training.h"

#include <numeric>

#include "burnish/models/io/model_folder.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/objectives/sft.h"
#include "burnish/store/folder_lock.h"
#include "burnish/train/deepspeed.h"
#include "burnish/train/event_file.h"
#include "burnish/train/monitor/metrics_log.h"

namespace burnish::bindings {

using py::literals::operator""_a;

namespace {

using data::Dataset;
using models::Model;
using objectives::Sft;

int64_t budget_for(const Model& model, int64_t given) {
  require(given >= 0, "micro_batch_tokens is {}, but must not be negative.", given);
  return given > 0 ? given : model.decoder().micro_batch_tokens();
}

std::unique_ptr<objectives::Objective> sft_over(const Model& model, const py::object& data,
                                                const ops::CrossEntropyOptions& loss = {}) {
  return EvalData<Dataset>(data).objective(
      [&](const Dataset& rows) { return std::make_unique<Sft>(model.decoder(), rows, loss); });
}

py::dict evaluate(const Model& model, const py::object& data, int64_t micro_batch_tokens) {
  const auto objective = sft_over(model, data);
  require(objective != nullptr, "There is no evaluation data. Give some.");
  return evaluation_of(model, *objective, micro_batch_tokens);
}

py::tuple gradients(Model& model, const Dataset& data, const std::string& options_json) {
  const auto options = train::TrainOptions::from_json(options_json);
  Sft objective(model.decoder(), data, options.loss, options.mtp_loss_weight);
  const auto [outcome, grads] = gradients_of(model, objective, options);
  return py::make_tuple(outcome.loss(), grads);
}

std::vector<double> learning_rates(const std::string& options, int64_t total_steps) {
  const auto schedule =
      optim::make_lr_schedule(train::TrainOptions::from_json(options).schedule, total_steps);
  std::vector<double> rates;
  rates.reserve(total_steps);
  for (int64_t update = 0; update < total_steps; ++update) rates.push_back(schedule(update));
  return rates;
}

std::pair<std::string, std::vector<std::string>> read_deepspeed(const std::string& config,
                                                                const std::string& place,
                                                                const std::string& given) {
  auto [options, notices] =
      train::read_deepspeed(Fields::parse(config, place), Fields::parse(given, "Options"));
  return {options, notices};
}

std::unique_ptr<BoundTrainer> make_trainer(Model& model, const Dataset& data,
                                           const py::object& held_out,
                                           const std::string& options_json,
                                           const store::Files& files) {
  const auto options = train::TrainOptions::from_json(options_json);
  return std::make_unique<BoundTrainer>(
      model, std::make_unique<Sft>(model.decoder(), data, options.loss, options.mtp_loss_weight),
      sft_over(model, held_out, options.loss), options, files);
}

void add_best(const std::optional<train::BestCheckpoint>& best, py::dict& dict) {
  if (!best) return;
  dict["best_metric"] = best->value;
  dict["best_global_step"] = best->step;
  dict["best_model_checkpoint"] = py::str(py::cast(best->folder));
}

py::dict state_of(const train::Trainer& trainer, const train::TrainerState& progress) {
  py::dict state("global_step"_a = progress.step, "epoch"_a = trainer.epochs_after(progress.step),
                 "num_input_tokens_seen"_a = progress.tokens);
  add_best(progress.best, state);
  return state;
}

void add_steering(const train::Trainer& trainer, train::Callbacks& callbacks,
                  const py::object& on_start, const py::object& steer, const py::object& on_save) {
  if (!on_start.is_none()) {
    callbacks.on_start = [&](const train::TrainerState& progress) {
      const py::gil_scoped_acquire acquire;
      on_start(state_of(trainer, progress));
    };
  }
  if (!steer.is_none()) {
    callbacks.on_event = [&](train::TrainerEvent moment, const train::TrainerState& progress,
                             train::TrainerControl& d) {
      const py::gil_scoped_acquire acquire;
      const char* name = moment == train::TrainerEvent::kStepEnd         ? "updated"
                         : moment == train::TrainerEvent::kStepBegin     ? "beginning"
                         : moment == train::TrainerEvent::kStepFinalized ? "settled"
                                                                         : "between";
      std::tie(d.should_log, d.should_evaluate, d.should_save, d.should_training_stop) =
          steer(name, state_of(trainer, progress),
                py::make_tuple(d.should_log, d.should_evaluate, d.should_save,
                               d.should_training_stop))
              .cast<std::tuple<bool, bool, bool, bool>>();
    };
  }
  if (!on_save.is_none()) {
    callbacks.on_save = [&](const store::Path& folder) {
      const py::gil_scoped_acquire acquire;
      on_save(folder);
    };
  }
}

}  // namespace

py::dict to_dict(const objectives::Metrics& metrics) {
  py::dict dict;
  for (const auto& [name, value] : metrics) {
    dict[name.c_str()] =
        train::is_integer_metric(name) ? py::cast(static_cast<int64_t>(value)) : py::cast(value);
  }
  return dict;
}

py::dict evaluation_of(const Model& model, objectives::Objective& objective,
                       int64_t micro_batch_tokens) {
  objectives::StepResult outcome;
  {
    const py::gil_scoped_release release;
    const objectives::ExecutionOptions execution{budget_for(model, micro_batch_tokens)};
    const nn::VisionModel::PrefetchScope session(model.decoder().vision());
    objective.prepare({.execution = execution});
    outcome = objective.evaluate(execution, 0);
  }
  outcome.metrics.emplace_back("supervised_tokens", outcome.targets);
  outcome.metrics.emplace_back("num_tokens", outcome.tokens);
  return to_dict(outcome.metrics);
}

std::pair<objectives::StepResult, py::dict> gradients_of(Model& model,
                                                         objectives::Objective& objective,
                                                         const train::TrainOptions& options) {
  const nn::GradientScope scope(model.decoder().parameters(), options.optimizer.grad_dtype);
  std::vector<int64_t> rows(objective.size());
  std::iota(rows.begin(), rows.end(), 0);
  objectives::StepResult outcome;
  {
    const py::gil_scoped_release release;
    const objectives::ExecutionOptions execution{budget_for(model, options.micro_batch_tokens),
                                                 options.gradient_checkpointing == true
                                                     ? nn::Recompute::all(model.decoder().spec())
                                                     : nn::Recompute{},
                                                 options.fp8};
    model.decoder().parameters().reseed(options.seed);
    objective.prepare({1, [&](int64_t) { return std::span<const int64_t>(rows); }, execution});
    outcome = train::MoeBalancer(model.decoder(), options.router_balancing)
                  .forward_backward(objective, {0, rows, train::step_dropout_seed(options.seed, 0)},
                                    execution)
                  .get();
  }
  py::dict grads;
  for (const nn::FlatBuffer* group : model.decoder().parameters().trainable()) {
    for (const auto& [name, grad] : models::gather_gradients(*group))
      grads[name.c_str()] = to_python(grad);
  }
  return {outcome, grads};
}

py::dict BoundTrainer::plan() const {
  const train::MemoryPlan& plan = trainer_.plan();
  return py::dict("total_steps"_a = trainer_.total_steps(),
                  "micro_batch_tokens"_a = plan.execution.micro_batch_tokens,
                  "gradient_checkpointing"_a = plan.execution.recompute.any(),
                  "recomputed_mlps"_a = plan.execution.recompute.mlps,
                  "recomputed_layers"_a = plan.execution.recompute.layers,
                  "recomputed_tower_layers"_a = plan.execution.recompute.vision_layers,
                  "peak_memory_bytes"_a = plan.peak_bytes);
}

py::dict BoundTrainer::train(const py::object& on_step, const py::object& on_log,
                             const py::object& on_notice, const py::object& wants_stop,
                             const py::object& on_start, const py::object& steer,
                             const py::object& on_save, const py::object& on_warning) {
  train::Callbacks callbacks;
  add_steering(trainer_, callbacks, on_start, steer, on_save);
  callbacks.on_step = [&](const train::StepReport& r) {
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    return on_step.is_none() ||
           !on_step(py::dict("step"_a = r.step, "total_steps"_a = r.total_steps, "loss"_a = r.loss,
                             "tokens"_a = r.tokens, "seconds"_a = r.seconds,
                             "peak_memory_bytes"_a = r.peak_memory_bytes,
                             "saving_seconds"_a = r.saving_seconds, "epoch"_a = r.epoch))
                .is(py::bool_(false));
  };
  callbacks.on_log = [&](const objectives::Metrics& line) {
    const py::gil_scoped_acquire acquire;
    if (!on_log.is_none()) on_log(to_dict(line));
  };
  callbacks.on_notice = [&](const std::string& text) {
    const py::gil_scoped_acquire acquire;
    if (!on_notice.is_none()) on_notice(text);
  };
  if (!on_warning.is_none()) {
    callbacks.on_warning = [&](const std::string& text) {
      const py::gil_scoped_acquire acquire;
      on_warning(text);
    };
  }
  callbacks.wants_stop = [&] {
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    return !wants_stop.is_none() && static_cast<bool>(py::bool_(wants_stop()));
  };
  train::TrainResult result;
  {
    const py::gil_scoped_release release;
    result = trainer_.train(callbacks);
  }
  py::dict summary("global_step"_a = result.steps, "train_loss"_a = result.mean_loss,
                   "train_runtime"_a = result.seconds, "num_tokens"_a = result.tokens,
                   "finished"_a = result.finished);
  add_best(result.best, summary);
  return summary;
}

void bind_training(py::module_& module) {
  py::class_<train::EventFile>(module, "EventFile")
      .def(py::init<const store::Path&, int64_t>(), "folder"_a, "first_step"_a)
      .def("write", &train::EventFile::write, "step"_a, "scalars"_a);
  py::class_<BoundTrainer> trainer(module, "Trainer");
  trainer
      .def(py::init(&make_trainer), "model"_a, "train"_a, "evaluation"_a, "options_json"_a,
           "files"_a = store::Files{}, py::keep_alive<1, 2>(), py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def_property_readonly("plan", &BoundTrainer::plan)
      .def("train", &BoundTrainer::train, "on_step"_a = py::none(), "on_log"_a = py::none(),
           "on_notice"_a = py::none(), "wants_stop"_a = py::none(), "on_start"_a = py::none(),
           "on_event"_a = py::none(), "on_save"_a = py::none(), "on_warning"_a = py::none());
  bind_methods(module, trainer);
  module.def("check_output_dir", train::check_output_dir, "folder"_a, "overwrite"_a, "resume"_a);
  py::class_<store::FolderLock>(module, "FolderLock")
      .def(py::init<const store::Path&>(), "folder"_a)
      .def("release", &store::FolderLock::release);
  module.def(
      "replaced_files",
      [](const store::Path& folder, const store::Files& files, bool is_adapter, bool keeps_base) {
        auto [same_kind, others] = models::replaced_files(folder, files, is_adapter, keeps_base);
        return std::pair(same_kind, others);
      },
      "folder"_a, "files"_a, "is_adapter"_a, "keeps_base"_a);
  module.def("checkpoints_in", train::checkpoints_in, "folder"_a);
  module.def("evaluate", evaluate, "model"_a, "data"_a, "micro_batch_tokens"_a = 0);
  module.def("gradients", gradients, "model"_a, "data"_a, "options_json"_a);
  module.def("read_deepspeed", read_deepspeed, "config_json"_a, "place"_a, "given_json"_a);
  module.def("learning_rates", learning_rates, "options_json"_a, "total_steps"_a);
}

}  // namespace burnish::bindings
