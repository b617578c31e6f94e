#pragma once

#include <memory>
#include <string>

#include "burnish/data/corpus.h"
#include "burnish/store/section_file.h"

/// Files of tokens: Burnish's own, and Megatron's. docs/token-store.md gives the formats.
namespace burnish::data {

/// Writes a corpus a few examples at a time.
class TokenWriter {
 public:
  /// `narrow` ids take 16 bits, and must be below 65,536.
  TokenWriter(const store::Path& path, bool narrow) : file_(path), use_uint16_(narrow) {}

  void append(const Examples& examples);
  /// `about` is any JSON object. The file appears only now.
  void commit(const LocationFormatter& naming, const std::string& about);

 private:
  store::SectionWriter file_;
  bool use_uint16_;
  CorpusIndex index_;
};

std::shared_ptr<Corpus> open_tokens(const store::Path& path);

/// Maps PREFIX.bin, and reads PREFIX.idx. Each document is an example, and every token is trained.
std::shared_ptr<Corpus> open_megatron(const store::Path& prefix);

}  // namespace burnish::data
