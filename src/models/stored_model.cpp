#include "burnish/models/stored_model.h"

#include <algorithm>
#include <set>

#include "burnish/core/error.h"
#include "burnish/models/model_folder.h"

namespace burnish::models {

StoredModel::StoredModel(const Fields& config)
    : model_(new Model(config, false)), layout_(bind_weights(model_->decoder_.parameters().base())) {}

StoredModel::StoredModel(const store::Path& folder, const store::Path& adapter, bool checks_base)
    : StoredModel(Fields::read(folder / kModelConfig)) {
  folder_ = folder;
  adapter_ = adapter;
  weights_ = base_ = model_->open_base(folder);
  std::set<store::Path> files{folder / kModelConfig};
  for (const auto& [name, tensor] : base_) files.insert(tensor.file);
  if (has_adapter()) {
    model_->read_adapter(adapter, at::kFloat, at::kCPU);
    for (const auto& [name, tensor] : model_->open_trained(adapter)) files.insert(tensor.file);
    fold();
  }
  files_.assign(files.begin(), files.end());
  if (has_adapter() && checks_base) require_own_base();
}

void StoredModel::require_own_base() const {
  const store::Metadata metadata = store::read_metadata(model_->open_trained(adapter_).begin()->second.file);
  const auto recorded = metadata.find(kBaseKey);
  require(recorded == metadata.end() || recorded->second == formatted("{:016x}", model_->base_fingerprint()),
          "The adapter {} was trained on other weights than those in {}. Name the right base in its "
          "adapter_config.json, or set allow_other_base to use this one.",
          adapter_.string(), folder_.string());
}

void StoredModel::fold() {
  for (const nn::Adaptable* block : model_->decoder_.adaptables()) {
    for (const auto& [name, add] : block->folds()) {
      const store::StoredTensor& base = base_.at(name);
      const int64_t width = base.shape.back();
      const auto decode = [matrix = base.part(0, {c10::multiply_integers(base.shape) / width, width}),
                           adapt = add, width, owner = model_](int64_t first, int64_t count) {
        Tensor rows = matrix.read_rows(first / width, count / width).to(at::kFloat);
        adapt(first / width, rows);
        return rows;
      };
      weights_[name] = {base.file, "F32", base.shape, 0, decode};
    }
  }
}

at::ScalarType StoredModel::type() const {
  std::map<std::string, int64_t> elements;
  for (const auto& [name, tensor] : base_) {
    if (!tensor.decode) elements[tensor.type] += c10::multiply_integers(tensor.shape);
  }
  const auto most = std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; });
  if (most == elements.end()) return at::kFloat;
  return most->first == "BF16" ? at::kBFloat16 : most->first == "F16" ? at::kHalf : at::kFloat;
}

std::vector<std::string> StoredModel::linear_weights() const {
  std::vector<std::string> names;
  for (const nn::Adaptable* block : model_->decoder_.adaptables()) {
    for (const auto& [name, is_parameter] : block->targets()) {
      if (!is_parameter) names.push_back(name + ".weight");
    }
  }
  return names;
}

StoredModel StoredModel::with_weights(store::StoredTensors weights) const {
  require_match(layout_, weights, folder_);
  StoredModel other = *this;
  other.adapter_.clear();
  other.weights_ = other.base_ = std::move(weights);
  return other;
}

std::unique_ptr<Model> StoredModel::load(const LoadOptions& options, bool folded) const {
  std::unique_ptr<Model> model(new Model(config(), false));
  model->read_base(folded ? weights_ : base_, folder_, options);
  if (has_adapter() && !folded) model->load_adapter(adapter_);
  return model;
}

store::Contents StoredModel::contents(std::vector<store::TensorSource> weights, at::ScalarType type,
                                      const store::Files& files, int64_t shard_bytes) const {
  return model_->whole_contents({.files = files, .shard_bytes = shard_bytes}, std::move(weights), type);
}

}  // namespace burnish::models
