#include "burnish/ops/loss/preference_loss.h"

#include <ATen/ops/log_sigmoid.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "burnish/core/error.h"

namespace burnish::ops {
namespace {

using enum DpoOptions::Type;

/// In the order of DpoOptions::Type.
const std::array<std::string, 19> kTypeNames{
    "sigmoid",  "sigmoid_norm", "hinge", "ipo",          "robust",   "exo_pair", "nca_pair",
    "bco_pair", "sppo_hard",    "aot",   "aot_unpaired", "apo_zero", "apo_down", "discopop",
    "udpo",     "sft",          "simpo", "orpo",         "dpop"};

bool has_any(const DpoOptions& options, std::initializer_list<DpoOptions::Type> types) {
  return std::ranges::find_first_of(options.types, types) != options.types.end();
}

/// Splits per-completion values into chosen and rejected.
struct Pair {
  Tensor chosen;
  Tensor rejected;

  explicit Pair(const Tensor& completions)
      : chosen(completions.view({-1, 2}).select(1, 0)),
        rejected(completions.view({-1, 2}).select(1, 1)) {}
  [[nodiscard]] Tensor margin() const { return chosen - rejected; }
};

Tensor logistic_loss(const Tensor& x) { return -at::log_sigmoid(x); }

Tensor smoothed_loss(const Tensor& x, double smoothing) {
  return logistic_loss(x) * (1 - smoothing) + logistic_loss(-x) * smoothing;
}

Tensor sorted(const Tensor& x) { return std::get<0>(x.sort(0)); }

/// f'(ratio) of the f-divergence, from log-ratios.
Tensor scores_of(const Tensor& ratios, const DpoOptions& options) {
  const double power = options.alpha - 1;
  if (options.divergence == DpoOptions::kForwardKl) return -(-ratios).expm1();
  if (options.divergence == DpoOptions::kJensenShannon) {
    return at::log_sigmoid(ratios) + std::numbers::ln2;
  }
  if (options.divergence == DpoOptions::kReverseKl || std::abs(power) < 1e-6) return ratios;
  return (ratios * power).clamp_max(80).expm1() / power;
}

/// The inputs that all loss types share, with one value per completion.
struct Parts {
  Tensor policy;     // summed log-probabilities
  Tensor reference;  // likewise
  Tensor lengths;
  Tensor nll;  // a scalar: the mean over all chosen tokens
};

/// One value for each pair.
Tensor loss_of(DpoOptions::Type type, const Parts& parts, const DpoOptions& options) {
  const double beta = options.beta;
  const double smoothing = options.label_smoothing;
  const Tensor averages = parts.policy / parts.lengths;
  const Tensor ratios = parts.policy - parts.reference;
  const Tensor scores = scores_of(ratios, options);
  const Pair rho(ratios);
  const Tensor z = Pair(scores).margin() * beta;
  switch (type) {
    case kSigmoid: return logistic_loss(z);
    case kSigmoidNorm: return logistic_loss(Pair(scores / parts.lengths).margin() * beta);
    case kHinge: return (1 - z).relu();
    case kIpo: return (Pair(scores / parts.lengths).margin() - 0.5 / beta).square();
    case kRobust:
      return (logistic_loss(z) * (1 - smoothing) - logistic_loss(-z) * smoothing) /
             (1 - 2 * smoothing);
    case kExoPair:
      return z.sigmoid() * (at::log_sigmoid(z) - std::log1p(-smoothing)) +
             (-z).sigmoid() * (at::log_sigmoid(-z) - std::log(smoothing));
    case kNcaPair:
      return logistic_loss(rho.chosen * beta) +
             (logistic_loss(rho.chosen * -beta) + logistic_loss(rho.rejected * -beta)) / 2;
    case kBcoPair: return logistic_loss(rho.chosen * beta) + logistic_loss(rho.rejected * -beta);
    case kSppoHard:
      return (rho.chosen - 0.5 / beta).square() + (rho.rejected + 0.5 / beta).square();
    case kAot:
      return smoothed_loss(
          (sorted(Pair(parts.policy).margin()) - sorted(Pair(parts.reference).margin())) * beta,
          smoothing);
    case kAotUnpaired:
      return smoothed_loss((sorted(rho.chosen) - sorted(rho.rejected)) * beta, smoothing);
    case kApoZero: return (rho.chosen * -beta).sigmoid() + (rho.rejected * beta).sigmoid();
    case kApoDown: return (rho.chosen * beta).sigmoid() + (rho.margin() * -beta).sigmoid();
    case kDiscopop: {
      const Tensor mixing = (z / options.discopop_tau).sigmoid();
      return logistic_loss(z) * (1 - mixing) + (-z).exp() * mixing;
    }
    case kUdpo: {
      if (smoothing == 0) return logistic_loss(z);
      const double odds = smoothing / (1 - smoothing);
      return at::log_sigmoid(z).logaddexp(at::log_sigmoid(-z) + std::log(odds)) *
             ((1 + std::sqrt(odds)) / (std::sqrt(odds) - 1));
    }
    case kSft: return parts.nll.expand_as(z);
    case kSimpo:
      return smoothed_loss(Pair(averages).margin() * beta - options.simpo_gamma, smoothing);
    case kOrpo: {
      // Clamp, since a completion with probability 1 has infinite odds.
      const Tensor log_odds = averages - (-averages.clamp_max(-1e-7).expm1()).log();
      return parts.nll + logistic_loss(Pair(log_odds).margin()) * beta;
    }
    case kDpop: return logistic_loss(z - (-rho.chosen).relu() * (beta * options.dpop_lambda));
  }
  return {};
}

void read_types(const Fields& fields, DpoOptions& options) {
  const auto names = fields.is_string("loss_type")
                         ? std::vector{fields.get<std::string>("loss_type")}
                         : fields.get<std::vector<std::string>>("loss_type", {"sigmoid"});
  options.types.clear();
  for (const std::string& name : names) {
    const auto* found = std::ranges::find(kTypeNames, name);
    if (found == kTypeNames.end()) {
      fields.fail("loss_type",
                  formatted("names an unknown loss. Choose from: {}", joined(kTypeNames)));
    }
    options.types.push_back(static_cast<DpoOptions::Type>(found - kTypeNames.begin()));
  }
  if (names.empty()) fields.fail("loss_type", "is empty. Name a loss, such as sigmoid");
  options.weights = fields.get("loss_weights", std::vector<double>(names.size(), 1));
  if (options.weights.size() != names.size()) {
    fields.fail("loss_weights",
                formatted("must have {} entries, one for each loss_type", names.size()));
  }
}

}  // namespace

DpoOptions DpoOptions::read(const Fields& fields) {
  DpoOptions options;
  read_types(fields, options);
  options.beta = fields.positive("beta", options.beta);
  options.label_smoothing = fields.probability("label_smoothing", 0);
  if (options.label_smoothing >= 0.5) fields.fail("label_smoothing", "must be below 0.5");
  if (options.label_smoothing == 0 && has_any(options, {kExoPair})) {
    fields.fail("label_smoothing", "must be above 0 for the exo_pair loss. Try 0.001");
  }
  options.divergence = static_cast<Divergence>(fields.choice(
      "f_divergence_type", {"reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"}));
  if (options.divergence != kReverseKl &&
      has_any(options, {kNcaPair, kBcoPair, kSppoHard, kAot, kAotUnpaired, kApoZero, kApoDown,
                        kSimpo, kOrpo})) {
    fields.fail("f_divergence_type",
                "does not apply to one of the losses in loss_type. Use reverse_kl");
  }
  fields.update("f_alpha_divergence_coef", options.alpha);
  fields.update("ld_alpha", options.ld_alpha);
  if (options.ld_alpha.value_or(0) < 0) fields.fail("ld_alpha", "must not be negative");
  fields.update("use_weighting", options.use_weighting);
  if (options.use_weighting && has_any(options, {kAot, kAotUnpaired})) {
    fields.fail("use_weighting",
                "is not supported with aot or aot_unpaired, which break up the pairs. Turn it off");
  }
  options.discopop_tau = fields.positive("discopop_tau", options.discopop_tau);
  fields.update("simpo_gamma", options.simpo_gamma);
  options.dpop_lambda = fields.non_negative("dpop_lambda", options.dpop_lambda);
  return options;
}

bool DpoOptions::needs_reference() const {
  const auto is_reference_free = [](Type type) {
    return type == kSimpo || type == kOrpo || type == kSft;
  };
  return !has_any(*this, {kSimpo, kOrpo}) || !std::ranges::all_of(types, is_reference_free);
}

bool DpoOptions::couples_pairs() const {
  return has_any(*this, {kAot, kAotUnpaired}) || (use_weighting && has_any(*this, {kSft, kOrpo}));
}

PreferenceTerms dpo_loss(const Tensor& log_probs, const Tensor& reference,
                         const Completions& completions, const DpoOptions& options,
                         const Tensor& log_squares) {
  expect(reference.defined() || !options.needs_reference(),
         "dpo_loss: this loss needs reference log-probabilities");
  expect(log_squares.defined() || !options.use_weighting,
         "dpo_loss: use_weighting needs the full logits, not only log-probabilities. Turn it off");
  const Pair lengths(completions.lengths);
  const auto total = [&](const Tensor& tokens) {
    if (!options.ld_alpha) return completions.sum(tokens);
    // LD-DPO: down-weight the tokens past the shorter completion's length.
    const Tensor shorter = lengths.chosen.minimum(lengths.rejected).repeat_interleave(2);
    const Tensor shared = completions.positions().lt(completions.broadcast(shorter));
    return completions.sum(tokens.where(shared, tokens * *options.ld_alpha));
  };
  Parts parts{.policy = total(log_probs), .lengths = completions.lengths.clamp_min(1)};
  parts.reference = reference.defined() ? total(reference) : parts.policy.detach();
  parts.nll = -Pair(completions.sum(log_probs)).chosen.sum() / lengths.chosen.sum().clamp_min(1);

  Tensor losses = loss_of(options.types[0], parts, options) * options.weights[0];
  for (size_t i = 1; i < options.types.size(); ++i) {
    losses = losses + loss_of(options.types[i], parts, options) * options.weights[i];
  }
  if (options.use_weighting) {
    const Pair likelihood(completions.mean(log_probs.detach() - log_squares).exp());
    losses = losses * likelihood.chosen * likelihood.rejected;
  }
  const Tensor policy = parts.policy.detach();
  const Tensor gains =
      options.needs_reference() ? policy - parts.reference : policy / parts.lengths;
  return {losses.mean(), policy, gains * options.beta};
}

KtoOptions KtoOptions::read(const Fields& fields) {
  return {.uses_kl = fields.choice("loss_type", {"kto", "apo_zero_unpaired"}) == 0,
          .beta = fields.positive("beta", 0.1),
          .desirable_weight = fields.non_negative("desirable_weight", 1),
          .undesirable_weight = fields.non_negative("undesirable_weight", 1)};
}

PreferenceTerms kto_loss(const Tensor& log_probs, const Tensor& reference,
                         const Completions& completions, const Tensor& desirable, const Tensor& kl,
                         const KtoOptions& options) {
  const Tensor policy = completions.sum(log_probs);
  const Tensor ratios = policy - completions.sum(reference);
  const Tensor gains = (options.uses_kl ? ratios - kl.detach() : ratios) * options.beta;
  const Tensor losses = ((-gains).sigmoid() * options.desirable_weight)
                            .where(desirable, gains.sigmoid() * options.undesirable_weight);
  return {losses.mean(), policy.detach(), ratios.detach() * options.beta};
}

}  // namespace burnish::ops
