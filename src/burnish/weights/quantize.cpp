#include "burnish/weights/quantize.h"

#include <ATen/ops/constant_pad_nd.h>

#include <nlohmann/json.hpp>

#include "burnish/models/io/compressed_tensors.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::weights {
namespace {

constexpr double kLargestFp8 = 448;
constexpr int64_t kWordBits = 32;

Tensor in_groups(const Tensor& rows, const Tensor& scales) {
  return rows.unflatten(1, {scales.size(1), -1});
}

}  // namespace

Tensor QuantScheme::scales(const Tensor& rows, double reach) const {
  // The least positive fp16 number, so that a group of zeros has codes of zero.
  constexpr double kLeast = 0x1p-24;
  const Tensor largest = rows.unflatten(1, {num_groups(rows.size(1)), -1}).abs().amax(2);
  const double top = format == kFp8 ? kLargestFp8 : half_range() - 0.5;
  return (largest * reach / top).clamp_min_(kLeast).to(scale_dtype).to(at::kFloat);
}

Tensor QuantScheme::quantize(const Tensor& rows, const Tensor& scales) const {
  const Tensor steps = (in_groups(rows, scales) / scales.unsqueeze(2)).flatten(1);
  if (format != kFp8) return steps.round_().clamp_(-half_range(), half_range() - 1);
  return steps.clamp_(-kLargestFp8, kLargestFp8).to(at::kFloat8_e4m3fn).to(at::kFloat);
}

Tensor QuantScheme::pack(const Tensor& codes) const {
  if (!is_packed()) return codes.to(format == kFp8 ? at::kFloat8_e4m3fn : at::kChar);
  const int64_t in_word = kWordBits / bits();
  const Tensor bytes = at::constant_pad_nd((codes + half_range()).to(at::kByte),
                                           {0, (in_word - codes.size(1) % in_word) % in_word});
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

Tensor dequantize(const Tensor& codes, const Tensor& scales) {
  return (in_groups(codes, scales) * scales.unsqueeze(2)).flatten(1);
}

std::vector<store::TensorSource> compressed_sources(
    const std::string& name, const store::Shape& shape, const QuantScheme& scheme,
    const std::function<PackedWeight(int64_t, int64_t)>& rows) {
  const int64_t piece_rows = std::max<int64_t>((int64_t{1} << 19) / shape[1], 1);
  const auto part = [rows](Tensor PackedWeight::* member) {
    return [rows, member](int64_t first, int64_t count) { return rows(first, count).*member; };
  };
  const store::TensorSource scales{name + "_scale",
                                   scheme.scale_dtype,
                                   {shape[0], scheme.num_groups(shape[1])},
                                   part(&PackedWeight::scales),
                                   piece_rows};
  if (!scheme.is_packed())
    return {{name, scheme.format == QuantScheme::kFp8 ? at::kFloat8_e4m3fn : at::kChar, shape,
             part(&PackedWeight::packed), piece_rows},
            scales};
  const int64_t words = (shape[1] * scheme.bits() + kWordBits - 1) / kWordBits;
  return {{name + "_packed", at::kInt, {shape[0], words}, part(&PackedWeight::packed), piece_rows},
          scales,
          store::source_of(name + "_shape", ops::to_tensor(shape, at::kCPU).clone())};
}

}  // namespace burnish::weights
