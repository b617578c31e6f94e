#pragma once

#include "burnish/weights/change.h"
#include "burnish/weights/recipe.h"

namespace burnish::weights {

/// A recipe, checked against its models and resolved for each tensor, before any weight is read.
class Merge {
 public:
  using Open = std::function<models::StoredModel(const std::string& name)>;

  Merge(const Fields& recipe, const Open& open, uint64_t seed);
  Merge(const Merge&) = delete;
  Merge& operator=(const Merge&) = delete;
  ~Merge() = default;

  /// The model whose config the result has: the base, or else the first.
  [[nodiscard]] const std::string& lead() const { return lead_; }
  [[nodiscard]] const std::vector<std::string>& notices() const { return notices_; }
  /// What may make the result other than was meant.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  /// The recipe's, or else the one that the models share, or else fp32.
  [[nodiscard]] at::ScalarType type() const { return type_; }
  void set_type(at::ScalarType type) { type_ = type; }
  /// For rounding the result to `type`, from merging a sample of each tensor. The change is that
  /// from the base, or else from the first model, without its adapter.
  [[nodiscard]] ChangeSums estimate_rounding(at::ScalarType type) const;
  [[nodiscard]] store::Contents contents(const store::Files& files, int64_t shard_bytes) const;

 private:
  /// Where a tensor of the result comes from.
  struct Origin {
    const Recipe::Slice* slice = nullptr;
    int64_t layer = -1;  // within the slice, if it is in one
    double depth = 0;
  };

  void open_models(const Open& open);
  /// The model whose vision tower and MTP layers the result has: the lead, unless it lacks some.
  [[nodiscard]] const models::StoredModel& carrier() const;
  /// Those tensors are copied where the models agree, and otherwise mixed as the head is.
  void blend_carried(uint64_t seed);
  void compare_configs(const std::string& name);
  [[nodiscard]] Fields merged_config() const;
  void require_same_layers(const nn::DecoderSpec& merged) const;
  void require_nothing_lost() const;
  [[nodiscard]] Origin origin_of(const std::string& tensor) const;
  [[nodiscard]] store::StoredTensor find(const Recipe::Source& source, const Origin& origin,
                                         const models::Binding& tensor,
                                         bool with_adapter = true) const;
  [[nodiscard]] Blend blend_for(const models::Binding& tensor, uint64_t seed) const;

  Recipe recipe_;
  std::string place_;
  std::map<std::string, models::StoredModel> models_;
  std::map<std::string, models::StoredModel> without_adapters_;
  std::string lead_;
  std::vector<Origin> layers_;
  std::optional<models::StoredModel> result_;
  at::ScalarType type_ = at::kFloat;
  std::vector<Blend> blends_;  // one for each tensor of the result's layout
  std::vector<Blend> carried_blends_;
  std::vector<std::string> notices_;
  std::vector<std::string> warnings_;
};

}  // namespace burnish::weights
