#include "burnish/data/token_file.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>

namespace burnish::data {
namespace {

constexpr const char* kKind = "tokens";
constexpr int64_t kFormatVersion = 1;

/// Reads the values of a Megatron index, which are not aligned.
class MegatronIndex {
 public:
  explicit MegatronIndex(const store::Path& path) : file_(path), name_(path.string()) {
    constexpr std::string_view kMagic("MMIDIDX\0\0", 9);
    const auto bytes = file_.bytes();
    require(bytes.size() >= kHeader && std::memcmp(bytes.data(), kMagic.data(), kMagic.size()) == 0,
            "{} is not a Megatron index. Make it with preprocess_data.py, in the mmap format.",
            name_);
    require(value<uint64_t>(9) == 1,
            "{} is of version {}, and only 1 is read. Make it again with preprocess_data.py.",
            name_, value<uint64_t>(9));
    const std::map<int, IdType> types{
        {1, IdType::kUint8}, {2, IdType::kInt8},   {3, IdType::kInt16}, {4, IdType::kInt32},
        {5, IdType::kInt64}, {8, IdType::kUint16}, {9, IdType::kInt32}, {10, IdType::kInt64}};
    require(types.contains(value<uint8_t>(17)),
            "{} has values of type {}, which are no token ids. Make it again with an integer type.",
            name_, value<uint8_t>(17));
    type = types.at(value<uint8_t>(17));
    sequences = value<int64_t>(18);
    bounds = value<int64_t>(26);
    const int64_t room = std::ssize(bytes) - kHeader;
    check(sequences >= 0 && sequences <= room / 12 && bounds >= 1 &&
              bounds <= (room - sequences * 12) / 8,
          "it is shorter than its counts say");
  }

  [[nodiscard]] int64_t length(int64_t sequence) const {
    return value<int32_t>(kHeader + sequence * 4);
  }
  [[nodiscard]] int64_t first_byte(int64_t sequence) const {
    return value<int64_t>(kHeader + sequences * 4 + sequence * 8);
  }
  [[nodiscard]] int64_t first_sequence(int64_t document) const {
    return value<int64_t>(kHeader + sequences * 12 + document * 8);
  }
  void check(bool holds, std::string_view fault) const {
    require(holds, "{} is damaged: {}. Copy or make it again.", name_, fault);
  }

  IdType type = IdType::kInt32;
  int64_t sequences = 0;
  int64_t bounds = 0;  // one more than there are documents

 private:
  static constexpr int64_t kHeader = 34;

  template <class T>
  [[nodiscard]] T value(int64_t offset) const {
    T result;
    std::memcpy(&result, file_.bytes().data() + offset, sizeof result);
    return result;
  }

  store::MappedFile file_;
  std::string name_;
};

}  // namespace

void TokenWriter::append(const Examples& examples) {
  for (int64_t example = 0; examples.image_store->size() > 0 && example < examples.size();
       ++example) {
    for (const Image& picture : examples.image_store->images_of(example)) {
      index_.image_store->add(index_.locations.size() + example, picture,
                              examples.image_store->origin(picture.index));
    }
  }
  index_.append(examples);
  if (!use_uint16_) {
    file_.append("ids", std::as_bytes(std::span(examples.tokens)));
    return;
  }
  const std::vector<uint16_t> ids(examples.tokens.begin(), examples.tokens.end());
  expect(std::ranges::equal(ids, examples.tokens), "TokenWriter: an id does not fit in 16 bits");
  file_.append("ids", std::as_bytes(std::span(ids)));
}

void TokenWriter::commit(const LocationFormatter& naming, const std::string& about) {
  file_.add("offsets", index_.offsets);
  file_.add("places", index_.locations);
  file_.add("ignored", index_.ignored);
  file_.add("odd_labels", index_.label_overrides);
  if (index_.image_store->size() > 0) index_.image_store->save(file_);
  Json prefixes = Json::array();
  Json befores = Json::array();
  for (const auto& [prefix, before] : naming.files) {
    prefixes.push_back(prefix);
    befores.push_back(before);
  }
  file_.commit(kKind, kFormatVersion,
               {{"id_type", use_uint16_ ? "uint16" : "int32"},
                {"place_prefix", naming.prefix},
                {"file_prefixes", prefixes},
                {"places_before", befores},
                {"source", parse_json(about, "TokenWriter")}});
}

std::shared_ptr<Corpus> open_tokens(const store::Path& path) {
  const store::SectionReader file(path, kKind, kFormatVersion);
  const Fields& about = file.metadata();
  const IdType type =
      about.choice("id_type", {"int32", "uint16"}) == 0 ? IdType::kInt32 : IdType::kUint16;
  CorpusIndex index;
  index.offsets = file.array<int64_t>("offsets");
  index.locations = file.array<int64_t>("places");
  index.ignored = file.array<uint8_t>("ignored");
  index.label_overrides = file.array<CorpusIndex::LabelOverride>("odd_labels");
  index.image_store = std::make_shared<ImageStore>(file, path.string());

  LocationFormatter naming{about.get<std::string>("place_prefix")};
  const auto prefixes = about.get<std::vector<std::string>>("file_prefixes");
  const auto befores = about.get<std::vector<int64_t>>("places_before");
  require(prefixes.size() == befores.size() && index.offsets.size() == index.locations.size() + 1,
          "{} is damaged: its lists differ in length. Remove it.", path.string());
  store::MappedBuffer ids = file.bytes("ids", bytes_of(type));
  require(index.offsets[0] == 0 && std::ranges::is_sorted(index.offsets) &&
              index.offsets.end()[-1] == std::ssize(ids) / bytes_of(type) &&
              std::ranges::is_sorted(befores) && (befores.empty() || befores[0] >= 0),
          "{} is damaged: its rows do not lie end to end. Remove it.", path.string());
  index.offsets.buffer().release();
  for (size_t i = 0; i < prefixes.size(); ++i) naming.files.emplace_back(prefixes[i], befores[i]);
  return std::make_shared<Corpus>(std::move(ids), type, std::move(index), std::move(naming),
                                  about.object("source").json().dump());
}

std::shared_ptr<Corpus> open_megatron(const store::Path& prefix) {
  const MegatronIndex given(prefix.string() + ".idx");
  const std::string name = prefix.string() + ".bin";
  const auto ids = std::make_shared<const store::MappedFile>(name);
  require(!std::filesystem::exists(prefix.string() + ".lsm"),
          "{}.lsm holds a loss mask, which is not read. Give the rows as input_ids and labels.",
          prefix.string());
  const int64_t width = bytes_of(given.type);

  CorpusIndex index;
  int64_t sequence = 0;
  int64_t tokens = 0;
  given.check(given.first_sequence(0) == 0, "its first document is not at the start");
  // Sequences that follow the last document's end are one more document.
  for (int64_t bound = 1; bound < given.bounds || sequence < given.sequences; ++bound) {
    const int64_t end = bound < given.bounds ? given.first_sequence(bound) : given.sequences;
    given.check(end >= sequence && end <= given.sequences, "its documents are out of order");
    for (; sequence < end; ++sequence) {
      given.check(given.length(sequence) >= 0 && given.first_byte(sequence) == tokens * width,
                  "its sequences do not lie end to end");
      tokens += given.length(sequence);
    }
    index.offsets.push_back(tokens);
  }
  require(tokens * width == std::ssize(ids->bytes()),
          "{} has {} bytes, but its index describes {}. Copy or make the two files again.", name,
          ids->bytes().size(), tokens * width);
  return std::make_shared<Corpus>(store::MappedBuffer(ids, ids->bytes()), given.type,
                                  std::move(index), LocationFormatter{name + ", document "});
}

}  // namespace burnish::data
