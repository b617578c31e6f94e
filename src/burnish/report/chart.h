#pragma once

#include <vector>

#include "burnish/report/markup.h"

/// Charts in SVG, which need no script.
namespace burnish::report {

struct Point {
  double step = 0;
  double value = 0;
};

struct Curve {
  std::string name;
  size_t colour = 0;
  bool is_dashed = false;
  std::vector<Point> points;  // finite, in order
};

using Show = std::string (*)(double);
std::string number_text(double value);

/// A long curve is drawn as the means of short stretches, over a band from their least to their
/// greatest, so that no spike is lost. Empty if there are no points.
Html line_chart(const std::string& title, const std::vector<Curve>& curves, Show show = number_text,
                bool from_zero = false);

struct Bar {
  std::string label;
  double size = 0;
  std::string text;
  size_t colour = 0;
};

Html bar_chart(const std::string& title, const std::vector<Bar>& bars);
/// A name with its colour before it.
Html keyed(const std::string& name, size_t colour, bool is_dashed = false);

}  // namespace burnish::report
