#pragma once

#include <set>

#include "burnish/models/family.h"

/// An adapter's module names depend on the transformers class that it was trained on: the language
/// model alone, its multimodal wrapper, or a class from transformers 4.
namespace burnish::models {

/// Renames the module in an adapter tensor's name. Tensors outside any module are unchanged.
std::string with_module_renamed(const std::string& tensor,
                                const std::function<std::string(const std::string&)>& rename);

/// The names by which an adapter's config may refer to each module.
class AdapterNames {
 public:
  /// For a new adapter, whose config may use any class's names.
  explicit AdapterNames(const Family& family) : family_(&family) {}
  /// For a saved adapter, whose config uses the same names as its tensors.
  AdapterNames(const Family& family, const store::StoredTensors& file);

  [[nodiscard]] std::vector<std::string> aliases_of(const std::string& module) const;
  [[nodiscard]] bool is_saved() const { return is_saved_; }
  /// Whether the saved adapter has a copy of this base tensor.
  [[nodiscard]] bool has(const std::string& tensor) const { return tensors_.contains(tensor); }
  /// Whether the saved adapter has low-rank weights for the module.
  [[nodiscard]] bool adapts(const std::string& module) const { return adapted_.contains(module); }
  /// The saved adapter's modules in preserved parts, which are not loaded.
  [[nodiscard]] const std::set<std::string>& preserved() const { return preserved_; }

 private:
  [[nodiscard]] std::string other_name(const std::string& module) const;

  const Family* family_;
  bool is_saved_ = false;
  bool is_renamed_ = false;
  std::map<std::string, std::string> in_file_;
  std::set<std::string> tensors_;
  std::set<std::string> adapted_;
  std::set<std::string> preserved_;
};

/// Splits a tensor name, without PEFT's prefix, into the module name and the rest.
std::pair<std::string, std::string> split_at_module(const std::string& tensor);

}  // namespace burnish::models
