#include "burnish/models/io/dequantize.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/io/compressed_tensors.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::models {
namespace {

using store::Shape;
using store::StoredTensor;

constexpr const char* kKey = "quantization_config";
constexpr int64_t kMxBlock = 32;

Shape block_of(const Fields& quant_config) {
  auto block = quant_config.get<Shape>("weight_block_size");
  if (block.size() != 2 || block[0] < 1 || block[1] < 1 || block[0] > INT32_MAX ||
      block[1] > INT32_MAX)
    quant_config.fail("weight_block_size", "must be two sizes, such as [128, 128]");
  return block;
}

StoredTensor as_matrix(const StoredTensor& tensor) {
  return tensor.slice(0, {c10::multiply_integers(tensor.shape.begin(), tensor.shape.end() - 1),
                          tensor.shape.back()});
}

bool is_e8m0(const StoredTensor& scales) {
  return scales.dtype == "F8_E8M0" || scales.dtype == "U8";
}

Tensor read_scales(const StoredTensor& scales, int64_t first, int64_t count) {
  const Tensor rows = scales.read_rows(first, count);
  return is_e8m0(scales) ? (rows.view(at::kByte).to(at::kFloat) - 127).exp2_()
                         : rows.to(at::kFloat);
}

/// Reads FP8, or FP4 packed two to a byte with the low nibble first.
Tensor read_quantized(const StoredTensor& quantized, int64_t first, int64_t count) {
  const Tensor rows = quantized.read_rows(first, count);
  if (rows.is_floating_point()) return rows.to(at::kFloat);
  const std::vector<float> levels{0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                  -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Tensor bytes = rows.view(at::kByte).to(at::kInt);
  const Tensor nibbles =
      at::stack({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, -1).flatten(-2);
  return ops::to_tensor(levels, at::kCPU).index_select(0, nibbles.flatten()).view_as(nibbles);
}

/// Each block of the last two dimensions has one scale.
StoredTensor from_blocks(const std::string& name, const StoredTensor& quantized,
                         const StoredTensor& scales, Shape block) {
  Shape shape = quantized.shape;
  if (quantized.dtype == "I8" && !shape.empty()) {
    shape.back() *= 2;
    block = {1, kMxBlock};
  }
  Shape expected = shape;
  for (size_t i = 0; i < 2 && expected.size() >= 2; ++i) {
    int64_t& size = expected[expected.size() - 2 + i];
    size = (size + block[i] - 1) / block[i];
  }
  require(expected.size() >= 2 && scales.shape == expected &&
              (scales.is_floating_point() || is_e8m0(scales)),
          "{}: the scales of {} are {} {}, but weight_block_size calls for floats of the shape {}. "
          "Check that the config and the weights belong together.",
          scales.file.string(), name, scales.dtype, format_shape(scales.shape),
          format_shape(expected));
  const auto decode = [block, columns = shape.back(), rows = shape[expected.size() - 2],
                       scale_rows = expected[expected.size() - 2], quantized = as_matrix(quantized),
                       scales = as_matrix(scales)](int64_t first, int64_t count) {
    std::vector<int64_t> scale_indices;
    for (int64_t row = first / columns; row < (first + count) / columns; ++row)
      scale_indices.push_back(row / rows * scale_rows + row % rows / block[0]);
    const Tensor factors =
        read_scales(scales, scale_indices.front(), scale_indices.back() - scale_indices.front() + 1)
            .index_select(0, ops::to_tensor(scale_indices, at::kCPU) - scale_indices.front())
            .index_select(1, at::arange(columns).div(block[1], "floor"));
    return read_quantized(quantized, first / columns, count / columns).mul_(factors);
  };
  return {quantized.file, "F32", shape, 0, decode};
}

/// Caches the last dequantized matrix, because callers read a few rows at a time.
struct LastMatrix {
  std::pair<std::string, int64_t> key;
  Tensor values;
};

/// `quantized` is [matrices, out, in / 32, 16], with a power-of-two scale for each 32 values. The
/// result is [matrices, in, out].
StoredTensor from_mxfp4(const std::string& name, const StoredTensor& quantized,
                        const StoredTensor& scales, const std::shared_ptr<LastMatrix>& last) {
  const Shape& shape = quantized.shape;
  require(quantized.dtype == "U8" && scales.dtype == "U8" && shape.size() == 4 &&
              shape[3] == kMxBlock / 2 && scales.shape == Shape(shape.begin(), shape.end() - 1),
          "{}: {} is not in MXFP4: its blocks are {} {}, and its scales {} {}. Download the model "
          "again.",
          quantized.file.string(), name, quantized.dtype, format_shape(shape), scales.dtype,
          format_shape(scales.shape));
  const auto matrix = [=](int64_t index) {
    if (last->key == std::pair(name, index)) return last->values;
    const Tensor values = read_quantized(quantized, index, 1)[0];
    const Tensor factors = read_scales(scales, index, 1)[0];
    *last = {{name, index},
             values.mul_(factors.unsqueeze(2)).flatten(1).t().contiguous().flatten()};
    return last->values;
  };
  const auto decode = [matrix, size = shape[1] * shape[2] * kMxBlock](int64_t first,
                                                                      int64_t count) {
    Tensors parts;
    for (int64_t index = first / size; index * size < first + count; ++index)
      parts.push_back(matrix(index).slice(0, std::max<int64_t>(first - index * size, 0),
                                          first + count - index * size));
    return at::cat(parts);
  };
  return {quantized.file, "F32", {shape[0], shape[2] * kMxBlock, shape[1]}, 0, decode};
}

/// The name of the weight that `key` holds the scales of, or an empty string.
std::string weight_of_scales(const std::string& key, bool is_fp8) {
  const auto without = [&](std::string_view suffix) {
    return key.ends_with(suffix) ? key.substr(0, key.size() - suffix.size()) : "";
  };
  if (!is_fp8) return without("_scales");
  return key.ends_with(".scale") ? without("scale") + "weight" : without("_scale_inv");
}

}  // namespace

void check_quantization_config(const Fields& config) {
  if (!config.has(kKey) || config.json()[kKey].empty()) return;
  const Fields quant_config = config.object(kKey);
  const auto method = quant_config.get<std::string>("quant_method", "");
  if (method == "fp8") {
    static_cast<void>(block_of(quant_config));
    static_cast<void>(quant_config.choice("fmt", {"e4m3"}));
  } else if (method == kCompressedTensors) {
    check_compression_config(quant_config);
  } else if (method != "mxfp4") {
    config.fail(kKey,
                "is not supported. Use weights in floats, in block-scaled fp8, in mxfp4 or in "
                "compressed-tensors");
  }
}

void dequantize_checkpoint(store::StoredTensors& stored, const Fields& config) {
  if (!config.has(kKey) || config.json()[kKey].empty()) return;
  const Fields quant_config = config.object(kKey);
  const auto method = quant_config.get<std::string>("quant_method");
  if (method == kCompressedTensors) return dequantize_compressed(stored, quant_config);
  const bool is_fp8 = method == "fp8";
  const auto last = std::make_shared<LastMatrix>();
  for (const auto& [key, scales] : store::StoredTensors(stored)) {
    const std::string name = weight_of_scales(key, is_fp8);
    const auto found = name.empty() ? stored.end() : stored.find(is_fp8 ? name : name + "_blocks");
    if (found == stored.end() ||
        (is_fp8 && found->second.dtype != "F8_E4M3" && found->second.dtype != "I8"))
      continue;
    const StoredTensor quantized = found->second;
    stored.erase(found);
    stored.erase(key);
    stored[name] = is_fp8 ? from_blocks(name, quantized, scales, block_of(quant_config))
                          : from_mxfp4(name, quantized, scales, last);
  }
}

}  // namespace burnish::models
