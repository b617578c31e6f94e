#include "burnish/kernels/cpu/isa/quant/quantize.h"

namespace burnish::kernels::cpu::BURNISH_ISA {
namespace {

/// Values are decoded into a tile that stays in the first cache, and packed from there like any
/// others. Its sides are whole transposed squares, and its width is whole panels.
constexpr int64_t kDecodedRows = 16;
constexpr int64_t kDecodedColumns = 256;
/// A tile may start within a run.
constexpr int64_t kDecodedStride = padded_stride(kDecodedColumns + kPackedRun);

/// Writes the columns [first, end) of some rows, where `first` starts a run.
template <class Reader, class Out>
[[gnu::noinline]] void decode_rows(const QuantizedView codes, int64_t row, int64_t rows,
                                   int64_t first, int64_t end, const Matrix to) {
  const int64_t first_block = first / codes.block_size;
  for (int64_t i = 0; i < rows; ++i) {
    const uint8_t* run =
        codes.data + (row + i) * codes.stride + first / kPackedRun * Reader::kRunBytes;
    Out* out = row_of<Out>(to, i);
    for (int64_t block = first_block, column = first; column < end; ++block) {
      Reader reader;
      reader.start(codes.codebook, scale_of(codes, row + i, block));
      const int64_t block_end = min((block + 1) * codes.block_size, end);
      for (; column < block_end;
           column += kPackedRun, run += Reader::kRunBytes, out += kPackedRun) {
        if (column + kPackedRun <= end) [[likely]] {
          Floats values[kRunVectors];
          BURNISH_UNROLLED_FOR (int v = 0; v < kRunVectors; ++v) values[v] = reader.read(run, v);
          BURNISH_UNROLLED_FOR (int64_t v = 0; v < kRunVectors; ++v)
            store(out + v * kLanes, values[v]);
        } else {
          for_each_vector(end - column, [&](int64_t at, int64_t count) {
            store(out + at, reader.read(run, at / kLanes), count);
          });
        }
      }
    }
  }
}

/// The values get the precision of `dtype`, whatever `to` holds them in.
void decode_part(const QuantizedView& codes, Dtype dtype, int64_t row, int64_t rows, int64_t first,
                 int64_t end, const Matrix& to) {
  if (to.dtype == Dtype::kBf16) dtype = Dtype::kF32;  // the store rounds
  with_reader(codes, dtype, [&]<class Reader>(const Reader&) {
    with_type(to.dtype,
              [&]<class Out>(Out) { decode_rows<Reader, Out>(codes, row, rows, first, end, to); });
  });
}

/// `code_of(x)` gives the codes of a vector of values.
template <int kBits, class T, class CodeOf>
BURNISH_INLINE void encode_runs(const T* x, int64_t count, uint8_t* run, const CodeOf& code_of) {
  for (int64_t first = 0; first < count; first += kPackedRun, run += kPackedRun * kBits / 8) {
    Ints codes[kRunVectors];
    BURNISH_UNROLLED_FOR (int64_t v = 0; v < kRunVectors; ++v) {
      const int64_t at = first + v * kLanes;
      codes[v] = code_of(at < count ? load(x + at, count - at) : Floats{});
    }
    BURNISH_UNROLLED_FOR (int64_t v = 0; v < kRunVectors * kBits / 8; ++v) {
      store_bytes(run + v * kLanes,
                  kBits == 8 ? codes[v] : codes[v] | (codes[v + kRunVectors / 2] << 4));
    }
  }
}

template <class T>
void encode_rows(const QuantizeArgs args, int64_t begin, int64_t end) {
  const QuantizedView& codes = args.quantized;
  const int64_t block_bytes = codes.codebook == nullptr ? codes.block_size : codes.block_size / 2;
  float bounds[kCodebookSize - 1] = {};
  for (int i = 0; codes.codebook != nullptr && i + 1 < kCodebookSize; ++i) {
    bounds[i] = (codes.codebook[i] + codes.codebook[i + 1]) / 2;
  }
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t block = 0; block < codes.blocks_per_row; ++block) {
      const T* x = row_of<T>(args.values, row) + block * codes.block_size;
      const int64_t count = min(codes.block_size, codes.columns - block * codes.block_size);
      uint8_t* run = codes.data + row * codes.stride + block * block_bytes;
      const float size = largest_size(x, count)[0];
      const float scale = size < kMinAbsmax ? 0 : size / args.qmax;
      static_cast<float*>(codes.scales)[row * codes.blocks_per_row + block] = scale;
      const float divisor = scale > 0 ? scale : 1;
      const auto whole = [&](Floats values) {
        return __builtin_convertvector(nearest_whole(values / divisor), Ints);
      };
      if (codes.codebook == nullptr) {
        encode_runs<8>(x, count, run, whole);
      } else if (args.qmax > 1) {
        encode_runs<4>(x, count, run,
                       [&](Floats values) { return whole(values) + kCodebookSize / 2; });
      } else {
        encode_runs<4>(x, count, run, [&, factor = 1 / divisor](Floats values) {
          const Floats share = values * factor;
          Ints code{};
          BURNISH_UNROLLED_FOR (const float bound : bounds) code = share > bound ? code + 1 : code;
          return code;
        });
      }
    }
  }
}

}  // namespace

void pack(const CodedSource& source, Columns to) {
  const QuantizedView& codes = *source.codes;
  alignas(kCacheLine) float buffer[kDecodedRows * kDecodedStride];
  const Matrix tile{buffer, in_pairs(source.dtype) ? Dtype::kBf16 : Dtype::kF32, kDecodedStride};
  for (int64_t row = 0; row < source.rows; row += kDecodedRows) {
    const int64_t rows = min(kDecodedRows, source.rows - row);
    for (int64_t column = 0; column < source.columns; column += kDecodedColumns) {
      const int64_t columns = min(kDecodedColumns, source.columns - column);
      const int64_t first = source.column + column;
      const int64_t lead = first % kPackedRun;
      decode_part(codes, source.dtype, source.row + row, rows, first - lead, first + columns, tile);
      const bool down = source.depth_major;
      const int64_t unit = units_in(down ? row : column, source.dtype);
      pack(Source{from(tile, 0, lead), down, down ? columns : rows, down ? rows : columns},
           Columns{address(to, unit, down ? column : row), to.stride, to.panel_stride});
    }
  }
}

void quantize_weights(const QuantizeArgs& args) {
  with_type(args.values.dtype, [&]<class T>(T) {
    for_each_range(args.rows, rows_per_task(args.quantized.columns),
                   [&](int64_t begin, int64_t end) { encode_rows<T>(args, begin, end); });
  });
}

void dequantize_weights(const QuantizeArgs& args) {
  for_each_range(args.rows, rows_per_task(args.quantized.columns), [&](int64_t begin, int64_t end) {
    decode_part(args.quantized, args.values.dtype, begin, end - begin, 0, args.quantized.columns,
                from(args.values, begin, 0));
  });
}

}  // namespace burnish::kernels::cpu::BURNISH_ISA
