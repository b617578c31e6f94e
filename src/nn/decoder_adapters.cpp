// What changes a decoder beyond its layers' linear modules.

#include "burnish/core/error.h"
#include "burnish/nn/decoder.h"
#include "burnish/nn/prefix.h"

namespace burnish::nn {

std::vector<Adaptable*> Decoder::adaptables() {
  std::vector<Adaptable*> all;
  for (Layer& layer : std::span(layers_).first(spec_.trunk()))
    std::ranges::copy(layer.adaptables(), std::back_inserter(all));
  return all;
}

std::vector<Adaptable*> Decoder::unfrozen_adaptables() {
  std::vector<Adaptable*> all = parameters_.frozen ? decltype(all)() : adaptables();
  if (vision_) std::ranges::copy(vision_->adaptables(), std::back_inserter(all));
  return all;
}

void Decoder::adapt_tables(const TableSpecs& specs) {
  const auto make = [&](const std::string& module, const TableSpec& spec, Holding holding) {
    parameters_.adapters.declare_as(holding);
    return spec.any() ? std::make_shared<const TableAdapter>(
                            parameters_, module, std::array{spec_.vocab_size, spec_.width}, spec,
                            module == spec_.head)
                      : nullptr;
  };
  embedding_adapter_ = make(spec_.embedding, specs.embedding, table_holding(specs.tied));
  head_adapter_ = specs.tied ? embedding_adapter_
                             : make(spec_.head, specs.head, holding_of(std::ssize(chunks_) - 1));
  if (embedding_adapter_) embedding_ = embedding_adapter_->table(embedding_);
  if (head_adapter_) head_ = head_adapter_->table(head_);
}

void Decoder::add_prefix(int64_t length) {
  const AttentionSpec& attention = spec_.layers[0].attention;
  parameters_.adapters.declare_as(Holding::kOwn);
  prefix_ = parameters_.adapters.add_table(
      kPrefixName, length, spec_.trunk() * 2 * attention.kv_heads * attention.head_dim);
  spec_.prefix_length = length;
  if (spec_.learned_positions) *spec_.learned_positions -= length;
}

ops::Head Decoder::whole_head(double scale) const {
  return {.weight = *head_,
          .scale = scale,
          .extra = head_adapter_ ? head_adapter_->columns() : ops::Weight{}};
}

Tensor Decoder::for_head(const Tensor& hidden, const Tensor& rows, const Pass& pass) const {
  if (!head_adapter_) return hidden;
  parameters_.for_units(&Shards::use, head_unit_);
  const Tensor& keys = pass.noise_keys;
  return head_adapter_->widened(hidden, *head_,
                                keys.defined() ? keys.index_select(0, rows % keys.numel()) : keys);
}

Folds Decoder::folds() {
  Folds all;
  for (const Adaptable* block : unfrozen_adaptables()) all.merge(block->folds());
  if (embedding_adapter_)
    all[spec_.embedding + ".weight"] = std::bind_front(&TableAdapter::fold, embedding_adapter_);
  if (head_adapter_ && !has_one_table())
    all[spec_.head + ".weight"] = std::bind_front(&TableAdapter::fold, head_adapter_);
  return all;
}

void Decoder::set_fake_quant(ops::FakeQuant rounding) {
  if (rounding.active()) {
    require(spec_.experts() == nullptr && !spec_.layers[0].attention.qkv.transposed &&
                !spec_.layers[0].attention.latent,
            "This model cannot be exported in whole numbers, so it cannot be trained for that. "
            "Leave out qat.");
    require(!parameters_.format,
            "The base is quantised already. Leave out qat, or load it in floats.");
    require(mesh_->tensor.alone(),
            "qat needs each matrix whole on one rank. Leave out tensor_parallel_size.");
    std::vector<int64_t> widths;
    for (const Adaptable* block : adaptables()) {
      for (const LoraTarget& target : block->targets()) widths.push_back(target.in);
    }
    if (rounding.bits == 4 && rounding.group == 0) rounding.group = ops::usual_group(widths);
    for (const int64_t width : widths) {
      require(rounding.group == 0 || width % rounding.group == 0,
              "A matrix has {} columns, which do not divide into groups of {}. Choose a "
              "qat_group_size that divides them, or int8.",
              width, rounding.group);
    }
  }
  fake_quant_ = rounding;
}

}  // namespace burnish::nn
