#include "burnish/models/config/rope_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "burnish/core/error.h"

namespace burnish::models {
namespace {

using Frequencies = std::vector<double>;

constexpr double kTwoPi = 2 * std::numbers::pi;
constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kPartialRotary = "partial_rotary_factor";
constexpr const char* kOriginal = "original_max_position_embeddings";

/// Merges the RoPE fields of both config layouts, with transformers' precedence.
Fields rope_fields(const Fields& config, const RopeDefaults& defaults,
                   const std::string& layer_type) {
  const bool is_local = layer_type == kSliding;
  const bool old_layout = !is_local && !config.object("rope_scaling").json().empty();
  const Fields newer = layer_type.empty() ? config.object("rope_parameters")
                                          : config.object("rope_parameters").object(layer_type);
  const Fields given = old_layout ? config.object("rope_scaling") : newer;
  Json merged = given.json().empty() ? Json::parse(defaults.default_parameters) : given.json();
  if (!given.json().empty() || !merged.contains("rope_type"))
    merged["rope_type"] = given.get("rope_type", given.get<std::string>("type", "default"));
  merged.erase("type");
  if (defaults.mrope.kind != MropeLayout::kNone && merged["rope_type"] == "mrope")
    merged["rope_type"] = "default";
  if (defaults.yarn_means_longrope &&
      (merged["rope_type"] == "yarn" || merged["rope_type"] == "su"))
    merged["rope_type"] = "longrope";
  if (!given.has("rope_theta")) {
    const double outer = is_local ? config.positive("rope_local_base_freq", defaults.local_theta)
                                  : config.positive("rope_theta", defaults.theta);
    merged["rope_theta"] = layer_type.empty() ? outer : newer.positive("rope_theta", outer);
  }
  if (defaults.partial_rotary_factor && !given.has(kPartialRotary))
    merged[kPartialRotary] = config.fraction(kPartialRotary, *defaults.partial_rotary_factor);
  return {merged, given.source()};
}

struct RopeParams {
  Fields rope;
  double theta;
  int64_t head_dim;
  double max_positions;       // the context length after scaling
  double original_positions;  // the context length in pre-training

  [[nodiscard]] Frequencies base_inv_freq() const { return inv_freq_for(theta, head_dim); }

  static Frequencies inv_freq_for(double theta, int64_t head_dim) {
    Frequencies inv_freq(head_dim / 2);
    for (size_t pair = 0; pair < inv_freq.size(); ++pair) {
      inv_freq[pair] =
          std::pow(theta, -static_cast<double>(pair) / static_cast<double>(inv_freq.size()));
    }
    return inv_freq;
  }
};

nn::Rotary static_rope(Frequencies inv_freq, double attention_factor = 1) {
  return {[inv_freq = std::move(inv_freq)](int64_t /*length*/) { return inv_freq; },
          attention_factor};
}

nn::Rotary unscaled(const RopeParams& s) { return static_rope(s.base_inv_freq()); }

nn::Rotary linear(const RopeParams& s) {
  Frequencies inv_freq = s.base_inv_freq();
  for (double& frequency : inv_freq) frequency /= s.rope.positive("factor");
  return static_rope(inv_freq);
}

/// Dynamic NTK scaling: theta grows with the sequence length, once that exceeds max_positions.
nn::Rotary dynamic(const RopeParams& s) {
  return {[s, factor = s.rope.positive("factor")](int64_t length) {
    const double growth =
        factor * std::max(static_cast<double>(length) / s.max_positions, 1.0) - (factor - 1);
    const auto dim = static_cast<double>(s.head_dim);
    return RopeParams::inv_freq_for(s.theta * std::pow(growth, dim / (dim - 2)), s.head_dim);
  }};
}

/// Blends each frequency with its value divided by `factor`. `ramp(pair, frequency)`, clamped to
/// [0, 1], is the weight of the latter.
template <class Ramp>
Frequencies interpolate(Frequencies inv_freq, double factor, const Ramp& ramp) {
  for (size_t pair = 0; pair < inv_freq.size(); ++pair) {
    const double weight = std::clamp(ramp(static_cast<double>(pair), inv_freq[pair]), 0.0, 1.0);
    inv_freq[pair] *= 1 - weight + weight / factor;
  }
  return inv_freq;
}

/// Llama 3.1's scaling: low frequencies are interpolated, and high ones are kept.
nn::Rotary llama3(const RopeParams& s) {
  const double low_factor = s.rope.positive("low_freq_factor");
  const double high_factor = s.rope.positive("high_freq_factor");
  if (high_factor < low_factor)
    s.rope.fail("high_freq_factor", "must not be below low_freq_factor");
  return static_rope(interpolate(
      s.base_inv_freq(), s.rope.positive("factor"), [&](double /*pair*/, double frequency) {
        return (high_factor - s.original_positions * frequency / kTwoPi) /
               (high_factor - low_factor);
      }));
}

/// YaRN (Peng et al., 2023).
nn::Rotary yarn(const RopeParams& s) {
  const double factor = s.rope.positive("factor", s.max_positions / s.original_positions);
  const auto gain = [&](double weight) {
    return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
  };
  const double mscale = s.rope.get("mscale", 0.0);
  const double mscale_all_dim = s.rope.get("mscale_all_dim", 0.0);
  const double attention_factor = s.rope.positive(
      "attention_factor",
      mscale != 0 && mscale_all_dim != 0 ? gain(mscale) / gain(mscale_all_dim) : gain(1));

  const auto dim = static_cast<double>(s.head_dim);
  const auto correction_dim = [&](double rotations) {
    return dim / 2 * std::log(s.original_positions / (rotations * kTwoPi)) / std::log(s.theta);
  };
  double first = correction_dim(s.rope.positive("beta_fast", 32));
  double last = correction_dim(s.rope.positive("beta_slow", 1));
  if (s.rope.get("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dim - 1);
  const double span = last == first ? 0.001 : last - first;
  return static_rope(
      interpolate(s.base_inv_freq(), factor,
                  [&](double pair, double /*rate*/) { return (pair - first) / span; }),
      attention_factor);
}

/// LongRoPE: a factor for each frequency, with separate lists for short and long sequences.
nn::Rotary long_rope(const RopeParams& s) {
  const auto divided_by = [&](const std::string& key) {
    const auto factors = s.rope.get<Frequencies>(key);
    Frequencies inv_freq = s.base_inv_freq();
    if (factors.size() != inv_freq.size() || std::ranges::min(factors) <= 0) {
      s.rope.fail(key,
                  "must hold a positive number for each rotary frequency (head_dim / 2 in all)");
    }
    std::ranges::transform(inv_freq, factors, inv_freq.begin(), std::divides{});
    return inv_freq;
  };
  const double factor = s.rope.positive("factor", s.max_positions / s.original_positions);
  const double gain =
      factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(s.original_positions)) : 1;
  return {[short_freq = divided_by("short_factor"), long_freq = divided_by("long_factor"),
           limit = s.original_positions](int64_t length) {
            return static_cast<double>(length) > limit ? long_freq : short_freq;
          },
          s.rope.positive("attention_factor", gain)};
}

std::vector<uint8_t> read_mrope_axes(const Fields& rope, const MropeLayout& defaults,
                                     int64_t pairs) {
  if (defaults.kind == MropeLayout::kNone) return {};
  const auto sections = rope.get("mrope_section", defaults.sections);
  const auto fits = [&](int64_t section) { return section >= 0 && section <= pairs; };
  if (sections.size() != 3 || !std::ranges::all_of(sections, fits) ||
      sections[0] + sections[1] + sections[2] != pairs ||
      (defaults.kind == MropeLayout::kTimeLast && sections[0] != sections[1]))
    rope.fail("mrope_section", formatted("must be three counts that add up to {}{}", pairs,
                                         defaults.kind == MropeLayout::kTimeLast
                                             ? ", of which the first two are equal"
                                             : ""));
  std::vector<uint8_t> axes;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (defaults.kind == MropeLayout::kChunked) {
      axes.push_back((pair >= sections[0] ? 1 : 0) + (pair >= pairs - sections[2] ? 1 : 0));
    } else if (defaults.kind == MropeLayout::kInterleaved) {
      axes.push_back(pair / 3 < sections[pair % 3] ? pair % 3 : 0);
    } else {
      axes.push_back(pair < 2 * sections[0] ? 1 + pair % 2 : 0);
    }
  }
  return axes;
}

nn::Rotary read_rotary(const Fields& config, int64_t head_dim, const RopeDefaults& defaults,
                       const std::string& layer_type) {
  check_head_dim(config, "head_dim", head_dim);
  RopeParams s{.rope = rope_fields(config, defaults, layer_type)};
  s.theta = s.rope.positive("rope_theta");
  s.max_positions =
      config.positive("max_position_embeddings", static_cast<double>(defaults.max_positions));
  s.original_positions = config.positive(
      kOriginal,
      defaults.original_max_positions.value_or(s.rope.positive(kOriginal, s.max_positions)));
  for (const Fields* fields : {&config, static_cast<const Fields*>(&s.rope)}) {
    if (fields->get(kPartialRotary, 1.0) != 1 && !defaults.partial_rotary_factor)
      fields->fail(kPartialRotary, "is not supported: this family applies RoPE to all of head_dim");
  }
  s.head_dim =
      static_cast<int64_t>(static_cast<double>(head_dim) * s.rope.fraction(kPartialRotary, 1));
  if (s.head_dim == 0 || s.head_dim % 2 != 0)
    config.fail(defaults.partial_rotary_factor ? kPartialRotary : "head_dim",
                "must give an even, non-zero rotary dimension");
  constexpr std::array kRopeTypes{unscaled, linear, dynamic, yarn, long_rope, llama3};
  nn::Rotary rotary = kRopeTypes.at(s.rope.choice(
      "rope_type", {"default", "linear", "dynamic", "yarn", "longrope", "llama3"}))(s);
  // With text alone, all M-RoPE axes hold the same position, so these keys have no effect.
  for (const char* key : {"mrope_section", "mrope_interleaved"}) {
    if (defaults.partial_rotary_factor || defaults.mrope.kind != MropeLayout::kNone)
      static_cast<void>(s.rope.has(key));
  }
  rotary.mrope_axes = read_mrope_axes(s.rope, defaults.mrope, s.head_dim / 2);
  s.rope.reject_unknown();
  rotary.layer_type = layer_type;
  rotary.rope_parameters = s.rope.json().dump();
  return rotary;
}

/// transformers 4 validates some families' `rope_scaling` strictly: Phi-3's must have `type`, the
/// two lists of factors and nothing else.
void write_rope_scaling(Json& config, Json rope) {
  Json& scaling = config["rope_scaling"];
  if (scaling.contains("type")) return;
  rope.erase(kPartialRotary);
  rope.erase("rope_theta");
  const Json kind = rope["rope_type"];
  if (kind == "longrope") {
    rope.erase("rope_type");
    rope["type"] = kind;
    // The top-level field takes precedence.
    if (config.value(kOriginal, Json()).is_number()) rope.erase(kOriginal);
  }
  scaling = kind == "default" ? Json() : rope;
}

}  // namespace

std::vector<nn::Rotary> read_rotaries(const Fields& config, int64_t head_dim,
                                      const RopeDefaults& defaults) {
  if (!defaults.local_theta) return {read_rotary(config, head_dim, defaults, "")};
  const Fields by_type = config.object("rope_parameters");
  for (const char* type : {kFull, kSliding}) static_cast<void>(by_type.has(type));
  by_type.reject_unknown();
  return {read_rotary(config, head_dim, defaults, kFull),
          read_rotary(config, head_dim, defaults, kSliding)};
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
    if (rope.contains(kPartialRotary)) config[kPartialRotary] = rope[kPartialRotary];
    write_rope_scaling(config, std::move(rope));
  }
}

void check_head_dim(const Fields& config, const std::string& key, int64_t head_dim) {
  constexpr int64_t kMaxHeadDim = int64_t{1} << 16;
  if (head_dim > kMaxHeadDim)
    config.fail(key, formatted("must give a head_dim of at most {}", kMaxHeadDim));
}

}  // namespace burnish::models
