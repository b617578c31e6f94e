#include "burnish/models/published.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/models/model_folder.h"
#include "burnish/models/predictors.h"
#include "burnish/models/quantized.h"
#include "burnish/models/standard.h"
#include "burnish/nn/experts.h"

namespace burnish::models {
namespace {

namespace fs = std::filesystem;

/// transformers may save a layer's experts as two tensors, [experts, out, in].
void take_experts_apart(store::StoredTensors& weights, const nn::ExpertsSpec& experts,
                        int64_t width) {
  for (size_t which = 0; which < nn::kStackNames.size() && !experts.stacked; ++which) {
    const auto found = weights.find(experts.name + nn::kStackNames.at(which));
    const store::Shape each =
        which == 0 ? store::Shape{experts.width, width} : store::Shape{width, experts.width};
    const int64_t matrices = which == 0 ? 2 : 1;
    if (found == weights.end() || !found->second.holds_floats() ||
        found->second.shape != store::Shape{experts.count, matrices * each[0], each[1]})
      continue;
    for (int64_t i = 0; i < experts.count * matrices; ++i) {
      const std::string name = formatted("{}.{}.{}.weight", experts.name, i / matrices,
                                         experts.matrices.at(2 * which + i % matrices));
      weights.emplace(name, found->second.part(i * each[0] * each[1], each));
    }
    weights.erase(found);
  }
}

/// Likewise it may save stacks with each matrix turned.
void turn_stacks(store::StoredTensors& weights, const nn::ExpertsSpec& experts, int64_t width) {
  for (size_t which = 0; which < nn::kStackNames.size() && experts.stacked; ++which) {
    const auto found = weights.find(experts.name + nn::kStackNames.at(which));
    const int64_t in = which == 0 ? width : experts.width;
    const int64_t out = which == 0 ? 2 * experts.width : width;
    if (found == weights.end() || in == out || experts.adapters_transposed ||
        !found->second.holds_floats() ||
        found->second.shape != store::Shape{experts.count, out, in})
      continue;
    const auto decode = [stored = found->second, size = in * out](int64_t first, int64_t count) {
      const int64_t expert = first / size;
      return stored.read_rows(expert, (first + count + size - 1) / size - expert)
          .mT()
          .flatten()
          .narrow(0, first - expert * size, count);
    };
    found->second = {found->second.file, found->second.type, {experts.count, in, out}, 0, decode};
  }
}

/// A router's table is held in floats, which are exact for experts' numbers.
void read_table(store::StoredTensors& weights, const nn::ExpertsSpec& experts) {
  const auto found = weights.find(experts.router.table);
  if (found == weights.end()) return;
  const store::StoredTensor stored = found->second;
  require((stored.type == "I64" || stored.type == "I32") && stored.shape.size() == 2,
          "{}: {} is {} {}, and not a table of whole numbers. Fetch the model again.",
          stored.file.string(), found->first, stored.type, listed(stored.shape));
  found->second = {
      stored.file, "F32", stored.shape, 0,
      [stored, name = found->first, limit = experts.count](int64_t first, int64_t count) {
        const Tensor ids = stored.part(first, {count}).read_rows(0, count);
        require(ids.ge(0).logical_and(ids.lt(limit)).all().item<bool>(),
                "{}: {} names an expert that is not among the config's {}. Check that "
                "the config and the weights belong together.",
                stored.file.string(), name, limit);
        return ids.to(at::kFloat);
      }};
}

}  // namespace

bool same_values(const store::StoredTensor& a, const store::StoredTensor& b) {
  bool same = a.shape == b.shape && a.holds_floats() && b.holds_floats();
  if (!same) return false;
  a.read([&](int64_t first, const Tensor& rows) {
    same = same && rows.equal(b.read_rows(first, rows.size(0)).to(rows.dtype()));
  });
  return same;
}

std::vector<std::string> parts_left_out(const Family& family, const Fields& config,
                                        const nn::DecoderSpec& spec) {
  std::vector<std::string> starts = family.left_out;
  if (family.predictor != nullptr)
    return spec.predictors() > 0 ? std::vector<std::string>() : starts;
  for (int64_t i = spec.predictors(); i < read_predictor_count(family, config); ++i)
    starts.push_back(layer_name(spec.trunk() + i, ""));
  return starts;
}

Published open_published(const store::Path& folder, const Family& family, const Fields& config,
                         const nn::DecoderSpec& spec) {
  const bool safe = fs::exists(folder / "model.safetensors") ||
                    fs::exists(folder / "model.safetensors.index.json");
  require(
      safe || !(fs::exists(folder / "pytorch_model.bin") ||
                fs::exists(folder / "pytorch_model.bin.index.json")),
      "{} holds only pickled weights, which can run code when read. Convert them to safetensors.",
      folder.string());
  const std::string head = spec.head + ".weight";
  const std::vector<std::string> unread = parts_left_out(family, config, spec);
  Published published;
  store::StoredTensors& weights = published.weights;
  for (auto& [key, tensor] : store::open_weights(folder, "model")) {
    std::string name = family.own_name(key);
    if (std::ranges::any_of(family.buffers, [&](const auto& end) { return name.ends_with(end); }))
      continue;
    if (std::ranges::any_of(unread, [&](const auto& start) { return name.starts_with(start); })) {
      published.left_out[family.stored_name(name)] = std::move(tensor);
      continue;
    }
    name.insert(0, "^");
    for (const auto& [theirs, ours] : family.renames) {
      if (const size_t at = name.find(theirs); at != std::string::npos)
        name.replace(at, theirs.size(), ours);
    }
    if (name.starts_with('^')) name.erase(0, 1);
    weights[name.starts_with(head) || name.starts_with(family.prefix) ? name
                                                                      : family.prefix + name] =
        std::move(tensor);
  }
  decode_quantized(weights, config);
  for (const nn::LayerSpec& layer : spec.layers) {
    if (!layer.experts) continue;
    take_experts_apart(weights, *layer.experts, spec.width);
    turn_stacks(weights, *layer.experts, spec.width);
    read_table(weights, *layer.experts);
  }
  // Predictors share the model's own embedding and head.
  for (int64_t index = spec.trunk(); index < std::ssize(spec.layers); ++index) {
    for (const char* copy : kMtpSharedWeights) {
      if (weights.erase(layer_name(index, copy)) == 0) continue;
      published.shared_weights[layer_name(index, copy)] =
          copy == kMtpSharedWeights[0] || spec.tied_head ? spec.embedding + ".weight" : head;
    }
  }
  if (spec.tied_head && weights.contains(head)) {
    const auto [embedding, moved] = weights.try_emplace(spec.embedding + ".weight", weights[head]);
    require(moved || same_values(embedding->second, weights[head]),
            "{}: tie_word_embeddings is true, but {} differs from the embedding. Set it to false.",
            (folder / kModelConfig).string(), head);
    weights.erase(head);
  }
  return published;
}

}  // namespace burnish::models
