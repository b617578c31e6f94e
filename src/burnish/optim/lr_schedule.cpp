#include "burnish/optim/lr_schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"

namespace burnish::optim {
namespace {

/// The share of the peak rate at a step.
using Curve = std::function<double(double step)>;

struct Setting {
  Fields arguments;
  double rate;
  double warmup;
  double total;

  /// Rises in a line from 0 during the warm-up, and then follows `decay(progress from 0 to 1)`.
  [[nodiscard]] Curve warm_then(std::function<double(double)> decay) const {
    return [decay = std::move(decay), warmup = warmup,
            span = std::max(total - warmup, 1.0)](double step) {
      return step < warmup ? step / warmup : decay((step - warmup) / span);
    };
  }

  [[nodiscard]] double floor_share() const {
    require(arguments.has("min_lr") != arguments.has("min_lr_rate"),
            "This schedule needs exactly one of min_lr and min_lr_rate in lr_scheduler_kwargs.");
    return arguments.get("min_lr_rate", arguments.get("min_lr", 0.0) / rate);
  }
};

double wave(double cycles) { return (1 + std::cos(2 * std::numbers::pi * cycles)) / 2; }

Curve constant(const Setting& /*setting*/) {
  return [](double /*step*/) { return 1.0; };
}

Curve constant_with_warmup(const Setting& s) { return s.warm_then(constant(s)); }

Curve linear(const Setting& s) {
  return s.warm_then([](double progress) { return 1 - progress; });
}

Curve cosine_above(const Setting& s, double floor) {
  return s.warm_then([floor, cycles = s.arguments.get("num_cycles", 0.5)](double progress) {
    return std::lerp(floor, 1.0, wave(cycles * progress));
  });
}

Curve cosine(const Setting& s) { return cosine_above(s, s.arguments.get("min_lr_rate", 0.0)); }

Curve cosine_with_min_lr(const Setting& s) { return cosine_above(s, s.floor_share()); }

/// Counts steps from 1, so the first update's rate is not 0.
Curve cosine_warmup_with_min_lr(const Setting& s) {
  return [curve = cosine_with_min_lr(s), start = s.arguments.find<double>("warmup_lr_rate"),
          warmup = s.warmup](double step) {
    if (start && step < warmup) return std::lerp(*start, 1.0, step / std::max(warmup - 1, 1.0));
    return curve(step + 1);
  };
}

Curve cosine_with_restarts(const Setting& s) {
  return s.warm_then([cycles = s.arguments.get("num_cycles", 1.0)](double progress) {
    return wave(std::fmod(cycles * progress, 1.0) / 2);
  });
}

Curve polynomial(const Setting& s) {
  const double end = s.arguments.get("lr_end", 1e-7);
  if (end >= s.rate) s.arguments.fail("lr_end", "must be below learning_rate");
  return s.warm_then(
      [floor = end / s.rate, power = s.arguments.get("power", 1.0)](double progress) {
        return std::lerp(floor, 1.0, std::pow(1 - progress, power));
      });
}

Curve inverse_sqrt(const Setting& s) {
  return [warmup = s.warmup, timescale = s.arguments.positive(
                                 "timescale", s.warmup > 0 ? s.warmup : 10000)](double step) {
    return step < warmup ? step / warmup : std::sqrt(timescale / (step - warmup + timescale));
  };
}

Curve warmup_stable_decay(const Setting& s) {
  const auto decay = s.arguments.get<double>("num_decay_steps");
  const double decay_start =
      s.warmup + s.arguments.get("num_stable_steps", s.total - s.warmup - decay);
  const size_t rise = s.arguments.choice("warmup_type", {"linear", "cosine", "1-sqrt"}, 0);
  const size_t fall = s.arguments.choice("decay_type", {"linear", "cosine", "1-sqrt"}, 1);
  const double floor = s.arguments.get("min_lr_ratio", 0.0);
  const double cycles = s.arguments.get("num_cycles", 0.5);
  return [=, warmup = s.warmup](double step) {
    if (step < warmup) {
      const double p = step / warmup;
      return std::lerp(floor, 1.0, std::array{p, 1 - wave(p / 2), 1 - std::sqrt(1 - p)}.at(rise));
    }
    if (step < decay_start) return 1.0;
    if (step >= decay_start + decay) return floor;
    const double p = (step - decay_start) / std::max(decay, 1.0);
    return std::lerp(floor, 1.0, std::array{1 - p, wave(cycles * p), 1 - std::sqrt(p)}.at(fall));
  };
}

/// DeepSpeed's schedules count from -1, and by default warm up along a logarithm. `after` takes the
/// step, the steps of warm-up and the total.
Curve deepspeed_curve(const Setting& s, double start, double before_start,
                      std::function<double(double, double, double)> after) {
  const bool by_log = s.arguments.choice("warmup_type", {"log", "linear"}) == 0;
  return [=, after = std::move(after), warmup = std::max(s.warmup, 2.0),
          total = s.arguments.positive("total_num_steps", std::max(s.total, 1.0))](double update) {
    const double step = update - 1;
    if (step < 0) return before_start;
    if (step >= warmup) return after(step, warmup, total);
    return std::lerp(start, 1.0, by_log ? std::log(step + 1) / std::log(warmup) : step / warmup);
  };
}

Curve deepspeed_warmup(const Setting& s) {
  const double floor = s.arguments.non_negative("warmup_min_lr", 0) / s.rate;
  return deepspeed_curve(s, floor, floor, [](double, double, double) { return 1.0; });
}

Curve deepspeed_decay(const Setting& s) {
  const double floor = s.arguments.non_negative("warmup_min_lr", 0) / s.rate;
  return deepspeed_curve(s, floor, floor, [floor](double step, double warmup, double total) {
    return std::lerp(floor, 1.0, std::max(total - step, 0.0) / std::max(total - warmup, 1.0));
  });
}

Curve deepspeed_cosine(const Setting& s) {
  const double floor = s.arguments.fraction("cos_min_ratio", 1e-4);
  const auto fall = [floor](double step, double warmup, double total) {
    const double progress = (step - warmup + 1) / std::max(total - warmup, 1.0);
    return std::lerp(floor, 1.0, wave(std::min(progress, 1.0) / 2));
  };
  return deepspeed_curve(s, s.arguments.fraction("warmup_min_ratio", 0), 0, fall);
}

}  // namespace

LrSchedule make_lr_schedule(const LrScheduleOptions& options, int64_t total_steps) {
  constexpr std::array kCurves{linear,
                               cosine,
                               cosine_with_restarts,
                               polynomial,
                               constant,
                               constant_with_warmup,
                               inverse_sqrt,
                               cosine_with_min_lr,
                               cosine_warmup_with_min_lr,
                               warmup_stable_decay,
                               deepspeed_warmup,
                               deepspeed_decay,
                               deepspeed_cosine};
  const size_t kind =
      Fields({{"lr_scheduler_type", options.type}}, "Options")
          .choice("lr_scheduler_type",
                  {"linear", "cosine", "cosine_with_restarts", "polynomial", "constant",
                   "constant_with_warmup", "inverse_sqrt", "cosine_with_min_lr",
                   "cosine_warmup_with_min_lr", "warmup_stable_decay", "WarmupLR", "WarmupDecayLR",
                   "WarmupCosineLR"});
  const auto total = static_cast<double>(total_steps);
  const double warmup = options.warmup_steps;
  const Setting setting{Fields::parse(options.kwargs, "lr_scheduler_kwargs"), options.learning_rate,
                        warmup < 1 ? std::ceil(warmup * total) : std::floor(warmup), total};
  const Curve curve = kCurves.at(kind)(setting);
  setting.arguments.reject_unknown();
  return [curve, rate = options.learning_rate](int64_t update) {
    return rate == 0 ? 0 : rate * std::max(curve(static_cast<double>(update)), 0.0);
  };
}

}  // namespace burnish::optim
