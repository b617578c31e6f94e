// A forecast for programs, and for people.

#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/units.h"
#include "burnish/train/forecast.h"

namespace burnish::train {
namespace {

using plan::Estimate;

std::optional<double> whole_time(const Forecast& all, const Estimate& one) {
  if (!all.steps) return {};
  return one.timing.before + static_cast<double>(*all.steps) * one.timing.total();
}

Json json_of(const Forecast& all, const Estimate& one) {
  const double speed = all.tokens_a_step / one.timing.total();
  const auto whole = whole_time(all, one);
  Json own{{"layout", one.layout.describe()},
           {"fits", one.fits},
           {"peak_memory_bytes", std::llround(one.memory.total())},
           {"seconds_per_step", one.timing.total()},
           {"total_seconds", whole ? Json(*whole) : Json()},
           {"tokens_per_second", speed},
           {"tokens_per_second_per_rank", speed / static_cast<double>(one.layout.ranks)},
           {"micro_batch_tokens", one.way.micro_batch_tokens},
           {"recomputed_mlps", one.way.recompute.mlps},
           {"recomputed_layers", one.way.recompute.layers},
           {"offloaded_bytes", std::llround(one.memory.offloaded)}};
  for (const auto& [name, part] : plan::Memory::kParts)
    own["memory_bytes"][std::string(name)] = std::llround(one.memory.*part);
  for (const auto& [name, part] : plan::Timing::kParts)
    own["seconds"][std::string(name)] = one.timing.*part;
  return own;
}

std::string recomputing(const nn::Recompute& recompute) {
  if (recompute.layers > 0) return formatted("{} layers recomputed", recompute.layers);
  if (recompute.mlps > 0) return formatted("{} MLPs recomputed", recompute.mlps);
  return recompute.tower > 0 ? formatted("{} of the tower's layers recomputed", recompute.tower)
                             : "nothing recomputed";
}

template <class Whole>
std::string parts_of(const Whole& whole, std::string (*show)(double)) {
  std::string text;
  for (const auto& [name, part] : Whole::kParts) {
    const double share = whole.*part / whole.total();
    if (share < 0.0005) continue;
    std::string label(name);
    std::ranges::replace(label, '_', ' ');
    text += labelled("", formatted("{:<14}{:>9}{:>5.0f}%", label, show(whole.*part), 100 * share));
  }
  return text;
}

std::string machine_of(const plan::Hardware& hardware, int64_t ranks) {
  const doctor::Rates& rates = hardware.rates;
  std::string text =
      formatted("{} rank{} on {}, {} {} and {}/s{}", ranks, ranks > 1 ? "s" : "", hardware.name,
                hardware.is_measured ? "measured at" : "taken to reach", flops_text(rates.matmul),
                bytes_text(rates.memory), ranks > 1 ? " each" : "");
  if (ranks > 1) text += formatted("; links of {}/s", bytes_text(hardware.near.bytes_a_second));
  if (ranks <= hardware.ranks_a_node) return text;
  return text + formatted(" in nodes of {}, and {}/s between them", hardware.ranks_a_node,
                          bytes_text(hardware.far.bytes_a_second));
}

std::string advice_of(const Forecast& all) {
  if (all.best.empty())
    return labelled("best", "No layout of these ranks fits. Use more, or larger ones.");
  const Estimate& best = all.best[0];
  if (all.given.fits && best.timing.total() > 0.97 * all.given.timing.total() &&
      all.given.layout.ranks == 1)
    return labelled("best", "as given");
  std::string text;
  for (const Estimate& one : all.best) {
    text += formatted("{:<12}{:>8}{:>9}  {}; {}\n", text.empty() ? "best" : "",
                      time_text(one.timing.total()), bytes_text(one.memory.total()),
                      one.layout.describe(), recomputing(one.way.recompute));
  }
  if (all.best_is_lean)
    text += labelled(
        "", "These need 8-bit AdamW and bf16 gradients, which change the result a little.");
  // On one line, to be copied.
  return text +
         formatted("{:<12}{}\n", "flags", joined(all.flags_for(best, all.best_is_lean), " "));
}

}  // namespace

Json Forecast::json() const {
  Json all = json_of(*this, given);
  all.update({{"estimate", true},
              {"ranks", given.layout.ranks},
              {"hardware",
               {{"name", hardware.name},
                {"measured", hardware.is_measured},
                {"matmul_flops", hardware.rates.matmul},
                {"attention_flops", hardware.rates.attention},
                {"memory_bytes_per_second", hardware.rates.memory},
                {"call_seconds", hardware.rates.call}}},
              {"memory_limit_bytes", limit_bytes ? Json(std::llround(*limit_bytes)) : Json()},
              {"parameters", std::llround(parameters)},
              {"trained_parameters", std::llround(trained)},
              {"steps", steps ? Json(*steps) : Json()},
              {"rows_per_step", rows_a_step},
              {"tokens_per_step", tokens_a_step},
              {"checkpoint_bytes", std::llround(checkpoint_bytes)},
              {"model_bytes", std::llround(model_bytes)},
              {"shortage", shortage.empty() ? Json() : Json(shortage)},
              {"assumptions", assumptions},
              {"best", nullptr},
              {"alternatives", Json::array()}});
  for (const Estimate& one : best) {
    Json own = json_of(*this, one);
    own["flags"] = flags_for(one, best_is_lean);
    (&one == best.data() ? all["best"] : all["alternatives"].emplace_back()) = own;
  }
  return all;
}

std::string Forecast::text() const {
  std::string text = labelled("machine", machine_of(hardware, given.layout.ranks));
  text += labelled("model", formatted("{} parameters, of which {} train", count_text(parameters),
                                      count_text(trained)));
  text +=
      labelled("update", formatted("{} rows, with {} tokens; {}; {} tokens at once, {}",
                                   rows_a_step, count_text(tokens_a_step), given.layout.describe(),
                                   given.way.micro_batch_tokens, recomputing(given.way.recompute)));
  text += labelled("memory",
                   formatted("about {} at a rank's peak{}{}", bytes_text(given.memory.total()),
                             limit_bytes ? ", of " + bytes_text(*limit_bytes) : "",
                             given.fits ? "" : ": it does not fit"));
  text += parts_of(given.memory, bytes_text);
  if (given.memory.offloaded > 0)
    text += labelled("", formatted("and {} offloaded", bytes_text(given.memory.offloaded)));
  if (!given.fits) text += labelled("", shortage);
  text +=
      labelled("step", formatted("about {}, or {} tokens a second", time_text(given.timing.total()),
                                 count_text(tokens_a_step / given.timing.total())));
  text += parts_of(given.timing, time_text);
  const auto whole = whole_time(*this, given);
  const double before = given.timing.before;
  text += labelled(
      "total",
      !whole ? "unknown, without a data set or max_steps"
             : formatted("about {} for {} steps{}, without evaluation and saving",
                         time_text(*whole), steps.value_or(0),
                         before > 0 ? ", with " + time_text(before) + " for the reference" : ""));
  text += labelled("disk", formatted("{} a checkpoint, and {} for the final model",
                                     bytes_text(checkpoint_bytes), bytes_text(model_bytes)));
  text += advice_of(*this);
  std::vector<std::string> notes{
      hardware.is_measured ? "These are estimates."
                           : "These are estimates from data sheets, and were not measured."};
  notes.insert(notes.end(), assumptions.begin(), assumptions.end());
  return text + labelled("note", joined(notes, " "));
}

}  // namespace burnish::train
