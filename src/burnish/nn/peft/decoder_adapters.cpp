// What changes a decoder beyond its layers' linear modules.

#include "burnish/core/error.h"
#include "burnish/nn/decoder.h"
#include "burnish/nn/peft/prefix_tuning.h"

namespace burnish::nn {

std::vector<Adaptable*> Decoder::adaptables() {
  std::vector<Adaptable*> all;
  for (TransformerLayer& layer : std::span(layers_).first(spec_.num_hidden_layers()))
    std::ranges::copy(layer.adaptables(), std::back_inserter(all));
  return all;
}

std::vector<Adaptable*> Decoder::unfrozen_adaptables() {
  std::vector<Adaptable*> all = parameters_.frozen ? decltype(all)() : adaptables();
  if (vision_) std::ranges::copy(vision_->adaptables(), std::back_inserter(all));
  return all;
}

void Decoder::add_embedding_adapters(const EmbeddingAdapterSpecs& specs) {
  const auto make = [&](const std::string& module, const EmbeddingAdapterSpec& spec,
                        StageOwnership holding) {
    parameters_.adapters.set_ownership(holding);
    return spec.any() ? std::make_shared<const EmbeddingAdapter>(
                            parameters_, module, std::array{spec_.vocab_size, spec_.hidden_size},
                            spec, module == spec_.head)
                      : nullptr;
  };
  embedding_adapter_ = make(spec_.embedding, specs.embedding, embedding_ownership(specs.tied));
  head_adapter_ = specs.tied ? embedding_adapter_
                             : make(spec_.head, specs.head, ownership_of(std::ssize(chunks_) - 1));
  if (embedding_adapter_) embedding_ = embedding_adapter_->weight(embedding_);
  if (head_adapter_) head_ = head_adapter_->weight(head_);
}

void Decoder::add_prefix(int64_t length) {
  const AttentionSpec& attention = spec_.layers[0].attention;
  parameters_.adapters.set_ownership(StageOwnership::kOwned);
  prefix_ = parameters_.adapters.add_embedding(
      kPrefixName, length,
      spec_.num_hidden_layers() * 2 * attention.num_kv_heads * attention.head_dim);
  spec_.prefix_length = length;
  if (spec_.learned_positions) *spec_.learned_positions -= length;
}

ops::LmHead Decoder::head_with_adapter(double scale) const {
  return {.weight = *head_,
          .scale = scale,
          .extra = head_adapter_ ? head_adapter_->extra_columns() : ops::Weight{}};
}

Tensor Decoder::head_input(const Tensor& hidden, const Tensor& rows,
                           const ForwardContext& ctx) const {
  if (!head_adapter_) return hidden;
  parameters_.for_each_zero(&ZeroSharding::unshard, head_unit_);
  const Tensor& keys = ctx.dropout_keys;
  return head_adapter_->extend_hidden(
      hidden, *head_, keys.defined() ? keys.index_select(0, rows % keys.numel()) : keys);
}

MergeFns Decoder::merge_fns() {
  MergeFns all;
  for (const Adaptable* block : unfrozen_adaptables()) all.merge(block->merge_fns());
  if (embedding_adapter_)
    all[spec_.embedding + ".weight"] =
        std::bind_front(&EmbeddingAdapter::merge_into, embedding_adapter_);
  if (head_adapter_ && !has_tied_embeddings())
    all[spec_.head + ".weight"] = std::bind_front(&EmbeddingAdapter::merge_into, head_adapter_);
  return all;
}

void Decoder::set_fake_quant(ops::FakeQuant rounding) {
  if (rounding.active()) {
    require(spec_.experts() == nullptr && !spec_.layers[0].attention.qkv_proj.transposed &&
                !spec_.layers[0].attention.mla,
            "This model cannot be exported in whole numbers, so it cannot be trained for that. "
            "Leave out qat.");
    require(!parameters_.quant_format,
            "The base is quantised already. Leave out qat, or load it in floats.");
    require(mesh_->tensor.is_single_rank(),
            "qat needs each matrix whole on one rank. Leave out tensor_parallel_size.");
    std::vector<int64_t> widths;
    for (const Adaptable* block : adaptables()) {
      for (const LoraTarget& target : block->lora_targets()) widths.push_back(target.in_features);
    }
    if (rounding.bits == 4 && rounding.group_size == 0)
      rounding.group_size = ops::default_group_size(widths);
    for (const int64_t width : widths) {
      require(rounding.group_size == 0 || width % rounding.group_size == 0,
              "A matrix has {} columns, which do not divide into groups of {}. Choose a "
              "qat_group_size that divides them, or int8.",
              width, rounding.group_size);
    }
  }
  fake_quant_ = rounding;
}

}  // namespace burnish::nn
