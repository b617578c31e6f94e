#include "burnish/core/fields.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "burnish/core/error.h"

namespace burnish {
namespace {

constexpr int kMaxNesting = 64;
constexpr uintmax_t kMaxFileBytes = uintmax_t{256} << 20;

bool convert(const Json& json, bool& value) {
  return json.is_boolean() && (json.get_to(value), true);
}

bool convert(const Json& json, double& value) {
  return json.is_number() && (json.get_to(value), true);
}

bool convert(const Json& json, std::string& value) {
  return json.is_string() && (json.get_to(value), true);
}

bool convert(const Json& json, int64_t& value) {
  if (!json.is_number()) return false;
  const auto real = json.get<double>();
  if (real != std::floor(real) || std::abs(real) >= 0x1p63) return false;
  json.get_to(value);
  return true;
}

template <class T>
bool convert(const Json& json, std::vector<T>& values) {
  return json.is_array() && std::ranges::all_of(json, [&](const Json& item) {
           return convert(item, values.emplace_back());
         });
}

std::string type_name_of(bool /*unused*/) { return "true or false"; }
std::string type_name_of(double /*unused*/) { return "a number"; }
std::string type_name_of(int64_t /*unused*/) { return "an integer"; }
std::string type_name_of(const std::string& /*unused*/) { return "text"; }
template <class T>
std::string type_name_of(const std::vector<T>& /*unused*/) {
  return "a list, each item " + type_name_of(T{});
}

/// Formats " = VALUE" for an error message, or nothing if the value may hold a secret: any object,
/// and any string unless `with_text`.
std::string format_value(const Json* value, bool with_text) {
  constexpr size_t kMaxLength = 80;
  const auto is_safe = [&](const Json& item) {
    return item.is_primitive() && (with_text || !item.is_string());
  };
  if (value == nullptr ||
      !(value->is_array() ? std::ranges::all_of(*value, is_safe) : is_safe(*value)))
    return "";
  const std::string text = value->dump(-1, ' ', true, Json::error_handler_t::replace);
  return " = " + (text.size() > kMaxLength ? text.substr(0, kMaxLength) + "..." : text);
}

}  // namespace

Json parse_json(std::string_view text, const std::string& source) {
  // Copying and printing JSON are recursive, so limit the depth to prevent a stack overflow.
  const auto bound_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    require(depth <= kMaxNesting, "{} nests deeper than {} levels, so it is probably damaged.",
            source, kMaxNesting);
    return true;
  };
  try {
    return Json::parse(text, bound_depth);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    const std::string_view cause = what.substr(what.find("] ") + 2);
    reject("{} is not valid JSON ({}). Fix it, or download it again.", source,
           cause.substr(0, cause.find("; last read")));
  }
}

Fields::Fields(Json object, std::string source)
    : object_(std::make_shared<const Json>(std::move(object))), source_(std::move(source)) {
  require(object_->is_object(), "{} must be a JSON object, but is of type {}.", source_,
          object_->type_name());
}

Fields Fields::parse(std::string_view text, const std::string& source) {
  return {parse_json(text, source), source};
}

Fields Fields::read(const std::filesystem::path& file) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(file, error);
  require(!error, "{} cannot be read: {}. Check the path, or fetch the file again.", file.string(),
          error.message());
  require(size <= kMaxFileBytes,
          "{} is over the limit of {} MiB for a JSON file. Check that it is the right file.",
          file.string(), kMaxFileBytes >> 20);
  const std::ifstream stream(file, std::ios::binary);
  require(stream.good(), "{} cannot be opened. Check its permissions.", file.string());
  std::ostringstream text;
  text << stream.rdbuf();
  return parse(text.str(), file.string());
}

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

const Json* Fields::lookup(const std::string& key) const {
  accessed_.insert(key);
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Fields::has(const std::string& key) const { return lookup(key) != nullptr; }

bool Fields::contains(const std::string& key) const { return object_->contains(key); }

bool Fields::is_string(const std::string& key) const {
  const Json* value = lookup(key);
  return value != nullptr && value->is_string();
}

template <class T>
std::optional<T> Fields::find(const std::string& key) const {
  const Json* json = lookup(key);
  if (json == nullptr) return std::nullopt;
  T value{};
  if (!convert(*json, value))
    reject("{}: `{}`{} must be {}.", source_, key, format_value(json, false), type_name_of(value));
  return value;
}

template std::optional<bool> Fields::find(const std::string&) const;
template std::optional<int64_t> Fields::find(const std::string&) const;
template std::optional<double> Fields::find(const std::string&) const;
template std::optional<std::string> Fields::find(const std::string&) const;
template std::optional<std::vector<int64_t>> Fields::find(const std::string&) const;
template std::optional<std::vector<double>> Fields::find(const std::string&) const;
template std::optional<std::vector<std::string>> Fields::find(const std::string&) const;

int64_t Fields::size(const std::string& key, std::optional<int64_t> fallback) const {
  const auto value = fallback ? get<int64_t>(key, *fallback) : get<int64_t>(key);
  if (value < 1 || value > std::numeric_limits<int32_t>::max()) {
    fail(key, "must be from 1 to 2147483647");
  }
  return value;
}

double Fields::positive(const std::string& key, std::optional<double> fallback) const {
  const auto value = fallback ? get<double>(key, *fallback) : get<double>(key);
  if (value <= 0) fail(key, "must be above 0");
  return value;
}

std::optional<int64_t> Fields::bytes(const std::string& key) const {
  auto text = find<std::string>(key);
  if (!text) return std::nullopt;
  std::erase(*text, ' ');
  std::ranges::transform(*text, text->begin(), [](unsigned char c) { return std::toupper(c); });
  const std::map<std::string_view, double> units{{"", 1},        {"KB", 1e3},     {"MB", 1e6},
                                                 {"GB", 1e9},    {"KIB", 0x1p10}, {"MIB", 0x1p20},
                                                 {"GIB", 0x1p30}};
  double number = 0;
  const auto unit =
      units.find(std::from_chars(text->data(), text->data() + text->size(), number).ptr);
  const bool valid =
      unit != units.end() && number * unit->second >= 1 && number * unit->second < 1e18;
  if (!valid) fail(key, "must be a size, such as 5GB");
  return static_cast<int64_t>(number * unit->second);
}

double Fields::non_negative(const std::string& key, double fallback) const {
  const auto value = get<double>(key, fallback);
  if (value < 0) fail(key, "must not be negative");
  return value;
}

double Fields::fraction(const std::string& key, double fallback) const {
  const auto value = get<double>(key, fallback);
  if (value < 0 || value > 1) fail(key, "must be from 0 to 1");
  return value;
}

double Fields::probability(const std::string& key, double fallback) const {
  const auto value = get<double>(key, fallback);
  if (value < 0 || value >= 1) fail(key, "must be at least 0 and below 1");
  return value;
}

size_t Fields::choice(const std::string& key, std::span<const std::string_view> choices,
                      size_t fallback) const {
  if (fallback < choices.size()) defaults_.try_emplace(key, std::string(choices[fallback]));
  const auto text = find<std::string>(key);
  if (!text) return fallback;
  const auto found = std::ranges::find(choices, *text);
  if (found == choices.end()) {
    fail(key, formatted("is not supported. Use one of: {}",
                        joined(std::vector<std::string>(choices.begin(), choices.end()))));
  }
  return found - choices.begin();
}

Fields Fields::object(const std::string& key) const {
  const Json* value = lookup(key);
  return {value != nullptr ? *value : Json::object(), formatted("{}, in `{}`", source_, key)};
}

void Fields::reject_if_set(const std::string& key) const {
  const Json* value = lookup(key);
  if (value == nullptr || value->empty() || *value == false || *value == 0) return;
  reject(
      "{}: `{}`{} asks for something that Burnish does not implement, and ignoring it would change "
      "the result. Use a model or setting without it.",
      source_, key, format_value(value, false));
}

void Fields::reject_unknown() const {
  std::vector<std::string> unknown;
  for (const std::string& key : keys()) {
    if (!was_accessed(key) && has(key)) unknown.push_back("`" + key + "`");
  }
  if (unknown.empty()) return;
  reject("{}: {} {}.", source_, joined(unknown),
         unknown.size() == 1 ? "is not a known field. Check its spelling, or remove it"
                             : "are not known fields. Check their spelling, or remove them");
}

void Fields::fail(const std::string& key, std::string_view problem) const {
  reject("{}: `{}`{} {}.", source_, key, format_value(lookup(key), true), problem);
}

}  // namespace burnish
