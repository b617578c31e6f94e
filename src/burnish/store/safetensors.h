#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "burnish/ops/runtime/tensor.h"
#include "burnish/store/files.h"

/// Tensors pass to and from files a few rows at a time, so neither direction needs a second copy of
/// a model, or even of its largest tensor.
namespace burnish::store {

using Shape = std::vector<int64_t>;

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  Path file;
  std::string dtype;  // as the header spells it, such as BF16
  Shape shape;
  int64_t offset = 0;  // bytes from the start of the file
  /// If set, it gives `count` elements from `first` on, and `offset` counts elements. Both are
  /// whole rows of the last dimension.
  std::function<Tensor(int64_t first, int64_t count)> decode;

  /// Some successive elements, from `first` on, as a tensor of their own.
  [[nodiscard]] StoredTensor slice(int64_t first, Shape part_shape) const;
  /// Calls `take(first_row, rows)` for successive pieces. Floats, bytes and the widest integers can
  /// be read.
  void read(const std::function<void(int64_t, const Tensor&)>& take) const;
  [[nodiscard]] Tensor read_rows(int64_t first, int64_t count) const;
  /// Of 16 bits or more.
  [[nodiscard]] bool is_floating_point() const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads a file's header, and checks every size and offset in it against the file.
StoredTensors open_safetensors(const Path& file);

/// The texts that a file's header has beside its tensors.
Metadata read_metadata(const Path& file);

/// Opens `stem`.safetensors in a folder, or the shards that `stem`.safetensors.index.json lists.
StoredTensors open_weights(const Path& folder, const std::string& stem);

/// Rows [first, first + count) of a tensor, in any type and on any device.
using RowReader = std::function<Tensor(int64_t first, int64_t count)>;

/// A tensor that is spread over ranks, and that one of them is to write.
struct GatheredTensor {
  /// Every rank must call it, and the writer gets the tensor.
  std::function<Tensor(int64_t writer)> gather;
  Tensor value;  // while the writer needs it
};
using GatheredTensors = std::vector<std::shared_ptr<GatheredTensor>>;

/// Adds a parcel, and gives the reader of its rows.
RowReader add_gathered(GatheredTensors& parcels, std::function<Tensor(int64_t writer)> gather);

struct TensorSource {
  std::string name;
  at::ScalarType dtype;
  Shape shape;
  RowReader rows;
  int64_t chunk_rows = 0;    // if set, rows are asked for just so many at a time
  GatheredTensors gathered;  // that `rows` reads
  Shape file_shape;          // that the file gives the same elements, if not `shape`
  Metadata metadata;         // for the header of its file

  [[nodiscard]] int64_t bytes() const;
};

inline TensorSource source_of(const std::string& name, const Tensor& tensor) {
  return {name, tensor.scalar_type(), tensor.sizes().vec(),
          [tensor](int64_t first, int64_t count) { return tensor.narrow(0, first, count); }};
}

/// A stretch of a file, which is made only when it is needed.
struct FileChunk {
  int64_t bytes = 0;
  /// A contiguous host tensor. It may be the source's own memory.
  std::function<Tensor()> make;
};

std::string_view as_bytes(const Tensor& piece);

/// A whole file, its header first. The tensors must outlive the pieces.
std::vector<FileChunk> safetensors_chunks(const std::vector<TensorSource>& tensors);

/// Writes atomically.
void write_safetensors(const Path& file, const std::vector<TensorSource>& tensors);

}  // namespace burnish::store
