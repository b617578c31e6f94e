#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "burnish/ops/runtime/tensor.h"
#include "burnish/store/files.h"

/// Streams safetensors files a few rows at a time, so neither loading nor saving needs a second
/// copy of a model, or even of its largest tensor.
namespace burnish::store {

using Shape = std::vector<int64_t>;

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  Path file;
  std::string dtype;  // as the header spells it, such as BF16
  Shape shape;
  int64_t offset = 0;  // bytes from the start of the file
  /// Set for a computed tensor: returns `count` elements from `first` on, and `offset` then counts
  /// elements. Both arguments are multiples of the last dimension.
  std::function<Tensor(int64_t first, int64_t count)> decode;

  /// A view of consecutive elements, from `first` on.
  [[nodiscard]] StoredTensor slice(int64_t first, Shape slice_shape) const;
  /// Calls `consume(first_row, rows)` for each chunk. Supports floats, bytes, int32 and int64.
  void read(const std::function<void(int64_t, const Tensor&)>& consume) const;
  [[nodiscard]] Tensor read_rows(int64_t first, int64_t count) const;
  /// False for FP8.
  [[nodiscard]] bool is_floating_point() const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads a file's header, and checks every size and offset in it against the file.
StoredTensors open_safetensors(const Path& file);

/// The strings in the header's `__metadata__`.
Metadata read_metadata(const Path& file);

/// Opens `stem`.safetensors in a folder, or the shards that `stem`.safetensors.index.json lists.
StoredTensors open_weights(const Path& folder, const std::string& stem);

/// Returns rows [first, first + count) of a tensor, in any dtype and on any device.
using RowReader = std::function<Tensor(int64_t first, int64_t count)>;

/// A sharded tensor that is gathered to the rank which writes it.
struct GatheredTensor {
  /// Collective: all ranks must call it. Only `writer` receives the tensor.
  std::function<Tensor(int64_t writer)> gather;
  Tensor value;  // held until it is written
};
using GatheredTensors = std::vector<std::shared_ptr<GatheredTensor>>;

/// Registers a tensor to gather, and returns a reader of its rows.
RowReader add_gathered(GatheredTensors& gathered, std::function<Tensor(int64_t writer)> gather);

struct TensorSource {
  std::string name;
  at::ScalarType dtype;
  Shape shape;
  RowReader rows;
  int64_t chunk_rows = 0;    // if set, the exact number of rows per read
  GatheredTensors gathered;  // the tensors that `rows` reads from
  Shape file_shape;          // the shape to record in the file, if not `shape`
  Metadata metadata;         // for the header of its file

  [[nodiscard]] int64_t bytes() const;
};

inline TensorSource source_of(const std::string& name, const Tensor& tensor) {
  return {name, tensor.scalar_type(), tensor.sizes().vec(),
          [tensor](int64_t first, int64_t count) { return tensor.narrow(0, first, count); }};
}

/// A lazily produced part of a file.
struct FileChunk {
  int64_t bytes = 0;
  /// Returns a contiguous host tensor, which may alias the source.
  std::function<Tensor()> make;
};

std::string_view as_bytes(const Tensor& chunk);

/// A whole file, header first. `tensors` must outlive the chunks.
std::vector<FileChunk> safetensors_chunks(const std::vector<TensorSource>& tensors);

/// Writes atomically.
void write_safetensors(const Path& file, const std::vector<TensorSource>& tensors);

}  // namespace burnish::store
