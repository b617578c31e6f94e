#include <array>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>

#include "fuzz.h"

namespace burnish::testing {
namespace {

constexpr int64_t kInt64Max = std::numeric_limits<int64_t>::max();
constexpr std::array<int64_t, 15> kEdges{0,         1,         2,         3,         -1,
                                         7,         64,        255,       1LL << 16, INT32_MAX,
                                         INT32_MIN, 1LL << 32, 1LL << 62, kInt64Max, -kInt64Max};
constexpr std::array kFractions{0.5, -0.5, 0.999, 1e-30, 1e30, 1e300, 2.5};
constexpr std::array kEdgeStrings{
    "",  ".",  "..", "../a.safetensors", "/",          "a/../b", "(",
    "[", "{}", "\\", "%s{0}\n",          "all-linear", ".*",     "auto"};

void add_words(const std::string& source, std::set<std::string>& words) {
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
  for (size_t at = source.find('"'); at != std::string::npos; at = source.find('"', at + 1)) {
    const size_t end = source.find_first_not_of(kLetters, at + 1);
    if (end != std::string::npos && source[end] == '"')
      words.insert(source.substr(at + 1, end - at - 1));
  }
}

/// Collects the value and all its descendants.
void collect(Json& value, std::vector<Json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& item : value) collect(item, all);
}

}  // namespace

Mutator::Mutator(uint64_t seed, const std::vector<std::string>& sources) : random_(seed) {
  std::set<std::string> words(kEdgeStrings.begin(), kEdgeStrings.end());
  for (const std::string& name : sources) {
    const store::Path path = store::Path(BURNISH_SOURCE_DIR) / "src" / "burnish" / name;
    // A path that has gone stale would silently weaken the dictionary.
    if (!std::filesystem::exists(path))
      throw std::invalid_argument(path.string() + " does not exist");
    if (!std::filesystem::is_directory(path)) {
      add_words(text_of(path), words);
      continue;
    }
    for (const auto& entry : std::filesystem::recursive_directory_iterator(path)) {
      if (entry.is_regular_file()) add_words(text_of(entry.path()), words);
    }
  }
  words_.assign(words.begin(), words.end());
}

void Mutator::record_fields(const store::Files& files) {
  for (const auto& [name, bytes] : files) {
    Json root = Json::parse(bytes, nullptr, false);
    std::vector<Json*> all;
    collect(root, all);
    for (const Json* value : all) {
      if (!value->is_object()) continue;
      for (const auto& item : value->items()) fields_.emplace_back(item.key(), item.value().dump());
    }
  }
}

int64_t Mutator::near(int64_t number) {
  const auto bits = static_cast<uint64_t>(number);
  const std::array<uint64_t, 6> choices{bits + 1, bits - 1, bits * 2,
                                        bits / 2, 0 - bits, below(40)};
  return below(3) == 0 ? any_of(kEdges) : static_cast<int64_t>(any_of(choices));
}

Json Mutator::any_value(int depth) {
  switch (below(depth < 2 ? 9 : 7)) {
    case 0: return nullptr;
    case 1: return below(2) == 0;
    case 2: return any_of(kFractions);
    case 3:
    case 4: return near(4);
    case 5: return any_of(kEdgeStrings);
    case 6: return any_of(words_);
    case 7: return Json::array_t(below(4), any_value(depth + 1));
    default: return Json::object({{any_of(words_), any_value(depth + 1)}});
  }
}

void Mutator::mutate_json(Json& root) {
  std::vector<Json*> all;
  collect(root, all);
  if (below(8) == 0) {  // Sizes that are valid alone may overflow when multiplied.
    const int64_t large = (int64_t{1} << std::min<size_t>(10 + below(32), 31)) - 1;
    for (Json* size : all) {
      if (size->is_number_integer() && below(5) == 0) *size = large;
    }
    return;
  }
  Json& value = below(4) == 0 ? root : *any_of(all);
  const size_t mutation = below(8);
  if (value.is_object() && mutation < 3) {
    value[any_of(words_)] = any_value();
  } else if (value.is_object() && mutation < 5 && !fields_.empty()) {
    const auto& [key, text] = any_of(fields_);
    value[key] = Json::parse(text);
  } else if (value.is_structured() && !value.empty() && mutation < 7) {
    const auto item = std::next(value.begin(), static_cast<int64_t>(below(value.size())));
    Json moved = *item;
    if (value.is_array() && mutation < 3) return value.push_back(std::move(moved));
    value.erase(item);
    if (value.is_object() && mutation == 6) value[any_of(words_)] = std::move(moved);
  } else if (value.is_number_integer() && mutation < 7) {
    value = near(value.get<int64_t>());
  } else if (value.is_boolean() && mutation < 7) {
    value = !value.get<bool>();
  } else if (value.is_string() && mutation < 6) {
    value = any_of(words_);
  } else {
    value = any_value();
  }
}

void Mutator::mutate_bytes(std::string& bytes) {
  const size_t at = below(bytes.size() + 1);
  const size_t mutation = below(8);
  // Arrays are aligned to their start or, after a header of odd length, to their end.
  const size_t width = size_t{1} << below(4);
  const size_t start = at / width * width + (below(2) == 0 ? 0 : bytes.size() % width);
  if (mutation < 4 && start + width <= bytes.size()) {
    int64_t number = 0;
    std::memcpy(&number, &bytes[start], width);
    number = near(number);
    std::memcpy(&bytes[start], &number, width);
  } else if (mutation == 4) {
    bytes.resize(at);
  } else if (mutation == 5) {
    bytes.erase(at, 1 + below(16));
  } else if (mutation == 6) {
    bytes.insert(at, bytes.substr(below(bytes.size() + 1), below(64)));
  } else {
    bytes.insert(at, any_of(words_));
  }
}

void Mutator::mutate(store::Files& files) {
  for (size_t left = size_t{1} << below(3); left > 0; --left) {
    std::string& bytes = any_of(files).second;
    Json root = Json::parse(bytes, nullptr, false);
    if (root.is_discarded() || below(20) == 0) {
      mutate_bytes(bytes);
    } else {
      mutate_json(root);
      bytes = root.dump(-1, ' ', false, Json::error_handler_t::replace);
    }
  }
}

}  // namespace burnish::testing
