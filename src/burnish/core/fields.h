#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

namespace burnish {

/// Preserves key order, so that a file round-trips unchanged.
using Json = nlohmann::ordered_json;

/// Parses user-supplied JSON. `source` names it in error messages.
Json parse_json(std::string_view text, const std::string& source);

/// Typed access to a user-supplied JSON object. A null value counts as missing, and every error
/// names the source and the field.
class Fields {
 public:
  Fields(Json object, std::string source);
  static Fields parse(std::string_view text, const std::string& source);
  static Fields read(const std::filesystem::path& file);

  [[nodiscard]] const Json& json() const { return *object_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] bool has(const std::string& key) const;
  /// Whether the key is present, even if its value is null.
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
    if constexpr (std::is_convertible_v<T, Default>) defaults_.try_emplace(key, fallback);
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

  /// An integer from 1 to 2^31 - 1.
  [[nodiscard]] int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;
  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const;
  [[nodiscard]] double non_negative(const std::string& key, double fallback) const;
  /// Parses a size with one of transformers' units, such as "5GB".
  [[nodiscard]] std::optional<int64_t> bytes(const std::string& key) const;
  /// In [0, 1].
  [[nodiscard]] double fraction(const std::string& key, double fallback) const;
  /// In [0, 1).
  [[nodiscard]] double probability(const std::string& key, double fallback) const;
  /// The index of the field's value in `choices`.
  [[nodiscard]] size_t choice(const std::string& key,
                              std::initializer_list<std::string_view> choices,
                              size_t fallback = 0) const {
    return choice(key, std::span(choices), fallback);
  }
  [[nodiscard]] size_t choice(const std::string& key, std::span<const std::string_view> choices,
                              size_t fallback = 0) const;
  /// A nested object, which is empty if the field is missing.
  [[nodiscard]] Fields object(const std::string& key) const;

  /// Rejects an unimplemented feature, unless the field is false, zero or empty.
  void reject_if_set(const std::string& key) const;
  /// Rejects all fields that were never accessed.
  void reject_unknown() const;
  /// The keys that were accessed, present or not.
  [[nodiscard]] const std::set<std::string>& accessed_keys() const { return accessed_; }
  [[nodiscard]] bool was_accessed(const std::string& key) const { return accessed_.contains(key); }
  using Default = std::variant<bool, int64_t, double, std::string, std::vector<std::string>>;
  /// The fallback that each key was read with. Tests compare them with Python's declared defaults.
  [[nodiscard]] const std::map<std::string, Default>& defaults() const { return defaults_; }
  [[noreturn]] void fail(const std::string& key, std::string_view problem) const;

 private:
  [[nodiscard]] const Json* lookup(const std::string& key) const;

  std::shared_ptr<const Json> object_;
  std::string source_;
  mutable std::set<std::string> accessed_;
  mutable std::map<std::string, Default> defaults_;
};

}  // namespace burnish
