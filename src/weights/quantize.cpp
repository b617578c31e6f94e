#include "burnish/weights/quantize.h"

#include <ATen/ops/constant_pad_nd.h>

#include <nlohmann/json.hpp>

#include "burnish/models/compressed_tensors.h"
#include "burnish/ops/device.h"

namespace burnish::weights {
namespace {

constexpr double kLargestFp8 = 448;
constexpr int64_t kWordBits = 32;

Tensor in_groups(const Tensor& rows, const Tensor& scales) {
  return rows.unflatten(1, {scales.size(1), -1});
}

}  // namespace

Tensor Scheme::scales(const Tensor& rows, double reach) const {
  // The least positive fp16 number, so that a group of zeros has codes of zero.
  constexpr double kLeast = 0x1p-24;
  const Tensor largest = rows.unflatten(1, {groups(rows.size(1)), -1}).abs().amax(2);
  const double top = code == kFp8 ? kLargestFp8 : half_range() - 0.5;
  return (largest * reach / top).clamp_min_(kLeast).to(scale_type).to(at::kFloat);
}

Tensor Scheme::codes(const Tensor& rows, const Tensor& scales) const {
  const Tensor steps = (in_groups(rows, scales) / scales.unsqueeze(2)).flatten(1);
  if (code != kFp8) return steps.round_().clamp_(-half_range(), half_range() - 1);
  return steps.clamp_(-kLargestFp8, kLargestFp8).to(at::kFloat8_e4m3fn).to(at::kFloat);
}

Tensor Scheme::packed(const Tensor& codes) const {
  if (!is_packed()) return codes.to(code == kFp8 ? at::kFloat8_e4m3fn : at::kChar);
  const int64_t in_word = kWordBits / bits();
  const Tensor bytes = at::constant_pad_nd((codes + half_range()).to(at::kByte),
                                           {0, (in_word - codes.size(1) % in_word) % in_word});
  const Tensor pairs = bytes.unflatten(1, {-1, 2});
  return (code == kInt8 ? bytes : pairs.select(2, 0).add(pairs.select(2, 1), 16))
      .contiguous()
      .view(at::kInt);
}

Json Scheme::config(const std::vector<std::string>& ignored) const {
  const char* format = code == kFp8        ? "float-quantized"
                       : code == kInt8Both ? "int-quantized"
                                           : "pack-quantized";
  const Json weights{{"num_bits", bits()},
                     {"type", code == kFp8 ? "float" : "int"},
                     {"symmetric", true},
                     {"strategy", group > 0 ? "group" : "channel"},
                     {"group_size", group > 0 ? Json(group) : Json()},
                     {"dynamic", false}};
  const Json inputs{{"num_bits", 8},
                    {"type", "int"},
                    {"symmetric", true},
                    {"strategy", "token"},
                    {"dynamic", true}};
  const Json layers{{"targets", Json::array({"Linear"})},
                    {"weights", weights},
                    {"input_activations", code == kInt8Both ? inputs : Json()},
                    {"format", format}};
  return {{"quant_method", models::kCompressedTensors},
          {"format", format},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", layers}}},
          {"ignore", ignored}};
}

Tensor scaled(const Tensor& codes, const Tensor& scales) {
  return (in_groups(codes, scales) * scales.unsqueeze(2)).flatten(1);
}

std::vector<store::TensorSource> compressed_sources(
    const std::string& name, const store::Shape& shape, const Scheme& scheme,
    const std::function<Quantized(int64_t, int64_t)>& rows) {
  const int64_t piece_rows = std::max<int64_t>((int64_t{1} << 19) / shape[1], 1);
  const auto part = [rows](Tensor Quantized::* member) {
    return [rows, member](int64_t first, int64_t count) { return rows(first, count).*member; };
  };
  const store::TensorSource scales{name + "_scale",
                                   scheme.scale_type,
                                   {shape[0], scheme.groups(shape[1])},
                                   part(&Quantized::scales),
                                   piece_rows};
  if (!scheme.is_packed())
    return {{name, scheme.code == Scheme::kFp8 ? at::kFloat8_e4m3fn : at::kChar, shape,
             part(&Quantized::packed), piece_rows},
            scales};
  const int64_t words = (shape[1] * scheme.bits() + kWordBits - 1) / kWordBits;
  return {{name + "_packed", at::kInt, {shape[0], words}, part(&Quantized::packed), piece_rows},
          scales,
          store::source_of(name + "_shape", ops::to_tensor(shape, at::kCPU).clone())};
}

}  // namespace burnish::weights
