#include "burnish/train/native_model.h"

#include <nlohmann/json.hpp>
#include <set>

#include "burnish/core/error.h"
#include "burnish/models/io/load_transforms.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/train/checkpoint/signature.h"

namespace burnish::train {
namespace {

/// The config with sorted keys, and without the fields that do not affect what the model computes.
nlohmann::json computing_fields(const Json& config) {
  static const std::set<std::string> others{
      "architectures", "auto_map",     "transformers_version", "dtype",        "torch_dtype",
      "use_cache",     "bos_token_id", "eos_token_id",         "pad_token_id", "name_or_path"};
  nlohmann::json kept = nlohmann::json::object();
  for (const auto& [key, value] : config.items()) {
    if (value.is_null() || key.starts_with('_') || others.contains(key)) continue;
    kept[key] = value.is_object() ? computing_fields(value) : nlohmann::json(value);
  }
  return kept;
}

}  // namespace

void NativeModel::add_to_signature(RunSignature& signature) const {
  const nn::Decoder& decoder = model_.decoder();
  const auto& format = decoder.parameters().quant_format;
  const std::string quantization = format ? " as " + models::to_json_string(*format) : "";
  signature.strict[setting::kBaseWeights] =
      formatted("{:016x}{}", model_.base_fingerprint(), quantization);
  if (!model_.init_summary().empty())
    signature.strict[setting::kRandomInit] = model_.init_summary() + quantization;
  signature.strict[setting::kBaseConfig] =
      computing_fields(Json::parse(model_.config_json())).dump();
  if (const auto& lora = model_.lora()) {
    signature.strict["LoRA's scale"] = model_.lora_scales();
    signature.advisory["lora_dropout"] = formatted("{}", lora->dropout);
  }
  if (const ops::FakeQuant& qat = decoder.fake_quant(); qat.active()) {
    signature.advisory["qat"] = formatted("int{} in groups of {}{}", qat.bits, qat.group_size,
                                          qat.activations ? " with int8 activations" : "");
  }
  if (decoder.vision() != nullptr && !model_.has_adapter())
    signature.strict[setting::kFrozenParts] = model_.frozen().to_string();
}

bool NativeModel::was_loaded_from(const store::Path& checkpoint) const {
  try {
    return !model_.has_adapter() &&
           models::sample_fingerprint(model_.open_trained(checkpoint)) == model_.base_fingerprint();
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace burnish::train
