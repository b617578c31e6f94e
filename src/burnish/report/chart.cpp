#include "burnish/report/chart.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "burnish/core/error.h"

namespace burnish::report {
namespace {

constexpr double kWidth = 480;
constexpr double kHeight = 230;
constexpr double kLeft = 62;
constexpr double kRight = kWidth - 18;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 24;
constexpr size_t kMostPoints = 400;
constexpr size_t kMostMarks = 30;
constexpr size_t kColours = 8;  // in the page's style

std::string place(double value) { return formatted("{:.1f}", value); }
std::string colour_class(size_t colour) { return formatted("c{}", colour % kColours); }

/// Takes values to places between two ends.
class Axis {
 public:
  Axis(double least, double most, double from, double to) : from_(from), to_(to) {
    const double margin = most - least > 1e-6 * std::abs(most) ? 0
                          : most != 0                          ? std::abs(most) / 10
                                                               : 1;
    least_ = least - margin;
    most_ = most + margin;
  }

  [[nodiscard]] double at(double value) const {
    return from_ + (value - least_) / (most_ - least_) * (to_ - from_);
  }
  /// Some round values, which are no closer than `finest`.
  [[nodiscard]] std::vector<double> ticks(double finest = 0) const {
    const double rough = std::max((most_ - least_) / 5.5, finest);
    double step = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {2.0, 2.5, 2.0}) step *= step < rough ? factor : 1;
    std::vector<double> all;
    const double first = std::ceil(least_ / step);
    for (int i = 0; i < 12 && (first + i) * step <= most_; ++i)
      all.push_back((first + i) * step + 0.0);
    return all;
  }

 private:
  double least_ = 0;
  double most_ = 0;
  double from_;
  double to_;
};

struct Stretch {
  Point mean;
  double least = 0;
  double most = 0;
};

std::vector<Stretch> stretches_of(std::span<const Point> points) {
  const size_t count = std::min(points.size(), kMostPoints);
  std::vector<Stretch> all;
  for (size_t i = 0; i < count; ++i) {
    const size_t first = points.size() * i / count;
    const auto own = points.subspan(first, points.size() * (i + 1) / count - first);
    const auto [least, most] = std::ranges::minmax(own, {}, &Point::value);
    Stretch& next = all.emplace_back(Point{}, least.value, most.value);
    for (const Point& point : own) {
      next.mean.step += point.step / static_cast<double>(own.size());
      next.mean.value += point.value / static_cast<double>(own.size());
    }
  }
  return all;
}

Html drawn(const Curve& curve, const Axis& x, const Axis& y) {
  const std::vector<Stretch> stretches = stretches_of(curve.points);
  const auto corner = [&](const Stretch& at, double value) {
    return formatted("{:.1f},{:.1f} ", x.at(at.mean.step), y.at(value));
  };
  std::string line;
  std::string band;
  Html marks;
  for (const Stretch& at : stretches) {
    line += corner(at, at.mean.value);
    band.insert(0, corner(at, at.least)).append(corner(at, at.most));
    if (stretches.size() > kMostMarks) continue;
    marks += Html::tag(
        "circle", {},
        {{"cx", place(x.at(at.mean.step))}, {"cy", place(y.at(at.mean.value))}, {"r", "2.5"}});
  }
  if (stretches.size() < curve.points.size()) marks += Html::tag("polygon", {}, {{"points", band}});
  return Html::tag("g", marks + Html::tag("polyline", {}, {{"points", line}}),
                   {{"class", colour_class(curve.colour) + (curve.is_dashed ? " dashed" : "")}});
}

Html grid(const Axis& x, const Axis& y, Show show) {
  Html all;
  for (const double tick : y.ticks()) {
    const std::string at = place(y.at(tick));
    all += Html::tag("line", {},
                     {{"x1", place(kLeft)}, {"x2", place(kRight)}, {"y1", at}, {"y2", at}});
    all += Html::tag("text", show(tick), {{"x", place(kLeft - 6)}, {"y", at}, {"class", "value"}});
  }
  for (const double tick : x.ticks(1))
    all += Html::tag("text", formatted("{:.0f}", tick),
                     {{"x", place(x.at(tick))}, {"y", place(kHeight - 6)}});
  return all;
}

/// Columns that tell the nearest values to a pointer that rests on them.
Html readings(const std::vector<Curve>& curves, double first, double last, const Axis& x,
              Show show) {
  const int count = static_cast<int>(std::clamp(last - first + 1, 1.0, 40.0));
  const double width = (kRight - kLeft) / std::max(count - 1, 1);
  Html all;
  for (int column = 0; column < count; ++column) {
    const double step = first + (last - first) * column / std::max(count - 1, 1);
    std::vector<std::string> lines;
    for (const Curve& curve : curves) {
      if (curve.points.empty()) continue;
      auto next = std::ranges::lower_bound(curve.points, step, {}, &Point::step);
      if (next == curve.points.end() ||
          (next != curve.points.begin() && next->step - step > step - next[-1].step))
        --next;
      lines.push_back(
          formatted("{}: {} at step {:.0f}", curve.name, show(next->value), next->step));
    }
    all += Html::tag("rect", Html::tag("title", joined(lines, "\n")),
                     {{"x", place(x.at(step) - width / 2)},
                      {"y", place(kTop)},
                      {"width", place(width)},
                      {"height", place(kBottom - kTop)}});
  }
  return all;
}

}  // namespace

std::string number_text(double value) {
  const bool is_long = std::abs(value) >= 1000 && std::abs(value) < 1e7;
  return is_long ? formatted("{:.0f}", value) : formatted("{:.4g}", value);
}

Html keyed(const std::string& name, size_t colour, bool is_dashed) {
  return Html::tag("span", name,
                   {{"class", "key " + colour_class(colour) + (is_dashed ? " dashed" : "")}});
}

Html line_chart(const std::string& title, const std::vector<Curve>& curves, Show show,
                bool from_zero) {
  Point least{INFINITY, from_zero ? 0 : INFINITY};
  Point most{-INFINITY, -INFINITY};
  for (const Curve& curve : curves) {
    for (const auto [step, value] : curve.points) {
      least = {std::min(least.step, step), std::min(least.value, value)};
      most = {std::max(most.step, step), std::max(most.value, value)};
    }
  }
  if (least.step > most.step) return {};
  const Axis x(least.step, most.step, kLeft, kRight);
  const Axis y(least.value, most.value, kBottom, kTop);
  Html picture = grid(x, y, show);
  Html legend;
  for (const Curve& curve : curves) {
    if (curve.points.empty()) continue;
    picture += drawn(curve, x, y);
    legend += keyed(curve.name, curve.colour, curve.is_dashed);
  }
  picture += readings(curves, least.step, most.step, x, show);
  const Html::Attributes frame{{"viewBox", formatted("0 0 {} {}", kWidth, kHeight)},
                               {"role", "img"},
                               {"aria-label", title + ", by step"}};
  return Html::tag("figure", Html::tag("figcaption", title) + Html::tag("svg", picture, frame) +
                                 Html::tag("p", legend));
}

Html bar_chart(const std::string& title, const std::vector<Bar>& bars) {
  if (bars.empty()) return {};
  const double most = std::max(std::ranges::max(bars, {}, &Bar::size).size, 1e-300);
  Html rows;
  for (const Bar& bar : bars) {
    const Html::Attributes look{
        {"class", colour_class(bar.colour)},
        {"style", formatted("width:{:.1f}%", 100 * std::max(bar.size, 0.0) / most)}};
    rows += Html::tag("span", bar.label) + Html::tag("div", Html::tag("i", {}, look)) +
            Html::tag("span", bar.text);
  }
  return Html::tag("figure",
                   Html::tag("figcaption", title) + Html::tag("div", rows, {{"class", "bars"}}));
}

}  // namespace burnish::report
