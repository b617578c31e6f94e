#include "burnish/weights/quantize.h"

#include <ATen/ops/constant_pad_nd.h>

#include <nlohmann/json.hpp>

#include "burnish/models/io/compressed_tensors.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::weights {
namespace {

constexpr double kFp8Max = 448;
constexpr int64_t kWordBits = 32;

Tensor in_groups(const Tensor& rows, const Tensor& scales) {
  return rows.unflatten(1, {scales.size(1), -1});
}

}  // namespace

Tensor QuantScheme::scales(const Tensor& rows, double clip_ratio) const {
  // The smallest positive fp16 value, so that an all-zero group quantizes to zeros.
  constexpr double kMinScale = 0x1p-24;
  const Tensor absmax = rows.unflatten(1, {num_groups(rows.size(1)), -1}).abs().amax(2);
  const double quant_max = format == kFp8 ? kFp8Max : half_range() - 0.5;
  return (absmax * clip_ratio / quant_max).clamp_min_(kMinScale).to(scale_dtype).to(at::kFloat);
}

Tensor QuantScheme::quantize(const Tensor& rows, const Tensor& scales) const {
  const Tensor steps = (in_groups(rows, scales) / scales.unsqueeze(2)).flatten(1);
  if (format != kFp8) return steps.round_().clamp_(-half_range(), half_range() - 1);
  return steps.clamp_(-kFp8Max, kFp8Max).to(at::kFloat8_e4m3fn).to(at::kFloat);
}

Tensor QuantScheme::pack(const Tensor& quantized) const {
  if (!is_packed()) return quantized.to(format == kFp8 ? at::kFloat8_e4m3fn : at::kChar);
  const int64_t per_word = kWordBits / bits();
  const Tensor bytes =
      at::constant_pad_nd((quantized + half_range()).to(at::kByte),
                          {0, (per_word - quantized.size(1) % per_word) % per_word});
  const Tensor pairs = bytes.unflatten(1, {-1, 2});
  return (format == kInt8 ? bytes : pairs.select(2, 0).add(pairs.select(2, 1), 16))
      .contiguous()
      .view(at::kInt);
}

Json QuantScheme::config(const std::vector<std::string>& ignored) const {
  const char* format_name = format == kFp8    ? "float-quantized"
                            : format == kW8A8 ? "int-quantized"
                                              : "pack-quantized";
  const Json weights{{"num_bits", bits()},
                     {"type", format == kFp8 ? "float" : "int"},
                     {"symmetric", true},
                     {"strategy", group_size > 0 ? "group" : "channel"},
                     {"group_size", group_size > 0 ? Json(group_size) : Json()},
                     {"dynamic", false}};
  const Json inputs{{"num_bits", 8},
                    {"type", "int"},
                    {"symmetric", true},
                    {"strategy", "token"},
                    {"dynamic", true}};
  const Json layers{{"targets", Json::array({"Linear"})},
                    {"weights", weights},
                    {"input_activations", format == kW8A8 ? inputs : Json()},
                    {"format", format_name}};
  return {{"quant_method", models::kCompressedTensors},
          {"format", format_name},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", layers}}},
          {"ignore", ignored}};
}

Tensor dequantize(const Tensor& quantized, const Tensor& scales) {
  return (in_groups(quantized, scales) * scales.unsqueeze(2)).flatten(1);
}

std::vector<store::TensorSource> compressed_sources(
    const std::string& name, const store::Shape& shape, const QuantScheme& scheme,
    const std::function<PackedWeight(int64_t, int64_t)>& rows) {
  const int64_t chunk_rows = std::max<int64_t>((int64_t{1} << 19) / shape[1], 1);
  const auto part = [rows](Tensor PackedWeight::* member) {
    return [rows, member](int64_t first, int64_t count) { return rows(first, count).*member; };
  };
  const store::TensorSource scales{name + "_scale",
                                   scheme.scale_dtype,
                                   {shape[0], scheme.num_groups(shape[1])},
                                   part(&PackedWeight::scales),
                                   chunk_rows};
  if (!scheme.is_packed())
    return {{name, scheme.format == QuantScheme::kFp8 ? at::kFloat8_e4m3fn : at::kChar, shape,
             part(&PackedWeight::packed), chunk_rows},
            scales};
  const int64_t words = (shape[1] * scheme.bits() + kWordBits - 1) / kWordBits;
  return {{name + "_packed", at::kInt, {shape[0], words}, part(&PackedWeight::packed), chunk_rows},
          scales,
          store::source_of(name + "_shape", ops::to_tensor(shape, at::kCPU).clone())};
}

}  // namespace burnish::weights
