// The Decoder's methods for PEFT and QAT.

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
                        StageOwnership ownership) {
    parameters_.adapters.set_ownership(ownership);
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

void Decoder::set_fake_quant(ops::FakeQuant fake_quant) {
  if (fake_quant.active()) {
    require(
        spec_.experts() == nullptr && !spec_.layers[0].attention.qkv_proj.transposed &&
            !spec_.layers[0].attention.mla,
        "This architecture has no int4 or int8 export, so QAT is not supported. Leave out qat.");
    require(!parameters_.quant_format,
            "QAT needs floating-point weights, but the base model is already quantized. Leave out "
            "qat, or load the model unquantized.");
    require(mesh_->tensor.is_single_rank(),
            "QAT does not support tensor parallelism. Leave out tensor_parallel_size.");
    std::vector<int64_t> in_features;
    for (const Adaptable* block : adaptables()) {
      for (const LoraTarget& target : block->lora_targets())
        in_features.push_back(target.in_features);
    }
    if (fake_quant.bits == 4 && fake_quant.group_size == 0)
      fake_quant.group_size = ops::default_group_size(in_features);
    for (const int64_t columns : in_features) {
      require(fake_quant.group_size == 0 || columns % fake_quant.group_size == 0,
              "A matrix has {} columns, which do not divide into groups of {}. Choose a "
              "qat_group_size that divides them, or int8.",
              columns, fake_quant.group_size);
    }
  }
  fake_quant_ = fake_quant;
}

}  // namespace burnish::nn
