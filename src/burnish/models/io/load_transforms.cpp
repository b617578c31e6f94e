#include "burnish/models/io/load_transforms.h"

#include <ATen/ops/cat.h>

#include <nlohmann/json.hpp>

namespace burnish::models {
namespace {

constexpr std::array<std::string_view, 4> kQuantTypeNames{"int8", "int4", "nf4", "fp4"};

}  // namespace

ops::QuantFormat parse_quant_format(const Fields& fields) {
  const auto quant_type = static_cast<ops::QuantType>(fields.choice("code", kQuantTypeNames, 2));
  const ops::QuantFormat format{
      quant_type, fields.get<int64_t>("block", quant_type == ops::QuantType::kInt8 ? 0 : 64),
      fields.get("double_quant", false)};
  if (format.block_size < 0 || format.block_size % 32 != 0)
    fields.fail("block", "must be a multiple of 32, or 0 for one scale per row");
  fields.reject_unknown();
  return format;
}

std::string to_json_string(const ops::QuantFormat& format) {
  return Json{{"code", kQuantTypeNames.at(static_cast<size_t>(format.quant_type))},
              {"block", format.block_size},
              {"double_quant", format.double_quant}}
      .dump();
}

ops::FakeQuant parse_fake_quant(const Fields& fields) {
  const ops::FakeQuant fake_quant{fields.get<int64_t>("bits"), fields.get<int64_t>("group"),
                                  fields.get<bool>("activations")};
  if (fake_quant.bits != 0 && fake_quant.bits != 4 && fake_quant.bits != 8)
    fields.fail("bits", "must be 0, 4 or 8");
  if (fake_quant.group_size < 0) fields.fail("group", "must be 0 or more");
  fields.reject_unknown();
  return fake_quant;
}

std::string to_json_string(const ops::FakeQuant& fake_quant) {
  return Json{{"bits", fake_quant.bits},
              {"group", fake_quant.group_size},
              {"activations", fake_quant.activations}}
      .dump();
}

void quantize_dequantize(store::StoredTensors& stored, const std::vector<WeightBinding>& bindings,
                         const ops::QuantFormat& format) {
  // Double quantization spans a whole matrix, so each is quantized at once and cached for later
  // reads.
  struct Latest {
    nn::QuantizedWeight matrix;
    WeightBinding binding;
  };
  const auto latest = std::make_shared<Latest>();
  for (const WeightBinding& tensor : bindings) {
    if (tensor.quantized == nullptr) continue;
    store::StoredTensor& entry = stored.at(tensor.name);
    const auto decode = [=, original = entry.slice(0, tensor.shape),
                         transposed = tensor.quantized->transposed](int64_t first, int64_t count) {
      if (latest->binding.name != tensor.name) {
        latest->binding = {};
        latest->matrix = {.transposed = transposed};
        latest->matrix.values.emplace(tensor.shape[transposed ? 1 : 0],
                                      tensor.shape[transposed ? 0 : 1], format, at::kCPU);
        const WeightBinding binding{.name = tensor.name,
                                    .shape = tensor.shape,
                                    .traits = tensor.traits,
                                    .quantized = &latest->matrix};
        binding.fill(std::bind_front(&store::StoredTensor::read_rows, original));
        latest->binding = binding;
      }
      return latest->binding.source(at::kFloat)
          .rows(first / tensor.shape[1], count / tensor.shape[1])
          .contiguous();
    };
    entry = {entry.file, "F32", entry.shape, 0, decode};
  }
}

store::StoredTensor resize_rows(const store::StoredTensor& matrix, int64_t count) {
  const auto decode = [matrix, stored_rows = matrix.shape[0], columns = matrix.shape[1]](
                          int64_t first, int64_t elements) {
    const comm::Range old =
        comm::Range{0, stored_rows}.intersect({first / columns, elements / columns});
    const Tensor rows = old.size > 0 ? matrix.read_rows(old.first, old.size).to(at::kFloat)
                                     : ops::empty({0, columns}, at::kFloat);
    if (old.size == elements / columns) return Tensor(rows);
    const Tensor sum = ops::zeros({1, columns}, at::kFloat);
    matrix.read(
        [&](int64_t /*first*/, const Tensor& chunk) { sum.add_(chunk.sum(0, true, at::kFloat)); });
    return at::cat({rows, (sum / stored_rows).expand({elements / columns - rows.size(0), -1})});
  };
  return {matrix.file, "F32", {count, matrix.shape[1]}, 0, decode};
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
