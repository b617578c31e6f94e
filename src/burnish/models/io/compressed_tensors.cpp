#include "burnish/models/io/compressed_tensors.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"

namespace burnish::models {
namespace {

/// The bit width, which all config groups must share.
int64_t num_bits(const Fields& quant_config) {
  const Fields groups = quant_config.object("config_groups");
  int64_t bits = 0;
  for (const std::string& name : groups.keys()) {
    const Fields weights = groups.object(name).object("weights");
    const int64_t group_bits = weights.size("num_bits", 8);
    const bool is_float = weights.choice("type", {"int", "float"}) == 1;
    if ((group_bits != 8 && (group_bits != 4 || is_float)) || (bits != 0 && group_bits != bits))
      weights.fail("num_bits",
                   "must be 8, or 4 for integers, and the same in all groups. Use the model's "
                   "float weights");
    if (!weights.get("symmetric", true))
      weights.fail("symmetric", "must be true. Use the model's float weights");
    static_cast<void>(weights.choice("strategy", {"channel", "group"}));
    bits = group_bits;
  }
  if (bits == 0) quant_config.fail("config_groups", "is empty. Download the model again");
  return bits;
}

/// Each int32 packs its values from the low bits up, offset by half their range.
Tensor unpack_words(const Tensor& words, int64_t bits, int64_t columns) {
  Tensor quantized = words.view(at::kByte);
  if (bits == 4)
    quantized =
        at::stack({quantized.bitwise_and(15), quantized.bitwise_right_shift(4)}, -1).flatten(1);
  return quantized.narrow(1, 0, columns).to(at::kFloat).sub_(1 << (bits - 1));
}

store::Shape packed_shape(const store::StoredTensors& stored, const std::string& name,
                          int64_t bits) {
  const store::StoredTensor& words = stored.at(name + "_packed");
  const auto sizes = stored.find(name + "_shape");
  store::Shape shape;
  if (sizes != stored.end() && sizes->second.shape == store::Shape{2} &&
      (sizes->second.dtype == "I64" || sizes->second.dtype == "I32")) {
    const Tensor values = sizes->second.read_rows(0, 2).to(at::kLong);
    shape = {values[0].item<int64_t>(), values[1].item<int64_t>()};
  }
  require(!shape.empty() && shape[1] > 0 && shape[1] <= INT32_MAX && words.dtype == "I32" &&
              words.shape == store::Shape{shape[0], (shape[1] * bits + 31) / 32},
          "{}: {}_packed is {} {}, which does not fit {}_shape at {} bits. Check that the config "
          "and the weights belong together.",
          words.file.string(), name, words.dtype, format_shape(words.shape), name, bits);
  return shape;
}

}  // namespace

void check_compression_config(const Fields& quant_config) {
  static_cast<void>(quant_config.choice(
      "format", {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized"}));
  for (const char* key : {"transform_config", "sparsity_config", "kv_cache_scheme"})
    quant_config.reject_if_set(key);
  num_bits(quant_config);
}

bool quantizes_activations(const Fields& config) {
  const Fields groups = config.object("quantization_config").object("config_groups");
  return std::ranges::any_of(groups.keys(), [&](const std::string& name) {
    const Fields inputs = groups.object(name).object("input_activations");
    return inputs.get("dynamic", false) && inputs.get<std::string>("type", "") == "int";
  });
}

void dequantize_compressed(store::StoredTensors& stored, const Fields& quant_config) {
  constexpr std::string_view kScales = "_scale";
  const int64_t bits = num_bits(quant_config);
  for (const auto& [key, scales] : store::StoredTensors(stored)) {
    if (!key.ends_with(".weight_scale")) continue;
    const std::string name = key.substr(0, key.size() - kScales.size());
    const bool is_packed = stored.contains(name + "_packed");
    const auto found = stored.find(is_packed ? name + "_packed" : name);
    if (found == stored.end()) continue;
    const store::StoredTensor quantized = found->second;
    if (!is_packed && quantized.dtype != "I8" && quantized.dtype != "F8_E4M3") continue;
    const store::Shape shape = is_packed ? packed_shape(stored, name, bits) : quantized.shape;
    require(
        shape.size() == 2 && scales.is_floating_point() && scales.shape.size() == 2 &&
            scales.shape[0] == shape[0] && scales.shape[1] > 0 && shape[1] % scales.shape[1] == 0,
        "{}: the scales of {} are {} {}, which does not fit its shape {}. Download the model "
        "again.",
        scales.file.string(), name, scales.dtype, format_shape(scales.shape), format_shape(shape));
    const auto decode = [quantized, factors = scales, is_packed, bits, columns = shape[1]](
                            int64_t first, int64_t count) {
      const Tensor rows = quantized.read_rows(first / columns, count / columns);
      return (is_packed ? unpack_words(rows, bits, columns) : rows.to(at::kFloat))
          .unflatten(1, {factors.shape[1], -1})
          .mul_(factors.read_rows(first / columns, count / columns).unsqueeze(2));
    };
    for (const char* suffix : {"_packed", "_shape", "_scale"}) stored.erase(name + suffix);
    stored[name] = {quantized.file, "F32", shape, 0, decode};
  }
}

}  // namespace burnish::models
