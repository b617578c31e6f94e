#include "burnish/weights/merge.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/models/family.h"
#include "burnish/models/io/pretrained.h"

namespace burnish::weights {
namespace {

/// The position and length of the layer index in a tensor's name.
std::optional<std::pair<size_t, size_t>> layer_number_in(const std::string& name) {
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    const size_t end = name.find_first_not_of("0123456789", dot + 1);
    if (end > dot + 1 && end != std::string::npos && name[end] == '.')
      return {{dot + 1, end - dot - 1}};
  }
  return {};
}

void check_density(const TensorMerge& merge, const MergeInput& input, const std::string& location) {
  require(input.density > 0 && input.density <= 1,
          "{}: density is {} for {}. It must be above 0 and at most 1.", location, input.density,
          merge.name);
  require(input.density == 1 || (input.epsilon >= 0 && input.epsilon < input.density &&
                                 input.density + input.epsilon < 1),
          "{}: density is {} and epsilon {} for {}, but density ± epsilon must lie between 0 and "
          "1. Lower epsilon.",
          location, input.density, input.epsilon, merge.name);
}

}  // namespace

Merge::Merge(const Fields& recipe, const Open& open, uint64_t seed)
    : recipe_(recipe), location_(recipe.source()) {
  open_models(open);
  result_.emplace(merged_config(), preserved_source());
  check_same_layers(result_->spec());
  dtype_ = models_.at(primary_).dtype();
  for (const auto& [name, model] : models_) {
    if (model.dtype() != dtype_) dtype_ = at::kFloat;
  }
  dtype_ = recipe_.dtype.value_or(dtype_);
  for (const models::WeightBinding& tensor : result_->bindings())
    merges_.push_back(plan_tensor(tensor, seed));
  plan_preserved(seed);
  check_no_tensor_dropped();
  recipe_.parameters.report_unused(warnings_);
  for (const Recipe::Slice& slice : recipe_.slices) {
    slice.parameters.report_unused(warnings_);
    for (const Recipe::Source& source : slice.sources) source.parameters.report_unused(warnings_);
  }
}

const models::StoredModel& Merge::preserved_source() const {
  const models::StoredModel* largest = &models_.at(primary_);
  for (const auto& [name, model] : models_) {
    if (model.preserved().size() > largest->preserved().size()) largest = &model;
  }
  return *largest;
}

void Merge::plan_preserved(uint64_t seed) {
  for (const auto& [name, tensor] : result_->preserved()) {
    const auto differs = [&, &key = name, &preserved = tensor](const auto& entry) {
      const store::StoredTensor* candidate = entry.second.preserved_for(*result_, key);
      return candidate != nullptr && &entry.second != &preserved_source() &&
             !models::same_values(*candidate, preserved);
    };
    if (!tensor.is_floating_point() || std::ranges::none_of(models_, differs)) continue;
    preserved_merges_.push_back(plan_tensor({name, tensor.shape}, seed));
  }
}

void Merge::open_models(const Open& open) {
  const Recipe::Slice& first = recipe_.slices[0];
  primary_ = first.base.empty() ? first.sources[0].model : first.base;
  const auto model = [&](const std::string& name) -> const models::StoredModel& {
    if (!models_.contains(name)) {
      models_.emplace(name, open(name));
      without_adapters_.emplace(name, models_.at(name).without_adapter());
      compare_configs(name);
    }
    return models_.at(name);
  };
  model(primary_);
  for (Recipe::Slice& slice : recipe_.slices) {
    for (Recipe::Source& source : slice.sources) {
      const int64_t layers = model(source.model).spec().num_hidden_layers();
      const comm::Range range = source.layers.value_or(comm::Range{0, layers});
      source.layers = range;
      require(range.end() <= layers,
              "{}: layer_range ends at {}, but {} has {} layers. Shorten it.", source.location,
              range.end(), source.model, layers);
      const Recipe::Source& other = slice.sources[0];
      require(range.size == other.layers->size,
              "{}: {} gives {} layers, but {} gives {}. Use slices with ranges of one length.",
              source.location, source.model, range.size, other.model, other.layers->size);
    }
    const int64_t count = slice.sources[0].layers->size;
    for (int64_t layer = 0; layer < count; ++layer)
      layers_.push_back(
          {&slice, layer,
           count > 1 ? static_cast<double>(layer) / static_cast<double>(count - 1) : 1});
  }
}

void Merge::compare_configs(const std::string& name) {
  const models::StoredModel& primary_model = models_.at(primary_);
  const models::StoredModel& other = models_.at(name);
  for (const std::string& notice : other.notices())
    notices_.push_back(formatted("{}: {}", name, notice));
  require(!other.spec().vision,
          "{}: {} has a vision tower, and only text-only models can be merged. To merge an "
          "adapter into its base, use `burnish export`.",
          location_, name);
  require(&primary_model.family() == &other.family(),
          "{}: {} is a {} model, and {} a {} model. Merge models of one family.", location_,
          primary_, primary_model.family().model_type, name, other.family().model_type);
  require(primary_model.spec().vocab_size == other.spec().vocab_size,
          "{}: {} has a vocabulary of {} tokens, and {} one of {}. Merge models with the same "
          "vocabulary.",
          location_, primary_, primary_model.spec().vocab_size, name, other.spec().vocab_size);
  // In a hybrid, each kind of mixer has its own heads, so the first layer does not tell.
  const size_t common = std::min(primary_model.spec().layers.size(), other.spec().layers.size());
  for (size_t layer = 0; layer < common; ++layer) {
    const nn::AttentionSpec& ours = primary_model.spec().layers[layer].attention;
    const nn::AttentionSpec& theirs = other.spec().layers[layer].attention;
    const std::array heads{ours.num_heads, ours.head_dim};
    const std::array other_heads{theirs.num_heads, theirs.head_dim};
    require(
        &ours.kind() != &theirs.kind() || heads == other_heads,
        "{}: the number and size of heads are {} in {}, and {} in {}. Merge models of one shape.",
        location_, format_shape(heads), primary_, format_shape(other_heads), name);
  }
  std::vector<std::string> differing;
  for (const std::string& key : primary_model.config().accessed_keys()) {
    const auto value = [&](const models::StoredModel& model) {
      return nlohmann::json(model.config().json().value(key, Json()));
    };
    const bool is_reconciled = key == "num_hidden_layers" || key == "n_layer" ||
                               key == "layer_types" || key == "tie_word_embeddings";
    if (!is_reconciled && !value(primary_model).is_null() && !value(other).is_null() &&
        value(primary_model) != value(other))
      differing.push_back(key);
  }
  if (!differing.empty())
    warnings_.push_back(formatted("{} differs from {} in {}. The result has the latter's config.",
                                  name, primary_, joined(differing)));
}

Fields Merge::merged_config() const {
  const models::StoredModel& primary_model = models_.at(primary_);
  Json config = primary_model.config().json();
  const auto is_untied = [](const auto& entry) { return !entry.second.spec().tie_word_embeddings; };
  if (primary_model.spec().tie_word_embeddings && std::ranges::any_of(models_, is_untied))
    config["tie_word_embeddings"] = false;
  std::vector<int64_t> source_layers;
  for (const Origin& origin : layers_) {
    const auto& sources = origin.slice->sources;
    const auto from_primary = std::ranges::find(sources, primary_, &Recipe::Source::model);
    source_layers.push_back(
        (from_primary != sources.end() ? *from_primary : sources[0]).layers->first + origin.layer);
  }
  const int64_t num_layers = primary_model.spec().num_hidden_layers();
  if (std::ranges::equal(source_layers, std::views::iota(int64_t{0}, num_layers)))
    return {std::move(config), primary_model.config().source()};
  // Per-layer config lists must follow the reordered layers.
  if (primary_model.config().was_accessed("layer_types") &&
      !primary_model.config().has("layer_types")) {
    for (const nn::LayerSpec& layer : primary_model.spec().layers) {
      config["layer_types"].push_back(layer.attention.layer_type());
    }
  }
  for (const char* key :
       {"layer_types", "mlp_layer_types", "no_rope_layers", "attn_type_list", "compress_ratios"}) {
    if (!config.contains(key) || !config[key].is_array() || std::ssize(config[key]) < num_layers)
      continue;
    Json moved = Json::array();
    for (const int64_t layer_index : source_layers)
      moved.push_back(config[key][layer_index % num_layers]);
    config[key] = std::move(moved);
  }
  config[primary_model.config().was_accessed("n_layer") ? "n_layer" : "num_hidden_layers"] =
      source_layers.size();
  return {std::move(config), formatted("The config of the result of {}", location_)};
}

void Merge::check_same_layers(const nn::DecoderSpec& merged) const {
  const auto signature = [](const nn::LayerSpec& layer) {
    const nn::AttentionSpec& attention = layer.attention;
    return std::tuple(attention.window.size > 0, attention.rotary, attention.layer_type(),
                      layer.experts.has_value());
  };
  for (size_t index = 0; index < layers_.size(); ++index) {
    const auto matches = [&](const Recipe::Source& source) {
      return signature(models_.at(source.model)
                           .spec()
                           .layers[source.layers->first + layers_[index].layer]) ==
             signature(merged.layers[index]);
    };
    const auto& sources = layers_[index].slice->sources;
    require(std::ranges::any_of(sources, matches),
            "{}: the config of {} cannot describe layer {} of {} as layer {} of the result: its "
            "attention or experts would differ. Choose ranges that keep the pattern of layers.",
            location_, primary_, sources[0].layers->first + layers_[index].layer, sources[0].model,
            index);
  }
}

void Merge::check_no_tensor_dropped() const {
  std::set<std::string> kinds;
  const auto kind_of = [](std::string name) {
    if (const auto number = layer_number_in(name)) name.erase(number->first, number->second);
    return name;
  };
  for (const models::WeightBinding& tensor : models_.at(primary_).bindings())
    kinds.insert(kind_of(tensor.name));
  kinds.insert(result_->spec().head + ".weight");
  for (const auto& [name, model] : models_) {
    for (const models::WeightBinding& tensor : model.bindings())
      require(kinds.contains(kind_of(tensor.name)),
              "{}: {} has the tensor {}, which {} lacks. Merge models of one shape.", location_,
              name, tensor.name, primary_);
  }
}

Merge::Origin Merge::origin_of(const std::string& tensor) const {
  if (const auto number = layer_number_in(tensor); number && !result_->preserved().contains(tensor))
    return layers_.at(std::stoll(tensor.substr(number->first, number->second)));
  const nn::DecoderSpec& spec = result_->spec();
  const bool comes_first =
      tensor == spec.embedding + ".weight" || tensor == spec.position_embedding + ".weight";
  // As in mergekit, tensors outside the layers take the first value of a gradient list.
  return {comes_first ? &recipe_.slices.front() : &recipe_.slices.back(), -1, 0};
}

store::StoredTensor Merge::find(const Recipe::Source& source, const Origin& origin,
                                const models::WeightBinding& tensor, bool with_adapter) const {
  const models::StoredModel& model = (with_adapter ? models_ : without_adapters_).at(source.model);
  std::string name = tensor.name;
  const store::StoredTensor* found = nullptr;
  if (result_->preserved().contains(name)) {
    found = model.preserved_for(*result_, name);
    if (found == nullptr) found = &result_->preserved().at(name);
  } else {
    if (const auto number = layer_number_in(name))
      name.replace(number->first, number->second,
                   std::to_string(source.layers->first + origin.layer));
    if (model.spec().tie_word_embeddings && name == model.spec().head + ".weight")
      name = model.spec().embedding + ".weight";
    require(model.weights().contains(name),
            "{}: {} lacks the tensor {}, which {} has. Merge models of one shape.", source.location,
            source.model, name, primary_);
    found = &model.weights().at(name);
  }
  const store::Shape& shape = found->shape;
  require(shape == tensor.file_shape(),
          "{}: {} has the shape {} in {}, and {} in {}. Merge models of one shape.",
          source.location, name, format_shape(shape), source.model,
          format_shape(tensor.file_shape()), primary_);
  return found->slice(0, {c10::multiply_integers(shape) / shape.back(), shape.back()});
}

TensorMerge Merge::plan_tensor(const models::WeightBinding& tensor, uint64_t seed) const {
  const Origin origin = origin_of(tensor.name);
  const Recipe::Slice& slice = *origin.slice;
  const auto setting = [&](const char* name, const Recipe::Source* source,
                           std::optional<double> fallback) {
    for (const MergeParameters* level : {source != nullptr ? &source->parameters : nullptr,
                                         &slice.parameters, &recipe_.parameters}) {
      if (const auto value =
              level != nullptr ? level->find(name, tensor.name, origin.depth) : std::nullopt)
        return *value;
    }
    require(fallback.has_value(),
            "{}: {} needs a value of {} for {}. Add it under `parameters`, or add a rule with no "
            "filter.",
            source != nullptr ? source->location : location_, recipe_.method_name, name,
            tensor.name);
    return *fallback;
  };
  const auto flag = [&](const char* name, bool fallback) {
    return setting(name, nullptr, fallback ? 1 : 0) != 0;
  };
  const MergeMethod method = recipe_.method;
  TensorMerge merge{tensor.name, method};
  const bool has_base = method != MergeMethod::kLinear && method != MergeMethod::kPassthrough;
  // Integer tensors, such as a hash router's map, cannot be averaged.
  const bool is_integer = tensor.traits.save_dtype == at::kLong;
  if (is_integer || (has_base && slice.sources.size() == 1)) {
    const auto base = std::ranges::find(slice.sources, slice.base, &Recipe::Source::model);
    return {tensor.name,
            MergeMethod::kPassthrough,
            {},
            {{find(base != slice.sources.end() ? *base : slice.sources[0], origin, tensor)}}};
  }
  const bool is_della = method == MergeMethod::kDella || method == MergeMethod::kDellaLinear;
  double total = 0;
  for (const Recipe::Source& source : slice.sources) {
    MergeInput input{find(source, origin, tensor)};
    if (has_base && source.model == slice.base) {
      merge.base = std::move(input.matrix);
      continue;
    }
    if (method == MergeMethod::kPassthrough) {
      input.weight = setting("scale", &source, 1);
    } else if (method == MergeMethod::kSlerp) {
      input.weight = setting("t", nullptr, {});
    } else if (method != MergeMethod::kModelStock) {
      input.weight = setting("weight", &source, {});
    }
    if (method > MergeMethod::kTaskArithmetic) input.density = setting("density", &source, 1);
    if (is_della) input.epsilon = setting("epsilon", &source, 0.15);
    check_density(merge, input, source.location);
    input.seed = Hash().add(seed).add(tensor.name).add(merge.inputs.size()).value();
    total += input.weight;
    merge.inputs.push_back(std::move(input));
  }
  if (method == MergeMethod::kModelStock) merge.row_wise = flag("filter_wise", false);
  if (method == MergeMethod::kLinear || method >= MergeMethod::kTaskArithmetic)
    merge.normalize =
        flag("normalize", method == MergeMethod::kLinear || method == MergeMethod::kTies ||
                              method == MergeMethod::kDella);
  if (method >= MergeMethod::kTaskArithmetic) merge.lambda = setting("lambda", nullptr, 1);
  if (method > MergeMethod::kTaskArithmetic)
    merge.rescale = flag("rescale", method != MergeMethod::kTies);
  require(method != MergeMethod::kLinear || !merge.normalize || std::abs(total) > 1e-8,
          "{}: the weights for {} add up to zero, so they cannot be normalized. Change them, or "
          "set normalize to false.",
          location_, tensor.name);
  return merge;
}

RoundingStats Merge::estimate_rounding(at::ScalarType dtype) const {
  RoundingStats stats;
  for (size_t index = 0; index < merges_.size(); ++index) {
    const models::WeightBinding& tensor = result_->bindings()[index];
    if (tensor.traits.save_dtype) continue;
    TensorMerge sample = merges_[index];
    if (sample.base) sample.base = sample_rows(*sample.base);
    for (MergeInput& input : sample.inputs) input.matrix = sample_rows(input.matrix);
    const int64_t rows = sample.shape()[0];
    const Tensor merged = merged_source(std::move(sample), at::kFloat).rows(0, rows);
    const Origin origin = origin_of(tensor.name);
    const auto& sources = origin.slice->sources;
    const auto base = std::ranges::find(sources, origin.slice->base, &Recipe::Source::model);
    const store::StoredTensor before =
        find(base != sources.end() ? *base : sources[0], origin, tensor, false);
    stats.add(sample_rows(before).read_rows(0, rows), merged, merged.to(dtype),
              sample_weight(before));
  }
  return stats;
}

store::FolderContents Merge::contents(const store::Files& files, int64_t shard_bytes) const {
  std::vector<store::TensorSource> tensors;
  tensors.reserve(merges_.size());
  for (const models::WeightBinding& tensor : result_->bindings()) {
    tensors.push_back(
        merged_source(merges_[tensors.size()], tensor.traits.save_dtype.value_or(dtype_)));
    tensors.back().file_shape = tensor.file_shape();
  }
  for (const TensorMerge& merge : preserved_merges_)
    tensors.emplace_back(merged_source(merge, dtype_)).file_shape =
        result_->preserved().at(merge.name).shape;
  return result_->contents(std::move(tensors), dtype_, files, shard_bytes);
}

}  // namespace burnish::weights
