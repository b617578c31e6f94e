#pragma once

#include "burnish/kernels/arguments.h"

/// Quantised weights, as the kernels take them. ops/quantized.h and ops/fake_quant.h have the
/// definitions.
namespace burnish::kernels {

/// A row of codes is padded to whole runs. In a run of 4-bit codes, byte i has code i in its low
/// half and code i + 16 in its high half, so a vector of bytes gives two vectors of successive
/// codes.
constexpr int64_t kPackedRun = 32;
constexpr int kCodebookSize = 16;
/// The 8-bit scales that share a factor.
constexpr int64_t kScaleGroup = 256;
/// A block with nothing larger is stored as zeros, so that no code depends on subnormal arithmetic.
constexpr float kMinAbsmax = 0x1p-100F;

/// With 8-bit scales, each row has these floats, so that it can be read without any other. kPhase
/// is the place of its first scale in that scale's group, and kFactors starts those of its groups.
enum GroupField : uint8_t { kOffset, kPhase, kFactors };

struct QuantizedView {
  int64_t columns = 0;
  int64_t block_size = 0;      // in whole runs
  int64_t blocks_per_row = 0;  // in a row
  uint8_t* data = nullptr;
  int64_t stride = 0;
  const float* codebook = nullptr;  // [kLevels], rising. Without them, a code is a signed byte.
  void* scales = nullptr;           // [rows, blocks]: floats, or bytes if there are `groups`
  const float* groups = nullptr;    // [rows, group_stride]
  int64_t group_stride = 0;
  const float* scale_codebook = nullptr;  // a scale is scale_levels[its byte] * factor + offset
};

/// Values and their codes. Encoding takes fp32 scales, and gives one that is not finite to a block
/// with such a value.
struct QuantizeArgs {
  int64_t rows = 0;
  Matrix values;
  QuantizedView quantized;
  float qmax = 1;  // above 1, the levels are the whole numbers
};

struct FakeQuantArgs {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t group_size = 0;
  bool along_columns = false;  // a group runs down a column, as against along a row
  int bits = 8;
  Matrix x;
  Matrix y;
};

}  // namespace burnish::kernels
