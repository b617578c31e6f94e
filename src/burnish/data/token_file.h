#pragma once

#include <memory>
#include <string>

#include "burnish/data/corpus.h"
#include "burnish/store/section_file.h"

/// Token files, in Burnish's format and in Megatron's indexed format.
namespace burnish::data {

/// Writes a corpus incrementally.
class TokenWriter {
 public:
  /// With `use_uint16`, all ids must be below 65,536.
  TokenWriter(const store::Path& path, bool use_uint16) : file_(path), use_uint16_(use_uint16) {}

  void append(const Examples& examples);
  /// `metadata` is any JSON object. The file appears atomically, and only now.
  void commit(const LocationFormatter& formatter, const std::string& metadata);

 private:
  store::SectionWriter file_;
  bool use_uint16_;
  CorpusIndex index_;
};

std::shared_ptr<Corpus> open_tokens(const store::Path& path);

/// Maps PREFIX.bin, and reads PREFIX.idx. Each document is an example, and every token is trained.
std::shared_ptr<Corpus> open_megatron(const store::Path& prefix);

}  // namespace burnish::data
