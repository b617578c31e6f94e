#pragma once

#include "burnish/models/lora_config.h"
#include "burnish/models/weight_files.h"

/// Where an adapter's file differs from its tensors in memory.
namespace burnish::models {

// In the metadata of an adapter's weights: the fingerprint of the base that it was trained on, and
// how that was quantised, if it was.
constexpr const char* kBaseKey = "burnish_base_v1";
constexpr const char* kQuantizationKey = "burnish_quantization_v1";

struct AdapterFile {
  store::StoredTensors trained;  // by their names in memory
  /// Whole tables that PEFT saved beside them, by their names in the file. They replace the base's.
  store::StoredTensors tables;
};

AdapterFile open_adapter(const store::Path& folder, const LoraPlan& plan,
                         const nn::DecoderSpec& model);
store::Metadata adapter_metadata(const store::Path& folder);
/// The base's tensor that one of an adapter's `tables` replaces.
std::string replaced_table(const std::string& name, const nn::DecoderSpec& model);
/// The number of tokens that the base had when the adapter was trained.
int64_t adapter_vocabulary(const store::Path& folder, const nn::DecoderSpec& model);

/// What to write, from the `sources` of the trained `tensors`.
std::vector<store::TensorSource> adapter_sources(std::vector<store::TensorSource> sources,
                                                 const std::vector<Binding>& tensors,
                                                 const LoraPlan& plan,
                                                 const nn::DecoderSpec& model);

}  // namespace burnish::models
