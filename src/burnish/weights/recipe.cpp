#include "burnish/weights/recipe.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/model.h"

namespace burnish::weights {
namespace {

const std::vector<std::string> kParameterNames{"weight",      "density",   "epsilon", "t",
                                               "lambda",      "normalize", "rescale", "scale",
                                               "filter_wise", "int8_mask"};

/// YAML 1.1 parses 1e-3 as a string.
std::optional<double> number_in(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  if (value.is_number()) return value.get<double>();
  if (!value.is_string()) return {};
  const auto& text = value.get_ref<const std::string&>();
  double number = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || stop != text.data() + text.size() || !std::isfinite(number))
    return {};
  return number;
}

std::vector<double> numbers_in(const Fields& fields, const std::string& key) {
  const Json given = fields.has(key) ? fields.json()[key] : Json::array();
  std::vector<double> numbers;
  for (const Json& item : given.is_array() ? given : Json::array({given})) {
    const auto number = number_in(item);
    if (!number)
      fields.fail(
          key, "must be a number, a list of numbers, or a list of rules with `filter` and `value`");
    numbers.push_back(*number);
  }
  if (numbers.empty()) fields.fail(key, "has no value. Give it one");
  return numbers;
}

std::vector<Fields> entries_of(const Fields& fields, const std::string& key) {
  if (!fields.has(key) || !fields.json()[key].is_array() || fields.json()[key].empty())
    fields.fail(key, "must be a list with at least one entry");
  std::vector<Fields> entries;
  for (const Json& entry : fields.json()[key])
    entries.emplace_back(entry,
                         formatted("{}, entry {} of {}", fields.source(), entries.size() + 1, key));
  return entries;
}

Recipe::Source read_source(const Fields& fields, bool has_range) {
  Recipe::Source source{
      fields.get<std::string>("model"), {}, MergeParameters(fields), fields.source()};
  if (has_range) {
    const auto range = fields.get<std::vector<int64_t>>("layer_range");
    if (range.size() != 2 || range[0] < 0 || range[1] <= range[0])
      fields.fail("layer_range",
                  "must be the first layer and the one after the last, such as [0, 12]");
    source.layers = {range[0], range[1] - range[0]};
  }
  fields.reject_unknown();
  return source;
}

/// Adds the base model if it is not listed, and checks the number of models for the method.
void finalize_slice(Recipe::Slice& slice, const Recipe& recipe, const Fields& fields) {
  std::set<std::string> names;
  for (const Recipe::Source& source : slice.sources)
    require(names.insert(source.model).second, "{}: {} is listed twice. Keep one.", source.location,
            source.model);
  const MergeMethod method = recipe.method;
  const bool needs_base = method != MergeMethod::kLinear && method != MergeMethod::kPassthrough;
  if (needs_base && slice.base.empty())
    fields.fail("base_model",
                formatted("is missing, and {} needs one. Add it", recipe.method_name));
  if (needs_base && names.insert(slice.base).second) {
    const Recipe::Source& first = slice.sources[0];
    slice.sources.push_back({slice.base, first.layers, MergeParameters(Fields(Json::object(), "")),
                             fields.source() + ", base_model"});
  }
  const auto require_count = [&](bool condition, const char* expected) {
    require(condition, "{}: {} takes {}, but there are {} in all. Change the models or the method.",
            fields.source(), recipe.method_name, expected, names.size());
  };
  // A slice with one model is a copy of it, whatever the method.
  if (names.size() == 1 && slice.sources[0].layers) return;
  if (method == MergeMethod::kPassthrough)
    require_count(names.size() == 1, "one model for each slice");
  if (method == MergeMethod::kSlerp)
    require_count(names.size() == 2, "the base and one other model");
  if (method == MergeMethod::kModelStock)
    require_count(names.size() > 2, "the base and at least two other models");
  if (needs_base) require_count(names.size() > 1, "the base and at least one other model");
}

}  // namespace

MergeParameters::MergeParameters(const Fields& owner) {
  const Fields fields = owner.object("parameters");
  location_ = owner.source();
  for (const std::string& name : fields.keys()) {
    if (std::ranges::count(kParameterNames, name) == 0)
      fields.fail(name, "is not a merge parameter. Choose from: " + joined(kParameterNames));
    const Json& value = fields.json()[name];
    if (!value.is_array() || value.empty() || !value[0].is_object()) {
      rules_[name].push_back({"", numbers_in(fields, name)});
      continue;
    }
    for (const Fields& rule : entries_of(fields, name)) {
      const auto filter = rule.get<std::string>("filter", "");
      rules_[name].push_back({filter == "*" ? "" : filter, numbers_in(rule, "value")});
      rule.reject_unknown();
    }
  }
}

std::optional<double> MergeParameters::find(const std::string& name, const std::string& tensor,
                                            double depth) const {
  const auto found = rules_.find(name);
  if (found == rules_.end()) return {};
  for (const Rule& rule : found->second) {
    if (tensor.find(rule.filter) == std::string::npos) continue;
    rule.used = true;
    const double position = depth * static_cast<double>(rule.values.size() - 1);
    const auto below = static_cast<size_t>(position);
    return std::lerp(rule.values[below], rule.values[std::min(below + 1, rule.values.size() - 1)],
                     position - static_cast<double>(below));
  }
  return {};
}

void MergeParameters::report_unused(std::vector<std::string>& notices) const {
  for (const auto& [name, rules] : rules_) {
    for (const Rule& rule : rules) {
      if (rule.used || (rule.filter.empty() && rules.size() > 1)) continue;
      notices.push_back(formatted(
          "{}: no effect from {}{}: it applies to no tensor of this merge.", location_, name,
          rule.filter.empty() ? "" : formatted(" with the filter '{}'", rule.filter)));
    }
  }
}

Recipe::Recipe(const Fields& fields)
    : method(static_cast<MergeMethod>(fields.choice(
          "merge_method", {"linear", "slerp", "model_stock", "passthrough", "task_arithmetic",
                           "ties", "dare_linear", "dare_ties", "della_linear", "della"}))),
      method_name(fields.get<std::string>("merge_method")),
      parameters(fields) {
  for (const char* key : {"dtype", "out_dtype"}) {
    if (!fields.has(key)) continue;
    const auto name = fields.get<std::string>(key);
    dtype = models::dtype_from_name(name.starts_with("torch.") ? name.substr(name.find('.') + 1)
                                                               : name);
  }
  fields.reject_if_set("modules");
  const auto base = fields.get<std::string>("base_model", "");
  const bool sliced = fields.has("slices");
  require(sliced != fields.has("models"),
          "{} must have either `models` or `slices`. Give exactly one of them.", fields.source());
  fields.reject_unknown();
  for (const Fields& entry : sliced ? entries_of(fields, "slices") : std::vector{fields}) {
    Slice slice{{},
                entry.get("base_model", base),
                sliced ? MergeParameters(entry) : MergeParameters(Fields(Json::object(), ""))};
    for (const Fields& source : entries_of(entry, sliced ? "sources" : "models"))
      slice.sources.push_back(read_source(source, sliced));
    entry.reject_unknown();
    finalize_slice(slice, *this, entry);
    slices.push_back(std::move(slice));
  }
}

}  // namespace burnish::weights
