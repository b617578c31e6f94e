#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace burnish::report {

/// Some HTML. Text becomes it only by being escaped, so that users' text stays text.
class Html {
 public:
  using Attributes = std::vector<std::pair<const char*, std::string>>;

  Html() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Html(const std::string& text);
  Html(const char* text) : Html(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  static Html tag(const char* name, const Html& inner = {}, const Attributes& attributes = {});
  /// For markup that is written in the source.
  static Html literal(const char* markup);

  Html& operator+=(const Html& next);
  friend Html operator+(Html first, const Html& next) { return first += next; }
  [[nodiscard]] bool empty() const { return markup_.empty(); }
  [[nodiscard]] const std::string& markup() const { return markup_; }

 private:
  std::string markup_;
};

/// The first cell of each row is its heading, and the first row is the table's if `is_headed`.
Html table(const std::vector<std::vector<Html>>& rows, bool is_headed = true);

}  // namespace burnish::report
