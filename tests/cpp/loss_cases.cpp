#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/ops/loss/cross_entropy.h"
#include "burnish/ops/loss/divergence.h"
#include "op_cases.h"

namespace burnish::testing {
namespace {

using Cases = std::vector<OpCase>;
using ops::RandomInputs;

void add_losses(Cases& cases) {
  const std::vector<std::pair<std::string, ops::CrossEntropyOptions>> kinds{
      {"nll", {}},
      {"smoothed", {.label_smoothing = 0.1}},
      {"dft", {.scale_by_probability = true}},
      {"capped", {.label_smoothing = 0.05, .z_loss = 0.02, .softcap = 9, .ignore_index = 2}}};
  for (const auto& kind : kinds) {
    const ops::CrossEntropyOptions options = kind.second;
    // Rows that start anywhere, and rows that start on 16 bytes and end anywhere.
    for (const int64_t stride : {4501, 4504}) {
      cases.push_back(
          {formatted("cross_entropy_{}_{}", kind.first, stride), [=](const OpTestCase& trial) {
             RandomInputs draws(trial);
             Tensors results;
             for (const Tensor& whole :
                  {draws.normal({13, stride}, 8), draws.normal_fp32({13, stride}, 8)}) {
               const Tensor logits = whole.narrow(1, 0, 4501);
               const Tensor targets = draws.ids(13, 4501);
               targets.slice(0, 0, 5).copy_(logits.argmax(1).slice(0, 0, 5));
               targets[5].fill_(options.ignore_index);
               targets[6].fill_(4500);
               const auto [scores, grad] = ops::cross_entropy_in_place(
                   logits, targets, draws.normal_fp32({13}), trial.dtype, options);
               std::ranges::copy(scores.unbind(1), std::back_inserter(results));
               results.push_back(grad);
             }
             return results;
           }});
    }
    cases.push_back(
        {"linear_cross_entropy_" + kind.first,
         [=](const OpTestCase& trial) {
           RandomInputs draws(trial);
           const Tensor hidden = draws.normal({41, 30});
           ops::LmHead head{draws.weight(draws.normal({203, 30}, 0.4))};
           if (options.softcap > 0)
             head = {head.weight, draws.weight(draws.normal_fp32({203})), 1.5};
           const Tensor targets = draws.ids(41, 203);
           targets[7].fill_(options.ignore_index);
           // Each token has its own weight, some of them zero or negative.
           const Tensor weights = (draws.ids(41, 4) - 2).to(at::kFloat);
           const auto [scores, grad] =
               trial.reference
                   ? ops::linear_cross_entropy_reference(hidden, head, targets, weights, options)
                   : ops::linear_cross_entropy(hidden, head, targets, weights, options, 12000);
           Tensors results{scores, grad, head.weight.grad};
           if (head.bias.requires_grad()) results.push_back(head.bias.grad);
           return results;
         },
         2});
  }
}

void add_weighed_losses(Cases& cases) {
  for (const int64_t chunk_bytes : {5000, 20000}) {  // the logits are made again, or kept
    cases.push_back({formatted("linear_cross_entropy_weighed_{}", chunk_bytes),
                     [=](const OpTestCase& trial) {
                       RandomInputs draws(trial);
                       const Tensor hidden = draws.normal({41, 30});
                       const ops::LmHead head{.weight = draws.weight(draws.normal({203, 30}, 0.4)),
                                              .scale = 1.5};
                       const Tensor targets = draws.ids(41, 203);
                       const auto weigh = [](const Tensor& scores) {
                         return scores.select(1, ops::TokenScore::kLogProb) / 10 + 1;
                       };
                       const auto plain = [&](const Tensor& weights) {
                         return ops::linear_cross_entropy_reference(hidden, head, targets, weights);
                       };
                       const auto [scores, grad] =
                           trial.reference ? plain(weigh(plain({}).scores))
                                           : ops::linear_cross_entropy_deferred(
                                                 hidden, head, targets, weigh, chunk_bytes);
                       return Tensors{scores, grad, head.weight.grad};
                     },
                     2});
  }
  for (const double beta : {0.0, 0.25, 1.0}) {
    cases.push_back(
        {formatted("divergence_{}", beta * 100),
         [=](const OpTestCase& trial) {
           RandomInputs draws(trial);
           Tensors results;
           for (const int64_t stride : {4501, 4504}) {
             const Tensor student = draws.normal_fp32({7, stride}, 8).narrow(1, 0, 4501);
             const Tensor teacher = draws.normal_fp32({7, stride}, 20).narrow(1, 0, 4501);
             // Rows that overlap as well as rows that do not, where a mixture leaves almost no
             // gradient.
             teacher.slice(0, 0, 4).div_(20).add_(student.slice(0, 0, 4));
             // The gradient is a small difference of large terms, which the oracle takes in fp64.
             const auto [losses, grad] =
                 trial.reference
                     ? ops::divergence_reference(student.to(at::kDouble), teacher.to(at::kDouble),
                                                 beta, 0.3)
                     : ops::divergence_in_place(student, teacher, beta, 0.3, trial.dtype);
             results.insert(results.end(),
                            {losses.to(at::kFloat), trial.reference ? grad.to(at::kFloat) : grad});
           }
           const ops::LmHeadInput student{draws.normal({41, 30}),
                                          draws.weight(draws.normal({203, 30}, 0.4))};
           const ops::LmHeadInput teacher{draws.normal({41, 16}), {draws.normal({200, 16})}};
           const auto [losses, grad] =
               ops::linear_divergence(student, teacher, beta, 2, trial.reference ? 0 : 12000);
           results.insert(results.end(), {losses, grad, student.head.grad});
           return results;
         },
         2});
  }
}

}  // namespace

void add_loss_cases(Cases& cases) {
  add_losses(cases);
  add_weighed_losses(cases);
}

}  // namespace burnish::testing
