// Generalised knowledge distillation: the student's next-token distributions are drawn to the
// teacher's, on the data's answers or on ones that either model writes.

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/nn/token_split.h"
#include "burnish/objectives/demands.h"
#include "burnish/objectives/method.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/divergence.h"

namespace burnish::objectives {
namespace {

struct GkdOptions {
  generate::GenerateOptions writing;
  double on_policy_share = 0.5;
  double beta = 0.5;
  bool teacher_writes = false;
};

plan::Demand demand_under(const GkdOptions& options, const nn::DecoderSpec& model,
                          const data::Prompts& data) {
  const double share = options.teacher_writes ? 1 : options.on_policy_share;
  const plan::Demand given = demand_of(model, data, false);
  plan::Demand demand = demand_of(model, data, false, 1, options.writing.max_new_tokens);
  // The mean of the two kinds of update, with the longer document of either.
  demand.row = [share, as_given = given.row, as_written = demand.row](int64_t row) {
    plan::Work work = as_written(row).times(share);
    return work += as_given(row).times(1 - share);
  };
  demand.generations = share;
  return demand;
}

class Gkd final : public PromptObjective {
 public:
  Gkd(Method& method, const data::Prompts& data, GkdOptions options)
      : PromptObjective(method, data, 1),
        teacher_(method.parts().teacher),
        options_(std::move(options)) {
    require(teacher_ != nullptr, "GKD needs a teacher. Set teacher_model_name_or_path.");
    require(teacher_ != &model(), "The teacher is the model that is trained. Load it separately.");
    require(teacher_->device() == model().device(),
            "The teacher is on {}, but the model is on {}. Load both on one.",
            teacher_->device().str(), model().device().str());
    require_whole_passes("GKD");
    data.require_fit(teacher_->spec().vocab_size, teacher_->spec().learned_positions);
    options_.writing.vocabulary = std::min(model().spec().vocab_size, teacher_->spec().vocab_size);
  }

  Pending accumulate(const Update& update, const Execution& execution) override {
    const double draw =
        Hash().add(options_.writing.seed).add("on policy").add(update.number).uniform();
    const nn::Decoder* writer = options_.teacher_writes ? teacher_ : nullptr;
    if (draw < options_.on_policy_share) writer = &model();
    auto exchanges = exchanges_of(update.rows);
    std::vector<generate::Completion> written;
    if (writer != nullptr) written = write(*writer, update, true, 1, options_.writing).first;
    for (size_t i = 0; i < written.size(); ++i) {
      // The writer may have more positions than the other model.
      int64_t length = std::ssize(written[i].tokens);
      for (const nn::Decoder* reader : {&model(), teacher_}) {
        const auto& positions = reader->spec().learned_positions;
        if (positions) length = std::min(length, *positions + 1 - std::ssize(exchanges[i].prompt));
      }
      exchanges[i].answers = {std::span(written[i].tokens).first(length)};
    }
    return run(exchanges, {execution, method_.noise(update)}, true);
  }

  Outcome evaluate(const Execution& execution, int64_t /*updates*/) override {
    constexpr int64_t kAtOnce = 256;
    Outcome all{.metrics = {{"loss", 0}}};
    for (const auto& rows : turns_of(this->rows(), kAtOnce)) {
      const Outcome turn = run(exchanges_of(rows), {execution}, false).outcome();
      all.metrics[0].second += turn.loss() * static_cast<double>(turn.targets);
      all.tokens += turn.tokens;
      all.targets += turn.targets;
    }
    all.metrics[0].second /= static_cast<double>(all.targets);
    return all;
  }

 private:
  [[nodiscard]] Pending run(Exchanges exchanges, const PassOptions& options, bool training) const {
    const Outcome counts = outcome_of(exchanges);
    const double weight = 1 / static_cast<double>(counts.targets);
    const Tensor total = ops::zeros({}, at::TensorOptions(model().device()).dtype(at::kFloat));
    const auto head = [&](const MicroBatch& part, const Tensor& hidden) {
      const ops::NoGrad no_grad;
      data::Batch batch = nn::padded_to(part.batch, 1);
      batch.noise_keys.clear();
      const ops::Projection taught{teacher_->forward(batch, batch.targets.states),
                                   {teacher_->head().value},
                                   teacher_->spec().logit_cap,
                                   {teacher_->whole_head().extra.value}};
      ops::Divergence result;
      teacher_->with_head(false, {}, [&] {
        result = ops::linear_divergence(
            {hidden, model().head(), model().spec().logit_cap, model().whole_head().extra}, taught,
            options_.beta, training ? weight * options.execution.loss_scale : 0);
      });
      total.add_(result.losses.sum());
      return result.grad;
    };
    run_passes(model(), micro_batches(model(), exchanges, options, false),
               options.execution.forward(), training, head);
    return Figures(model().mesh().total(total) * weight).pending(counts);
  }

  const nn::Decoder* teacher_;
  GkdOptions options_;
};

}  // namespace

Method::Recipe gkd_recipe(const Fields& fields) {
  GkdOptions options{read_writing(fields, 0.9), fields.share("lmbda", 0.5),
                     fields.share("beta", 0.5), fields.get("seq_kd", false)};
  options.writing.max_new_tokens = fields.size("max_new_tokens", 128);
  return {[options](Method& method, const data::Prompts& data) {
            return std::make_unique<Gkd>(method, data, options);
          },
          [options](const nn::DecoderSpec& model, const data::Prompts& data) {
            return demand_under(options, model, data);
          }};
}

}  // namespace burnish::objectives
