#include "burnish/models/peft/adapter_names.h"

#include <algorithm>

#include "burnish/nn/peft/adapter.h"

namespace burnish::models {

std::string with_module_renamed(const std::string& tensor,
                                const std::function<std::string(const std::string&)>& rename) {
  const std::string prefix = nn::peft_name("");
  return tensor.starts_with(prefix) ? prefix + rename(tensor.substr(prefix.size())) : tensor;
}

std::pair<std::string, std::string> split_at_module(const std::string& tensor) {
  size_t end = std::min(tensor.rfind('.'), tensor.size());
  for (const char* marker : {".lora_", ".lokr_", ".vera_", ".base_layer.", ".token_adapter.",
                             ".original_module.", ".modules_to_save."})
    end = std::min(end, tensor.find(marker));
  return {tensor.substr(0, end), tensor.substr(end)};
}

AdapterNames::AdapterNames(const Family& family, const store::StoredTensors& file)
    : family_(&family), is_saved_(true) {
  const std::string prefix = nn::peft_name("");
  for (const auto& [key, tensor] : file) {
    if (!key.starts_with(prefix)) continue;
    const std::string name = key.substr(prefix.size());
    const std::string internal = family.internal_name(name);
    const auto [module, rest] = split_at_module(internal);
    tensors_.insert(internal);
    in_file_[module] = split_at_module(name).first;
    is_renamed_ = is_renamed_ || internal != name;
    if (family.is_preserved(internal)) preserved_.insert(module);
    if (rest.starts_with(".lora_") || rest.starts_with(".lokr_") || rest.starts_with(".vera_"))
      adapted_.insert(module);
  }
}

std::string AdapterNames::other_name(const std::string& module) const {
  std::string name = family_->wrapper_prefix ? family_->wrapped_name(module + ".")
                                             : family_->checkpoint_name(module + ".");
  name.pop_back();
  return name;
}

std::vector<std::string> AdapterNames::aliases_of(const std::string& module) const {
  if (const auto found = in_file_.find(module); found != in_file_.end()) return {found->second};
  if (is_saved_) return {is_renamed_ ? other_name(module) : module};
  if (!family_->wrapper_prefix) return {module};
  return {module, other_name(module)};
}

}  // namespace burnish::models
