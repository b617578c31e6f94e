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

/// The fraction of the peak learning rate at a step.
using Curve = std::function<double(double step)>;

struct ScheduleInputs {
  Fields kwargs;
  double peak_lr;
  double warmup;
  double total;

  /// Linear warmup from 0, followed by `decay(progress)`, with progress from 0 to 1.
  [[nodiscard]] Curve with_warmup(std::function<double(double)> decay) const {
    return [decay = std::move(decay), warmup = warmup,
            span = std::max(total - warmup, 1.0)](double step) {
      return step < warmup ? step / warmup : decay((step - warmup) / span);
    };
  }

  [[nodiscard]] double min_lr_ratio() const {
    require(kwargs.has("min_lr") != kwargs.has("min_lr_rate"),
            "This schedule needs exactly one of min_lr and min_lr_rate in lr_scheduler_kwargs.");
    return kwargs.get("min_lr_rate", kwargs.get("min_lr", 0.0) / peak_lr);
  }
};

double raised_cosine(double cycles) { return (1 + std::cos(2 * std::numbers::pi * cycles)) / 2; }

Curve constant(const ScheduleInputs& /*inputs*/) {
  return [](double /*step*/) { return 1.0; };
}

Curve constant_with_warmup(const ScheduleInputs& s) { return s.with_warmup(constant(s)); }

Curve linear(const ScheduleInputs& s) {
  return s.with_warmup([](double progress) { return 1 - progress; });
}

Curve cosine_above(const ScheduleInputs& s, double floor) {
  return s.with_warmup([floor, cycles = s.kwargs.get("num_cycles", 0.5)](double progress) {
    return std::lerp(floor, 1.0, raised_cosine(cycles * progress));
  });
}

Curve cosine(const ScheduleInputs& s) { return cosine_above(s, s.kwargs.get("min_lr_rate", 0.0)); }

Curve cosine_with_min_lr(const ScheduleInputs& s) { return cosine_above(s, s.min_lr_ratio()); }

/// Counts steps from 1, so the first step's learning rate is not 0.
Curve cosine_warmup_with_min_lr(const ScheduleInputs& s) {
  return [curve = cosine_with_min_lr(s), start = s.kwargs.find<double>("warmup_lr_rate"),
          warmup = s.warmup](double step) {
    if (start && step < warmup) return std::lerp(*start, 1.0, step / std::max(warmup - 1, 1.0));
    return curve(step + 1);
  };
}

Curve cosine_with_restarts(const ScheduleInputs& s) {
  return s.with_warmup([cycles = s.kwargs.get("num_cycles", 1.0)](double progress) {
    return raised_cosine(std::fmod(cycles * progress, 1.0) / 2);
  });
}

Curve polynomial(const ScheduleInputs& s) {
  const double end = s.kwargs.get("lr_end", 1e-7);
  if (end >= s.peak_lr) s.kwargs.fail("lr_end", "must be below learning_rate");
  return s.with_warmup(
      [floor = end / s.peak_lr, power = s.kwargs.get("power", 1.0)](double progress) {
        return std::lerp(floor, 1.0, std::pow(1 - progress, power));
      });
}

Curve inverse_sqrt(const ScheduleInputs& s) {
  return [warmup = s.warmup, timescale = s.kwargs.positive(
                                 "timescale", s.warmup > 0 ? s.warmup : 10000)](double step) {
    return step < warmup ? step / warmup : std::sqrt(timescale / (step - warmup + timescale));
  };
}

Curve warmup_stable_decay(const ScheduleInputs& s) {
  const auto decay = s.kwargs.get<double>("num_decay_steps");
  const double decay_start =
      s.warmup + s.kwargs.get("num_stable_steps", s.total - s.warmup - decay);
  const size_t rise = s.kwargs.choice("warmup_type", {"linear", "cosine", "1-sqrt"}, 0);
  const size_t fall = s.kwargs.choice("decay_type", {"linear", "cosine", "1-sqrt"}, 1);
  const double floor = s.kwargs.get("min_lr_ratio", 0.0);
  const double cycles = s.kwargs.get("num_cycles", 0.5);
  return [=, warmup = s.warmup](double step) {
    if (step < warmup) {
      const double p = step / warmup;
      return std::lerp(floor, 1.0,
                       std::array{p, 1 - raised_cosine(p / 2), 1 - std::sqrt(1 - p)}.at(rise));
    }
    if (step < decay_start) return 1.0;
    if (step >= decay_start + decay) return floor;
    const double p = (step - decay_start) / std::max(decay, 1.0);
    return std::lerp(floor, 1.0,
                     std::array{1 - p, raised_cosine(cycles * p), 1 - std::sqrt(p)}.at(fall));
  };
}

/// DeepSpeed's schedules count from -1, and by default warm up logarithmically. `after` takes the
/// step, the warmup steps and the total steps.
Curve deepspeed_curve(const ScheduleInputs& s, double start, double before_start,
                      std::function<double(double, double, double)> after) {
  const bool log_warmup = s.kwargs.choice("warmup_type", {"log", "linear"}) == 0;
  return
      [=, after = std::move(after), warmup = std::max(s.warmup, 2.0),
       total = s.kwargs.positive("total_num_steps", std::max(s.total, 1.0))](double global_step) {
        const double step = global_step - 1;
        if (step < 0) return before_start;
        if (step >= warmup) return after(step, warmup, total);
        return std::lerp(start, 1.0,
                         log_warmup ? std::log(step + 1) / std::log(warmup) : step / warmup);
      };
}

Curve deepspeed_warmup(const ScheduleInputs& s) {
  const double floor = s.kwargs.non_negative("warmup_min_lr", 0) / s.peak_lr;
  return deepspeed_curve(s, floor, floor, [](double, double, double) { return 1.0; });
}

Curve deepspeed_decay(const ScheduleInputs& s) {
  const double floor = s.kwargs.non_negative("warmup_min_lr", 0) / s.peak_lr;
  return deepspeed_curve(s, floor, floor, [floor](double step, double warmup, double total) {
    return std::lerp(floor, 1.0, std::max(total - step, 0.0) / std::max(total - warmup, 1.0));
  });
}

Curve deepspeed_cosine(const ScheduleInputs& s) {
  const double floor = s.kwargs.fraction("cos_min_ratio", 1e-4);
  const auto fall = [floor](double step, double warmup, double total) {
    const double progress = (step - warmup + 1) / std::max(total - warmup, 1.0);
    return std::lerp(floor, 1.0, raised_cosine(std::min(progress, 1.0) / 2));
  };
  return deepspeed_curve(s, s.kwargs.fraction("warmup_min_ratio", 0), 0, fall);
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
  const ScheduleInputs inputs{Fields::parse(options.kwargs, "lr_scheduler_kwargs"),
                              options.learning_rate,
                              warmup < 1 ? std::ceil(warmup * total) : std::floor(warmup), total};
  const Curve curve = kCurves.at(kind)(inputs);
  inputs.kwargs.reject_unknown();
  return [curve, peak_lr = options.learning_rate](int64_t global_step) {
    return peak_lr == 0 ? 0 : peak_lr * std::max(curve(static_cast<double>(global_step)), 0.0);
  };
}

}  // namespace burnish::optim
