#pragma once

#include "burnish/weights/recipe.h"
#include "burnish/weights/rounding_error.h"

namespace burnish::weights {

/// A merge recipe, validated against its models and resolved for each tensor before any weight is
/// read.
class Merge {
 public:
  using Open = std::function<models::StoredModel(const std::string& name)>;

  Merge(const Fields& recipe, const Open& open, uint64_t seed);
  Merge(const Merge&) = delete;
  Merge& operator=(const Merge&) = delete;
  ~Merge() = default;

  /// The model that supplies the config: the base model, or else the first.
  [[nodiscard]] const std::string& primary() const { return primary_; }
  [[nodiscard]] const std::vector<std::string>& notices() const { return notices_; }
  /// Likely mistakes in the recipe.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  /// The recipe's dtype, or else the one that all models share, or else fp32.
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }
  void set_dtype(at::ScalarType dtype) { dtype_ = dtype; }
  /// Estimates the effect of casting the result to `dtype`, by merging a sample of each tensor. The
  /// delta is measured from the base model, or else from the first model without its adapter.
  [[nodiscard]] RoundingStats estimate_rounding(at::ScalarType dtype) const;
  [[nodiscard]] store::FolderContents contents(const store::Files& files,
                                               int64_t shard_bytes) const;

 private:
  /// Where a tensor of the result comes from.
  struct Origin {
    const Recipe::Slice* slice = nullptr;
    int64_t layer = -1;  // within the slice; -1 outside the layers
    double depth = 0;
  };

  void open_models(const Open& open);
  /// The model that supplies the preserved tensors: the primary one, unless another has more.
  [[nodiscard]] const models::StoredModel& preserved_source() const;
  /// Preserved tensors are copied if the models agree, and otherwise merged like the LM head.
  void plan_preserved(uint64_t seed);
  void compare_configs(const std::string& name);
  [[nodiscard]] Fields merged_config() const;
  void check_same_layers(const nn::DecoderSpec& merged) const;
  void check_no_tensor_dropped() const;
  [[nodiscard]] Origin origin_of(const std::string& tensor) const;
  [[nodiscard]] store::StoredTensor find(const Recipe::Source& source, const Origin& origin,
                                         const models::WeightBinding& tensor,
                                         bool with_adapter = true) const;
  [[nodiscard]] TensorMerge plan_tensor(const models::WeightBinding& tensor, uint64_t seed) const;

  Recipe recipe_;
  std::string location_;
  std::map<std::string, models::StoredModel> models_;
  std::map<std::string, models::StoredModel> without_adapters_;
  std::string primary_;
  std::vector<Origin> layers_;
  std::optional<models::StoredModel> result_;
  at::ScalarType dtype_ = at::kFloat;
  std::vector<TensorMerge> merges_;  // one for each of the result's bindings
  std::vector<TensorMerge> preserved_merges_;
  std::vector<std::string> notices_;
  std::vector<std::string> warnings_;
};

}  // namespace burnish::weights
