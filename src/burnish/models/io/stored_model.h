#pragma once

#include "burnish/models/io/weight_bindings.h"
#include "burnish/models/model.h"

namespace burnish::models {

struct AdapterMergeOptions {
  bool check_base = true;    // refuses an adapter that records another base
  bool as_quantized = true;  // a base that was quantised for training has those values
};

/// A model that stays in its files, and is read a few rows at a time. An adapter is added to each
/// piece as it is read, in fp32.
class StoredModel {
 public:
  /// Checks both folders.
  explicit StoredModel(const store::Path& folder, const store::Path& adapter = {},
                       const AdapterMergeOptions& options = {});
  /// With no weights yet, and the carried parts of another model.
  StoredModel(const Fields& config, const StoredModel& carrier);

  [[nodiscard]] const Fields& config() const { return model_->config_; }
  [[nodiscard]] const Family& family() const { return *model_->family_; }
  [[nodiscard]] const nn::DecoderSpec& spec() const { return model_->decoder_.spec(); }
  [[nodiscard]] const std::vector<std::string>& notices() const { return notices_; }
  /// The type of most of the weights that are stored as floats.
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }
  /// Its tensors' names, shapes and traits.
  [[nodiscard]] const std::vector<WeightBinding>& bindings() const { return bindings_; }
  /// The names of the weights of its language model's linear modules, without the head and routers.
  [[nodiscard]] std::vector<std::string> linear_weights() const;
  /// The head, and those of a vision tower, its projector and carried parts.
  [[nodiscard]] std::vector<std::string> other_linear_modules() const;
  [[nodiscard]] const store::StoredTensors& weights() const { return weights_; }
  /// The tensors that a result copies, such as those of a vision tower that is not read.
  [[nodiscard]] const store::StoredTensors& preserved() const;
  /// Its own for one of those in a merge's `result`, or null.
  [[nodiscard]] const store::StoredTensor* preserved_for(const StoredModel& result,
                                                         const std::string& name) const;
  /// All that it reads.
  [[nodiscard]] const std::vector<store::Path>& files() const { return files_; }
  [[nodiscard]] bool has_adapter() const { return !adapter_.empty(); }
  /// What quantisation-aware training rounded. The weights here are the floats behind that.
  [[nodiscard]] const ops::FakeQuant& fake_quant() const { return fake_quant_; }

  [[nodiscard]] StoredModel without_adapter() const { return with_weights(base_); }
  /// The same config, with other values.
  [[nodiscard]] StoredModel with_weights(store::StoredTensors weights) const;

  /// Unless `folded`, it computes as in training: with any adapter beside its base, and `rounding`.
  [[nodiscard]] std::unique_ptr<Model> load(LoadOptions options, bool folded) const;
  /// The files of a whole model with this config.
  [[nodiscard]] store::FolderContents contents(std::vector<store::TensorSource> weights,
                                               at::ScalarType type, const store::Files& files,
                                               int64_t shard_bytes) const;

 private:
  static at::ScalarType dominant_dtype(const store::StoredTensors& tensors);
  void init_meta_model(const Fields& config, std::shared_ptr<const Preserved> carried);
  void merge_adapter(const std::shared_ptr<Model>& trained, const AdapterMergeOptions& options);

  std::shared_ptr<Model> model_;  // It has no memory.
  store::Path folder_;
  store::Path adapter_;
  std::vector<WeightBinding> bindings_;
  store::StoredTensors base_;
  store::StoredTensors weights_;
  std::vector<store::Path> files_;
  std::vector<std::string> notices_;
  at::ScalarType dtype_ = at::kFloat;
  std::optional<ops::QuantFormat> adapter_quantization_;
  ops::FakeQuant fake_quant_;
};

}  // namespace burnish::models
