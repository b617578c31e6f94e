#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "burnish/data/pictures.h"
#include "burnish/store/mapping.h"

namespace burnish::data {

/// The label of a token that is not trained.
constexpr int32_t kIgnored = -100;

/// Tokenised examples, end to end. Labels are not shifted: a label stands at its own token.
struct Examples {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  std::vector<int64_t> offsets{0};
  /// Messages name an example by this prefix and its place, such as "train.jsonl, line 7".
  std::string place_prefix = "row ";
  std::vector<int64_t> places;
  std::shared_ptr<Gallery> gallery = std::make_shared<Gallery>();

  /// Adds an example whose tokens from `first_trained` on are trained.
  void add(std::span<const int32_t> example, int64_t first_trained = 0);
  [[nodiscard]] int64_t size() const { return std::ssize(places); }
};

/// Turns a place into words. Where several files were read as one, places run on through them.
struct Naming {
  std::string prefix = "row ";
  std::vector<std::pair<std::string, int64_t>>
      files;  // each one's prefix, and the places before it

  [[nodiscard]] std::string operator()(int64_t place) const;
};

/// Tokens with their labels.
struct Passage {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;

  void clear() {
    tokens.clear();
    labels.clear();
  }
};

enum class IdType : uint8_t { kUint8, kInt8, kUint16, kInt16, kInt32, kInt64 };
int64_t bytes_of(IdType type);

/// All of a corpus but its ids.
struct CorpusIndex {
  /// A label that is neither its token nor kIgnored.
  struct OddLabel {
    int64_t position = 0;
    int64_t label = 0;
  };

  store::Array<int64_t> offsets;  // of each example, and of the end
  store::Array<int64_t> places;   // if empty, examples are numbered from 0
  store::Array<uint8_t> ignored;  // a bit for each token; those past its end are trained
  store::Array<OddLabel> odd_labels;
  std::shared_ptr<Gallery> gallery = std::make_shared<Gallery>();

  CorpusIndex() { offsets.push_back(0); }
  void append(const Examples& examples);
};

/// One source's examples, in memory or in mapped files.
class Corpus {
 public:
  explicit Corpus(const Examples& examples);
  /// `about` is any JSON that was stored with it.
  Corpus(store::Buffer ids, IdType type, CorpusIndex index, Naming naming,
         std::string about = "{}");

  [[nodiscard]] int64_t size() const { return index_.offsets.size() - 1; }
  [[nodiscard]] int64_t tokens() const { return std::ssize(ids_) / bytes_of(type_); }
  [[nodiscard]] int64_t start(int64_t example) const { return index_.offsets.at(example); }
  [[nodiscard]] int64_t length(int64_t example) const {
    return start(example + 1) - start(example);
  }
  [[nodiscard]] std::string place(int64_t example) const;
  /// Whether an example after the first has the place of the one before it.
  [[nodiscard]] bool continues_row(int64_t example) const {
    return !index_.places.empty() && index_.places.at(example) == index_.places.at(example - 1);
  }
  [[nodiscard]] const std::string& about() const { return about_; }
  [[nodiscard]] const std::shared_ptr<Gallery>& gallery() const { return index_.gallery; }

  /// Adds `count` tokens to `into`. An id that 32 bits cannot hold comes as -1.
  void read(int64_t start, int64_t count, Passage& into) const;

 private:
  store::Buffer ids_;
  IdType type_;
  CorpusIndex index_;
  Naming naming_;
  std::string about_ = "{}";
  mutable std::atomic<int64_t> touched_ = 0;  // bytes that reading has mapped in, about
};

}  // namespace burnish::data
