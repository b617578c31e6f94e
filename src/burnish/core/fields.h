#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace burnish {

/// Keeps the order of keys, so that a file written back reads as it came.
using Json = nlohmann::ordered_json;

/// Parses users' JSON. `place` names its source in the message.
Json parse_json(std::string_view text, const std::string& place);

/// Typed access to a JSON object that came from a user. A null value counts as a missing one, and
/// every error names the source and the field.
class Fields {
 public:
  Fields(Json object, std::string place);
  static Fields parse(std::string_view text, const std::string& place);
  static Fields read(const std::filesystem::path& file);

  [[nodiscard]] const Json& json() const { return *object_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] bool has(const std::string& key) const;
  /// Whether the key is there at all, even as null.
  [[nodiscard]] bool contains(const std::string& key) const;
  [[nodiscard]] bool is_string(const std::string& key) const;

  /// T is bool, int64_t, double, std::string, or a vector of one of the last three.
  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& key) const;

  template <class T>
  [[nodiscard]] T get(const std::string& key) const {
    auto value = find<T>(key);
    if (!value) fail(key, "is missing. Add it");
    return *std::move(value);
  }

  template <class T>
  [[nodiscard]] T get(const std::string& key, T fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  /// Overwrites `value` if the field is given.
  template <class T>
  void update(const std::string& key, T& value) const {
    value = get<T>(key, value);
  }
  template <class T>
  void update(const std::string& key, std::optional<T>& value) const {
    if (auto given = find<T>(key)) value = std::move(given);
  }

  /// A size: a whole number from 1 to 2^31 - 1.
  [[nodiscard]] int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;
  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const;
  [[nodiscard]] double non_negative(const std::string& key, double fallback) const;
  /// From a number of bytes with one of transformers' units, such as "5GB".
  [[nodiscard]] std::optional<int64_t> bytes(const std::string& key) const;
  /// In [0, 1].
  [[nodiscard]] double fraction(const std::string& key, double fallback) const;
  /// In [0, 1).
  [[nodiscard]] double probability(const std::string& key, double fallback) const;
  /// The place of the field's text in `choices`.
  [[nodiscard]] size_t choice(const std::string& key,
                              std::initializer_list<std::string_view> choices,
                              size_t fallback = 0) const {
    return choice(key, std::span(choices), fallback);
  }
  [[nodiscard]] size_t choice(const std::string& key, std::span<const std::string_view> choices,
                              size_t fallback = 0) const;
  /// A nested object, which is empty if the field is missing.
  [[nodiscard]] Fields object(const std::string& key) const;

  /// Refuses a feature that is not implemented, unless the field is false, zero or empty.
  void reject_if_set(const std::string& key) const;
  /// Refuses the first field that no call has asked for.
  void reject_unknown() const;
  /// The keys that calls have asked for, given or not.
  [[nodiscard]] const std::set<std::string>& accessed_keys() const { return accessed_; }
  [[nodiscard]] bool was_accessed(const std::string& key) const { return accessed_.contains(key); }
  [[noreturn]] void fail(const std::string& key, std::string_view problem) const;

 private:
  [[nodiscard]] const Json* lookup(const std::string& key) const;

  std::shared_ptr<const Json> object_;
  std::string source_;
  mutable std::set<std::string> accessed_;
};

}  // namespace burnish
