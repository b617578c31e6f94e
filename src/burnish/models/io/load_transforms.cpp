#include "burnish/models/io/load_transforms.h"

#include <ATen/ops/cat.h>

#include <nlohmann/json.hpp>

namespace burnish::models {
namespace {

constexpr std::array<std::string_view, 4> kCodeNames{"int8", "int4", "nf4", "fp4"};

}  // namespace

ops::QuantFormat parse_quant_format(const Fields& fields) {
  const auto code = static_cast<ops::QuantType>(fields.choice("code", kCodeNames, 2));
  const ops::QuantFormat format{
      code, fields.get<int64_t>("block", code == ops::QuantType::kInt8 ? 0 : 64),
      fields.get("double_quant", false)};
  if (format.block_size < 0 || format.block_size % 32 != 0)
    fields.fail("block", "must be a multiple of 32, or 0 for whole rows");
  fields.reject_unknown();
  return format;
}

std::string to_json_string(const ops::QuantFormat& format) {
  return Json{{"code", kCodeNames.at(static_cast<size_t>(format.quant_type))},
              {"block", format.block_size},
              {"double_quant", format.double_quant}}
      .dump();
}

ops::FakeQuant parse_fake_quant(const Fields& fields) {
  const ops::FakeQuant rounding{fields.get<int64_t>("bits"), fields.get<int64_t>("group"),
                                fields.get<bool>("activations")};
  if (rounding.bits != 0 && rounding.bits != 4 && rounding.bits != 8)
    fields.fail("bits", "must be 0, 4 or 8");
  if (rounding.group_size < 0) fields.fail("group", "must be 0 or more");
  fields.reject_unknown();
  return rounding;
}

std::string to_json_string(const ops::FakeQuant& rounding) {
  return Json{{"bits", rounding.bits},
              {"group", rounding.group_size},
              {"activations", rounding.activations}}
      .dump();
}

void quantize_dequantize(store::StoredTensors& stored, const std::vector<WeightBinding>& layout,
                         const ops::QuantFormat& format) {
  // A matrix's scales share their factors, so it is coded whole, and kept for its next rows.
  struct Latest {
    nn::QuantizedWeight matrix;
    WeightBinding binding;
  };
  const auto latest = std::make_shared<Latest>();
  for (const WeightBinding& tensor : layout) {
    if (tensor.quantized == nullptr) continue;
    store::StoredTensor& own = stored.at(tensor.name);
    const auto decode = [=, exact = own.slice(0, tensor.shape),
                         transposed = tensor.quantized->transposed](int64_t first, int64_t count) {
      if (latest->binding.name != tensor.name) {
        latest->binding = {};
        latest->matrix = {.transposed = transposed};
        latest->matrix.values.emplace(tensor.shape[transposed ? 1 : 0],
                                      tensor.shape[transposed ? 0 : 1], format, at::kCPU);
        const WeightBinding fresh{.name = tensor.name,
                                  .shape = tensor.shape,
                                  .traits = tensor.traits,
                                  .quantized = &latest->matrix};
        fresh.fill(std::bind_front(&store::StoredTensor::read_rows, exact));
        latest->binding = fresh;
      }
      return latest->binding.source(at::kFloat)
          .rows(first / tensor.shape[1], count / tensor.shape[1])
          .contiguous();
    };
    own = {own.file, "F32", own.shape, 0, decode};
  }
}

store::StoredTensor resize_rows(const store::StoredTensor& table, int64_t count) {
  const auto decode = [table, stored_rows = table.shape[0], width = table.shape[1]](
                          int64_t first, int64_t elements) {
    const comm::Range old =
        comm::Range{0, stored_rows}.intersect({first / width, elements / width});
    const Tensor rows = old.size > 0 ? table.read_rows(old.first, old.size).to(at::kFloat)
                                     : ops::empty({0, width}, at::kFloat);
    if (old.size == elements / width) return Tensor(rows);
    const Tensor sum = ops::zeros({1, width}, at::kFloat);
    table.read(
        [&](int64_t /*first*/, const Tensor& piece) { sum.add_(piece.sum(0, true, at::kFloat)); });
    return at::cat({rows, (sum / stored_rows).expand({elements / width - rows.size(0), -1})});
  };
  return {table.file, "F32", {count, table.shape[1]}, 0, decode};
}

void resize_embeddings(store::StoredTensors& stored, const nn::DecoderSpec& model,
                       int64_t stored_rows) {
  for (const std::string& module : {model.embedding, model.head}) {
    const auto found = stored.find(module + ".weight");
    if (found != stored.end() && found->second.is_floating_point() &&
        found->second.shape == store::Shape{stored_rows, model.hidden_size})
      found->second = resize_rows(found->second, model.vocab_size);
  }
}

}  // namespace burnish::models
