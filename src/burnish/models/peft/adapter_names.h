#pragma once

#include <set>

#include "burnish/models/family.h"

/// An adapter names modules as the transformers class that it was made on does: the language model
/// alone, the multimodal model around it, or a class of transformers 4.
namespace burnish::models {

/// An adapter's tensor name with its module renamed. Tensors that belong to no module keep theirs.
std::string with_module_renamed(const std::string& tensor,
                                const std::function<std::string(const std::string&)>& rename);

/// The names by which an adapter's config may refer to the engine's modules.
class AdapterNames {
 public:
  /// For a new adapter, whose config may use those of any class.
  explicit AdapterNames(const Family& family) : family_(&family) {}
  /// For a saved one, whose config uses those of its tensors.
  AdapterNames(const Family& family, const store::StoredTensors& file);

  [[nodiscard]] std::vector<std::string> aliases_of(const std::string& module) const;
  [[nodiscard]] bool is_saved() const { return is_saved_; }
  /// Whether the saved adapter has a copy of this tensor of the base.
  [[nodiscard]] bool has(const std::string& tensor) const { return tensors_.contains(tensor); }
  /// Whether it has factors for the module.
  [[nodiscard]] bool adapts(const std::string& module) const { return adapted_.contains(module); }
  /// Its modules in parts that Burnish only carries.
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

/// Splits a tensor's name, without PEFT's prefix, where its module's name ends.
std::pair<std::string, std::string> split_at_module(const std::string& tensor);

}  // namespace burnish::models
