#include "burnish/store/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"
#include "burnish/store/finite.h"

namespace burnish::store {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int64_t kChunkElements = int64_t{1} << 19;
constexpr std::string_view kFix = "Download or copy it again.";

struct DtypeName {
  std::string_view name;
  at::ScalarType dtype;
};
constexpr std::array<DtypeName, 10> kDtypes{{{"F32", at::kFloat},
                                             {"BF16", at::kBFloat16},
                                             {"F16", at::kHalf},
                                             {"F64", at::kDouble},
                                             {"F8_E4M3", at::kFloat8_e4m3fn},
                                             {"F8_E8M0", at::kFloat8_e8m0fnu},
                                             {"I64", at::kLong},
                                             {"I32", at::kInt},
                                             {"I8", at::kChar},
                                             {"U8", at::kByte}}};

const DtypeName* find_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kDtypes, name, &DtypeName::name);
  return found == kDtypes.end() ? nullptr : found;
}

int64_t bytes_of(at::ScalarType dtype) { return static_cast<int64_t>(c10::elementSize(dtype)); }

int64_t row_elements(const Shape& shape) {
  return c10::multiply_integers(shape.begin() + 1, shape.end());
}

void for_each_chunk(const Shape& shape, const std::function<void(int64_t, int64_t)>& body,
                    int64_t step = 0) {
  if (step == 0)
    step = std::max<int64_t>(kChunkElements / std::max<int64_t>(row_elements(shape), 1), 1);
  for (int64_t first = 0; first < shape.at(0); first += step) {
    body(first, std::min(step, shape[0] - first));
  }
}

StoredTensor parse_entry(const Path& file, const Fields& entry, int64_t data_start,
                         int64_t file_size) {
  StoredTensor tensor{file, entry.get<std::string>("dtype"), entry.get<Shape>("shape")};
  const auto span = entry.get<Shape>("data_offsets");
  if (span.size() != 2 || span[0] < 0 || span[1] < span[0]) {
    entry.fail("data_offsets", "is not a range of bytes. The file is corrupt: download it again");
  }
  require(span[1] <= file_size - data_start,
          "{} is truncated: it has {} bytes, but its header lists data up to byte {}. {}",
          file.string(), file_size,
          static_cast<uint64_t>(data_start) + static_cast<uint64_t>(span[1]), kFix);
  tensor.offset = data_start + span[0];
  if (const DtypeName* known = find_dtype(tensor.dtype)) {
    int64_t bytes = bytes_of(known->dtype);
    const bool fits = std::ranges::all_of(tensor.shape, [&](int64_t size) {
      return size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
    });
    if (!fits || bytes != span[1] - span[0]) {
      entry.fail("shape",
                 "does not fit the tensor's bytes. The file is corrupt: download it again");
    }
  }
  return tensor;
}

struct Header {
  Fields entries;
  int64_t data_start = 0;
  int64_t file_size = 0;
};

Header read_header(const Path& file) {
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(file, error));
  require(!error, "The weight file {} is missing or unreadable ({}). {}", file.string(),
          error.message(), kFix);
  std::ifstream stream(file, std::ios::binary);
  require(stream.good(), "{} cannot be opened. Check its permissions.", file.string());
  std::array<char, kLengthBytes> start{};
  stream.read(start.data(), kLengthBytes);
  require(std::string_view(start.data(), kLengthBytes) != "version ",
          "{} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.",
          file.string());
  const auto length = std::bit_cast<uint64_t>(start);
  require(stream.good() && length <= kMaxHeaderBytes &&
              std::cmp_less_equal(length, size - kLengthBytes),
          "{} is truncated, or is not a safetensors file: its {} bytes do not hold a header. {}",
          file.string(), size, kFix);
  std::string text(length, '\0');
  stream.read(text.data(), std::ssize(text));
  return {Fields::parse(text, "The header of " + file.string()), kLengthBytes + std::ssize(text),
          size};
}

/// An MoE model may list 100,000 tensors, which an ordered JSON object parses in quadratic time.
nlohmann::json read_weight_map(const Path& index_file) {
  std::error_code error;
  const bool is_small_enough = fs::file_size(index_file, error) <= kMaxHeaderBytes;
  std::ifstream stream(index_file, std::ios::binary);
  nlohmann::json index =
      is_small_enough ? nlohmann::json::parse(stream, nullptr, false) : nlohmann::json();
  if (!index.is_object()) Fields::read(index_file);  // throws a detailed error
  require(index.is_object() && index["weight_map"].is_object() && !index["weight_map"].empty(),
          "{} lists no tensor under `weight_map`. {}", index_file.string(), kFix);
  return std::move(index["weight_map"]);
}

StoredTensors open_shards(const Path& index_file) {
  const nlohmann::json weight_map = read_weight_map(index_file);
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const auto& item : weight_map.items()) {
    const std::string shard = item.value().is_string() ? item.value().get<std::string>() : "";
    require(Path(shard).filename() == shard && shard.ends_with(".safetensors"),
            "{}: {} must be in a .safetensors file of the same folder. {}", index_file.string(),
            item.key(), kFix);
    if (!shards.contains(shard)) shards[shard] = open_safetensors(index_file.parent_path() / shard);
    const auto found = shards[shard].find(item.key());
    require(found != shards[shard].end(), "{} puts {} in {}, which lacks it. {}",
            index_file.string(), item.key(), shard, kFix);
    tensors.insert(*found);
  }
  return tensors;
}

}  // namespace

bool StoredTensor::is_floating_point() const {
  const DtypeName* known = find_dtype(dtype);
  return known != nullptr && c10::isFloatingType(known->dtype) && bytes_of(known->dtype) > 1 &&
         !shape.empty();
}

StoredTensor StoredTensor::slice(int64_t first, Shape slice_shape) const {
  expect(find_dtype(dtype) != nullptr &&
             first + c10::multiply_integers(slice_shape) <= c10::multiply_integers(shape),
         "slice: cannot take the shape {} at element {} of {} {}", format_shape(slice_shape), first,
         dtype, format_shape(shape));
  return {file, dtype, std::move(slice_shape),
          offset + first * (decode ? 1 : bytes_of(find_dtype(dtype)->dtype)), decode};
}

Tensor StoredTensor::read_rows(int64_t first, int64_t count) const {
  expect(find_dtype(dtype) != nullptr && !shape.empty() && first >= 0 && first + count <= shape[0],
         "read_rows: cannot read {} rows from row {} of {} {}", count, first, dtype,
         format_shape(shape));
  Shape chunk = shape;
  chunk[0] = count;
  if (decode)
    return decode(offset + first * row_elements(shape), count * row_elements(shape)).view(chunk);
  Tensor rows = ops::empty(chunk, find_dtype(dtype)->dtype);
  std::ifstream stream(file, std::ios::binary);
  stream.seekg(offset + first * row_elements(shape) * rows.element_size());
  stream.read(static_cast<char*>(rows.data_ptr()), static_cast<std::streamsize>(rows.nbytes()));
  require(stream.good(), "{} could not be read to its end. {}", file.string(), kFix);
  return rows;
}

void StoredTensor::read(const std::function<void(int64_t, const Tensor&)>& consume) const {
  for_each_chunk(shape,
                 [&](int64_t first, int64_t count) { consume(first, read_rows(first, count)); });
}

StoredTensors open_safetensors(const Path& file) {
  const auto [header, data_start, size] = read_header(file);
  StoredTensors tensors;
  for (const auto& item : header.json().items()) {
    if (item.key() == "__metadata__") continue;
    const Fields entry(item.value(), formatted("{}, tensor {}", file.string(), item.key()));
    tensors[item.key()] = parse_entry(file, entry, data_start, size);
  }
  return tensors;
}

Metadata read_metadata(const Path& file) {
  const Fields given = read_header(file).entries.object("__metadata__");
  Metadata metadata;
  for (const std::string& key : given.keys()) {
    if (given.is_string(key)) metadata[key] = given.get<std::string>(key);
  }
  return metadata;
}

StoredTensors open_weights(const Path& folder, const std::string& stem) {
  const Path single = folder / (stem + ".safetensors");
  const Path index = folder / (stem + ".safetensors.index.json");
  return !fs::exists(single) && fs::exists(index) ? open_shards(index) : open_safetensors(single);
}

RowReader add_gathered(GatheredTensors& gathered, std::function<Tensor(int64_t writer)> gather) {
  const auto tensor =
      gathered.emplace_back(std::make_shared<GatheredTensor>(GatheredTensor{std::move(gather)}));
  return [tensor](int64_t first, int64_t count) { return tensor->value.narrow(0, first, count); };
}

int64_t TensorSource::bytes() const { return c10::multiply_integers(shape) * bytes_of(dtype); }

std::string_view as_bytes(const Tensor& chunk) {
  return {static_cast<const char*>(chunk.const_data_ptr()), chunk.nbytes()};
}

std::vector<FileChunk> safetensors_chunks(const std::vector<TensorSource>& tensors) {
  Json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const TensorSource& tensor : tensors) {
    const auto* known = std::ranges::find(kDtypes, tensor.dtype, &DtypeName::dtype);
    expect(known != kDtypes.end(), "write_safetensors: cannot write {}",
           c10::toString(tensor.dtype));
    const int64_t end = offset + tensor.bytes();
    header[tensor.name] = {{"dtype", known->name},
                           {"shape", tensor.file_shape.empty() ? tensor.shape : tensor.file_shape},
                           {"data_offsets", {offset, end}}};
    for (const auto& [key, text] : tensor.metadata) header["__metadata__"][key] = text;
    offset = end;
  }
  std::string text = header.dump();
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  text.insert(0, length.data(), length.size());
  const Tensor start = ops::empty({std::ssize(text)}, at::kByte);
  std::memcpy(start.data_ptr(), text.data(), text.size());

  std::vector<FileChunk> chunks{{start.numel(), [start] { return Tensor(start); }}};
  for (const TensorSource& tensor : tensors) {
    const auto add = [&](int64_t first, int64_t count) {
      const int64_t elements = count * row_elements(tensor.shape);
      chunks.push_back(
          {elements * bytes_of(tensor.dtype), [&tensor, first, count, elements] {
             Tensor rows = checked_cast(tensor.rows(first, count), tensor.dtype, tensor.name);
             expect(rows.numel() == elements, "write_safetensors: {} gave a chunk of shape {}",
                    tensor.name, format_shape(rows.sizes()));
             return rows;
           }});
    };
    for_each_chunk(tensor.shape, add, tensor.chunk_rows);
  }
  return chunks;
}

void write_safetensors(const Path& file, const std::vector<TensorSource>& tensors) {
  AtomicFile out(file);
  for (const FileChunk& chunk : safetensors_chunks(tensors)) out.write(as_bytes(chunk.make()));
  out.commit();
}

}  // namespace burnish::store
