#include "burnish/models/config/rope_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "burnish/core/error.h"

namespace burnish::models {
namespace {

using Rates = std::vector<double>;

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kShare = "partial_rotary_factor";
constexpr const char* kOriginal = "original_max_position_embeddings";

/// The settings from either layout, in transformers' order of precedence.
Fields rope_fields(const Fields& config, const RopeDefaults& style, const std::string& layer_type) {
  const bool is_local = layer_type == kSliding;
  const bool old_layout = !is_local && !config.object("rope_scaling").json().empty();
  const Fields newer = layer_type.empty() ? config.object("rope_parameters")
                                          : config.object("rope_parameters").object(layer_type);
  const Fields given = old_layout ? config.object("rope_scaling") : newer;
  Json merged = given.json().empty() ? Json::parse(style.default_parameters) : given.json();
  if (!given.json().empty() || !merged.contains("rope_type"))
    merged["rope_type"] = given.get("rope_type", given.get<std::string>("type", "default"));
  merged.erase("type");
  if (style.mrope.kind != MropeLayout::kNone && merged["rope_type"] == "mrope")
    merged["rope_type"] = "default";
  if (style.yarn_means_longrope && (merged["rope_type"] == "yarn" || merged["rope_type"] == "su"))
    merged["rope_type"] = "longrope";
  if (!given.has("rope_theta")) {
    const double outer = is_local ? config.positive("rope_local_base_freq", style.local_theta)
                                  : config.positive("rope_theta", style.theta);
    merged["rope_theta"] = layer_type.empty() ? outer : newer.positive("rope_theta", outer);
  }
  if (style.partial_rotary_factor && !given.has(kShare))
    merged[kShare] = config.fraction(kShare, *style.partial_rotary_factor);
  return {merged, given.source()};
}

struct Setting {
  Fields rope;
  double theta;
  int64_t head_dim;
  double positions;           // what the model serves
  double original_positions;  // what it was first trained on

  [[nodiscard]] Rates rates() const { return rates_of(theta, head_dim); }

  static Rates rates_of(double theta, int64_t head_dim) {
    Rates rates(head_dim / 2);
    for (size_t pair = 0; pair < rates.size(); ++pair) {
      rates[pair] = std::pow(theta, -static_cast<double>(pair) / static_cast<double>(rates.size()));
    }
    return rates;
  }
};

nn::Rotary fixed(Rates rates, double amplitude = 1) {
  return {[rates = std::move(rates)](int64_t /*length*/) { return rates; }, amplitude};
}

nn::Rotary unscaled(const Setting& s) { return fixed(s.rates()); }

nn::Rotary linear(const Setting& s) {
  Rates rates = s.rates();
  for (double& rate : rates) rate /= s.rope.positive("factor");
  return fixed(rates);
}

/// The base grows with a document's length, once that passes the model's positions.
nn::Rotary dynamic(const Setting& s) {
  return {[s, factor = s.rope.positive("factor")](int64_t length) {
    const double stretch =
        factor * std::max(static_cast<double>(length) / s.positions, 1.0) - (factor - 1);
    const auto dim = static_cast<double>(s.head_dim);
    return Setting::rates_of(s.theta * std::pow(stretch, dim / (dim - 2)), s.head_dim);
  }};
}

/// Slows each rate by `factor`, to the degree from 0 to 1 that `share(pair, rate)` gives.
template <class Share>
Rates blend(Rates rates, double factor, const Share& share) {
  for (size_t pair = 0; pair < rates.size(); ++pair) {
    const double slowed = std::clamp(share(static_cast<double>(pair), rates[pair]), 0.0, 1.0);
    rates[pair] *= 1 - slowed + slowed / factor;
  }
  return rates;
}

/// Pairs that made few turns over the original context are slowed, and quick ones are kept.
nn::Rotary by_wavelength(const Setting& s) {
  const double few = s.rope.positive("low_freq_factor");
  const double many = s.rope.positive("high_freq_factor");
  if (many < few) s.rope.fail("high_freq_factor", "must not be below low_freq_factor");
  return fixed(blend(s.rates(), s.rope.positive("factor"), [&](double /*pair*/, double rate) {
    return (many - s.original_positions * rate / kTurn) / (many - few);
  }));
}

nn::Rotary yarn(const Setting& s) {
  const double factor = s.rope.positive("factor", s.positions / s.original_positions);
  const auto gain = [&](double weight) {
    return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
  };
  const double some = s.rope.get("mscale", 0.0);
  const double all = s.rope.get("mscale_all_dim", 0.0);
  const double amplitude =
      s.rope.positive("attention_factor", some != 0 && all != 0 ? gain(some) / gain(all) : gain(1));

  const auto dim = static_cast<double>(s.head_dim);
  const auto pair_making = [&](double turns) {
    return dim / 2 * std::log(s.original_positions / (turns * kTurn)) / std::log(s.theta);
  };
  double first = pair_making(s.rope.positive("beta_fast", 32));
  double last = pair_making(s.rope.positive("beta_slow", 1));
  if (s.rope.get("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dim - 1);
  const double span = last == first ? 0.001 : last - first;
  return fixed(
      blend(s.rates(), factor, [&](double pair, double /*rate*/) { return (pair - first) / span; }),
      amplitude);
}

/// Each pair has its own factor, from one list for short documents and another for long ones.
nn::Rotary long_rope(const Setting& s) {
  const auto divided_by = [&](const std::string& key) {
    const auto factors = s.rope.get<Rates>(key);
    Rates rates = s.rates();
    if (factors.size() != rates.size() || std::ranges::min(factors) <= 0) {
      s.rope.fail(key, "must hold a positive number for each pair of a head's elements");
    }
    std::ranges::transform(rates, factors, rates.begin(), std::divides{});
    return rates;
  };
  const double factor = s.rope.positive("factor", s.positions / s.original_positions);
  const double gain =
      factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(s.original_positions)) : 1;
  return {[near = divided_by("short_factor"), far = divided_by("long_factor"),
           limit = s.original_positions](int64_t length) {
            return static_cast<double>(length) > limit ? far : near;
          },
          s.rope.positive("attention_factor", gain)};
}

std::vector<uint8_t> read_axes(const Fields& rope, const MropeLayout& style, int64_t pairs) {
  if (style.kind == MropeLayout::kNone) return {};
  const auto sections = rope.get("mrope_section", style.sections);
  const auto fits = [&](int64_t section) { return section >= 0 && section <= pairs; };
  if (sections.size() != 3 || !std::ranges::all_of(sections, fits) ||
      sections[0] + sections[1] + sections[2] != pairs ||
      (style.kind == MropeLayout::kTimeLast && sections[0] != sections[1]))
    rope.fail("mrope_section",
              formatted("must be three counts that add up to {}{}", pairs,
                        style.kind == MropeLayout::kTimeLast ? ", of which the first two are equal"
                                                             : ""));
  std::vector<uint8_t> axes;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (style.kind == MropeLayout::kChunked) {
      axes.push_back((pair >= sections[0] ? 1 : 0) + (pair >= pairs - sections[2] ? 1 : 0));
    } else if (style.kind == MropeLayout::kInterleaved) {
      axes.push_back(pair / 3 < sections[pair % 3] ? pair % 3 : 0);
    } else {
      axes.push_back(pair < 2 * sections[0] ? 1 + pair % 2 : 0);
    }
  }
  return axes;
}

nn::Rotary read_rotary(const Fields& config, int64_t head_dim, const RopeDefaults& style,
                       const std::string& layer_type) {
  check_head_dim(config, "head_dim", head_dim);
  Setting s{.rope = rope_fields(config, style, layer_type)};
  s.theta = s.rope.positive("rope_theta");
  s.positions =
      config.positive("max_position_embeddings", static_cast<double>(style.max_positions));
  s.original_positions = config.positive(
      kOriginal, style.original_max_positions.value_or(s.rope.positive(kOriginal, s.positions)));
  for (const Fields* fields : {&config, static_cast<const Fields*>(&s.rope)}) {
    if (fields->get(kShare, 1.0) != 1 && !style.partial_rotary_factor)
      fields->fail(kShare, "is not supported: this family rotates whole heads");
  }
  s.head_dim = static_cast<int64_t>(static_cast<double>(head_dim) * s.rope.fraction(kShare, 1));
  if (s.head_dim == 0 || s.head_dim % 2 != 0)
    config.fail(style.partial_rotary_factor ? kShare : "head_dim",
                "must leave an even number of a head's elements to rotate");
  constexpr std::array kKinds{unscaled, linear, dynamic, yarn, long_rope, by_wavelength};
  nn::Rotary rotary = kKinds.at(s.rope.choice(
      "rope_type", {"default", "linear", "dynamic", "yarn", "longrope", "llama3"}))(s);
  // These share the pairs among an image's axes, all of which text moves along alike.
  for (const char* key : {"mrope_section", "mrope_interleaved"}) {
    if (style.partial_rotary_factor || style.mrope.kind != MropeLayout::kNone)
      static_cast<void>(s.rope.has(key));
  }
  rotary.mrope_axes = read_axes(s.rope, style.mrope, s.head_dim / 2);
  s.rope.reject_unknown();
  rotary.layer_type = layer_type;
  rotary.rope_parameters = s.rope.json().dump();
  return rotary;
}

/// transformers 4 allows some families' `rope_scaling` only its first keys: Phi-3's must have
/// `type`, the two lists of factors and nothing else.
void write_rope_scaling(Json& config, Json rope) {
  Json& scaling = config["rope_scaling"];
  if (scaling.contains("type")) return;
  rope.erase(kShare);
  rope.erase("rope_theta");
  const Json kind = rope["rope_type"];
  if (kind == "longrope") {
    rope.erase("rope_type");
    rope["type"] = kind;
    // The config's own takes precedence.
    if (config.value(kOriginal, Json()).is_number()) rope.erase(kOriginal);
  }
  scaling = kind == "default" ? Json() : rope;
}

}  // namespace

std::vector<nn::Rotary> read_rotaries(const Fields& config, int64_t head_dim,
                                      const RopeDefaults& style) {
  if (!style.local_theta) return {read_rotary(config, head_dim, style, "")};
  const Fields by_type = config.object("rope_parameters");
  for (const char* type : {kFull, kSliding}) static_cast<void>(by_type.has(type));
  by_type.reject_unknown();
  return {read_rotary(config, head_dim, style, kFull),
          read_rotary(config, head_dim, style, kSliding)};
}

void write_both_rope_layouts(Json& config, const std::vector<nn::Rotary>& rotaries) {
  if (rotaries.empty() || rotaries[0].rope_parameters.empty()) return;
  config["rope_parameters"] = Json::object();
  for (const nn::Rotary& rotary : rotaries) {
    Json rope = Json::parse(rotary.rope_parameters);
    (rotary.layer_type.empty() ? config["rope_parameters"]
                               : config["rope_parameters"][rotary.layer_type]) = rope;
    config[rotary.layer_type == kSliding ? "rope_local_base_freq" : "rope_theta"] =
        rope["rope_theta"];
    if (rotary.layer_type == kSliding) continue;
    if (rope.contains(kShare)) config[kShare] = rope[kShare];
    write_rope_scaling(config, std::move(rope));
  }
}

void check_head_dim(const Fields& config, const std::string& key, int64_t head_dim) {
  constexpr int64_t kMost = int64_t{1} << 16;
  if (head_dim > kMost) config.fail(key, formatted("must leave a head at most {} elements", kMost));
}

}  // namespace burnish::models
