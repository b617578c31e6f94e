#include "burnish/report/markup.h"

#include "burnish/core/error.h"

namespace burnish::report {

Html::Html(const std::string& text) {
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if (std::string_view("<>&\"'").find(c) != std::string_view::npos) {
      markup_ += formatted("&#{};", code);
    } else if (code < ' ' && c != '\n' && c != '\t' && c != '\r') {
      markup_ += formatted("&#{};", 0x2400 + code);  // its picture
    } else {
      markup_ += c;
    }
  }
}

Html Html::tag(const char* name, const Html& inner, const Attributes& attributes) {
  Html all;
  all.markup_ = formatted("<{}", name);
  for (const auto& [key, value] : attributes)
    all.markup_ += formatted(" {}=\"{}\"", key, Html(value).markup_);
  all.markup_ += formatted(">{}</{}>", inner.markup_, name);
  return all;
}

Html Html::literal(const char* markup) {
  Html all;
  all.markup_ = markup;
  return all;
}

Html& Html::operator+=(const Html& next) {
  markup_ += next.markup_;
  return *this;
}

Html table(const std::vector<std::vector<Html>>& rows, bool is_headed) {
  Html body;
  for (const auto& row : rows) {
    Html cells;
    for (const Html& cell : row) {
      const bool heads_column = is_headed && &row == rows.data();
      cells += heads_column          ? Html::tag("th", cell, {{"scope", "col"}})
               : &cell == row.data() ? Html::tag("th", cell, {{"scope", "row"}})
                                     : Html::tag("td", cell);
    }
    body += Html::tag("tr", cells);
  }
  return Html::tag("div", Html::tag("table", body), {{"class", "wide"}});
}

}  // namespace burnish::report
