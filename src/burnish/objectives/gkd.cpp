// Generalised knowledge distillation: the student's next-token distributions are drawn to the
// teacher's, on the data's answers or on ones that either model writes.

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/objectives/method.h"
#include "burnish/objectives/workload.h"
#include "burnish/ops/loss/divergence.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::objectives {
namespace {

struct GkdOptions {
  generate::GenerateOptions writing;
  double on_policy_share = 0.5;
  double beta = 0.5;
  bool teacher_writes = false;
};

plan::Workload demand_under(const GkdOptions& options, const nn::DecoderSpec& model,
                            const data::PromptDataset& data) {
  const double share = options.teacher_writes ? 1 : options.on_policy_share;
  const plan::Workload given = workload_of(model, data, false);
  plan::Workload demand = workload_of(model, data, false, 1, options.writing.max_new_tokens);
  // The mean of the two kinds of update, with the longer document of either.
  demand.work_of = [share, as_given = given.work_of, as_written = demand.work_of](int64_t row) {
    plan::Work work = as_written(row).scaled(share);
    return work += as_given(row).scaled(1 - share);
  };
  demand.generations = share;
  return demand;
}

class Gkd final : public PromptObjective {
 public:
  Gkd(Method& method, const data::PromptDataset& data, GkdOptions options)
      : PromptObjective(method, data, 1),
        teacher_(method.resources().teacher),
        options_(std::move(options)) {
    require(teacher_ != nullptr, "GKD needs a teacher. Set teacher_model_name_or_path.");
    require(teacher_ != &model(), "The teacher is the model that is trained. Load it separately.");
    require(teacher_->device() == model().device(),
            "The teacher is on {}, but the model is on {}. Load both on one.",
            teacher_->device().str(), model().device().str());
    require_generation_support("GKD");
    data.check_model_limits(teacher_->spec().vocab_size, teacher_->spec().learned_positions);
    options_.writing.vocab_limit = std::min(model().spec().vocab_size, teacher_->spec().vocab_size);
  }

  PendingResult forward_backward(const StepInput& update,
                                 const ExecutionOptions& execution) override {
    const double draw =
        Hash().add(options_.writing.seed).add("on policy").add(update.step).uniform();
    const nn::Decoder* writer = options_.teacher_writes ? teacher_ : nullptr;
    if (draw < options_.on_policy_share) writer = &model();
    auto exchanges = groups_at(update.indices);
    std::vector<generate::Completion> written;
    if (writer != nullptr)
      written = sample_completions(*writer, update, true, 1, options_.writing).first;
    for (size_t i = 0; i < written.size(); ++i) {
      // The writer may have more positions than the other model.
      int64_t length = std::ssize(written[i].tokens);
      for (const nn::Decoder* reader : {&model(), teacher_}) {
        const auto& positions = reader->spec().learned_positions;
        if (positions) length = std::min(length, *positions + 1 - std::ssize(exchanges[i].prompt));
      }
      exchanges[i].completions = {std::span(written[i].tokens).first(length)};
    }
    return run(exchanges, {execution, method_.dropout_seed(update)}, true);
  }

  StepResult evaluate(const ExecutionOptions& execution, int64_t /*updates*/) override {
    constexpr int64_t kAtOnce = 256;
    StepResult all{.metrics = {{"loss", 0}}};
    for (const auto& rows : index_chunks(this->size(), kAtOnce)) {
      const StepResult turn = run(groups_at(rows), {execution}, false).get();
      all.metrics[0].second += turn.loss() * static_cast<double>(turn.targets);
      all.tokens += turn.tokens;
      all.targets += turn.targets;
    }
    all.metrics[0].second /= static_cast<double>(all.targets);
    return all;
  }

 private:
  [[nodiscard]] PendingResult run(CompletionGroups exchanges, const ScoringOptions& options,
                                  bool training) const {
    const StepResult counts = result_for(exchanges);
    const double weight = 1 / static_cast<double>(counts.targets);
    const Tensor total = ops::zeros({}, at::TensorOptions(model().device()).dtype(at::kFloat));
    const auto head = [&](const MicroBatch& part, const Tensor& hidden) {
      const ops::NoGrad no_grad;
      data::Batch batch = nn::padded_to(part.batch, 1);
      batch.dropout_keys.clear();
      const ops::LmHeadInput taught{teacher_->forward(batch, batch.targets.hidden_indices),
                                    {teacher_->head().value},
                                    teacher_->spec().final_logit_softcapping,
                                    {teacher_->head_with_adapter().extra.value}};
      ops::DivergenceResult result;
      teacher_->with_head(false, {}, [&] {
        result = ops::linear_divergence(
            {hidden, model().head(), model().spec().final_logit_softcapping,
             model().head_with_adapter().extra},
            taught, options_.beta, training ? weight * options.execution.loss_scale : 0);
      });
      total.add_(result.losses.sum());
      return result.grad;
    };
    run_micro_batches(model(), make_micro_batches(model(), exchanges, options, false),
                      options.execution.forward_options(), training, head);
    return DeviceMetrics(model().mesh().sum_over_reporting_ranks(total) * weight).pending(counts);
  }

  const nn::Decoder* teacher_;
  GkdOptions options_;
};

}  // namespace

Method::Spec gkd_spec(const Fields& fields) {
  GkdOptions options{read_generation_options(fields, 0.9), fields.fraction("lmbda", 0.5),
                     fields.fraction("beta", 0.5), fields.get("seq_kd", false)};
  options.writing.max_new_tokens = fields.size("max_new_tokens", 128);
  return {[options](Method& method, const data::PromptDataset& data) {
            return std::make_unique<Gkd>(method, data, options);
          },
          [options](const nn::DecoderSpec& model, const data::PromptDataset& data) {
            return demand_under(options, model, data);
          }};
}

}  // namespace burnish::objectives
