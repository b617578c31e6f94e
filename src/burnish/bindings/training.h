#pragma once

#include "burnish/bindings/bindings.h"
#include "burnish/core/error.h"
#include "burnish/data/dataset.h"
#include "burnish/objectives/per_source_evaluation.h"
#include "burnish/train/trainer.h"

/// What the bindings of all training methods share.
namespace burnish::bindings {

py::dict to_dict(const objectives::Metrics& metrics);

/// Evaluation data, which Python passes as None, one dataset, or a dict of them.
template <class Data>
class EvalData {
 public:
  explicit EvalData(const py::object& given) {
    if (py::isinstance<py::dict>(given)) {
      for (const auto& [name, data] : given.cast<py::dict>())
        sources_.emplace_back(py::str(name), py::reinterpret_borrow<py::object>(data));
    } else if (!given.is_none()) {
      sources_.emplace_back("", given);
    }
  }

  /// It refers to the data, and is null if there is none.
  [[nodiscard]] std::unique_ptr<objectives::Objective> objective(
      const std::function<std::unique_ptr<objectives::Objective>(const Data&)>& make_objective)
      const {
    using objectives::PerSourceEvaluation;
    PerSourceEvaluation::Sources sources;
    for (const auto& [name, data] : sources_)
      sources.emplace_back(name, make_objective(data.template cast<const Data&>()));
    return PerSourceEvaluation::create(std::move(sources), std::is_same_v<Data, data::Dataset>
                                                               ? PerSourceEvaluation::kByTargets
                                                               : PerSourceEvaluation::kByExamples);
  }

 private:
  std::vector<std::pair<std::string, py::object>> sources_;
};

py::dict evaluation_of(const models::Model& model, objectives::Objective& objective,
                       int64_t micro_batch_tokens);
/// The result and the gradients, by tensor name, of one batch that holds all of the data.
std::pair<objectives::StepResult, py::dict> gradients_of(models::Model& model,
                                                         objectives::Objective& objective,
                                                         const train::TrainOptions& options);

/// A trainer together with the objectives that it refers to.
class BoundTrainer {
 public:
  BoundTrainer(models::Model& model, std::unique_ptr<objectives::Objective> objective,
               std::unique_ptr<objectives::Objective> evaluation,
               const train::TrainOptions& options, const store::Files& files)
      : objective_(std::move(objective)),
        evaluation_(std::move(evaluation)),
        trainer_(model, *objective_, evaluation_.get(), options, files) {}

  [[nodiscard]] py::dict plan() const;
  py::dict train(const py::object& on_step, const py::object& on_log, const py::object& on_notice,
                 const py::object& wants_stop, const py::object& on_start,
                 const py::object& on_event, const py::object& on_save,
                 const py::object& on_warning);

 private:
  std::unique_ptr<objectives::Objective> objective_;
  std::unique_ptr<objectives::Objective> evaluation_;
  train::Trainer trainer_;
};

void bind_methods(py::module_& module, py::class_<BoundTrainer>& trainer);

}  // namespace burnish::bindings
