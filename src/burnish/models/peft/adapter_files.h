#pragma once

#include "burnish/models/io/weight_bindings.h"
#include "burnish/models/peft/adapter_config.h"

/// Where an adapter's file differs from its tensors in memory.
namespace burnish::models {

// In the metadata of an adapter's weights: the fingerprint of the base that it was trained on, and
// how that was quantised, if it was.
constexpr const char* kBaseKey = "burnish_base_v1";
constexpr const char* kQuantizationKey = "burnish_quantization_v1";

constexpr std::string_view kMergeWithPeft =
    "To use this adapter as it is, run it with PEFT, or have PEFT merge it into its base with "
    "merge_and_unload() and name the result.";

/// The names are the engine's, whichever class of transformers the adapter was made on.
struct AdapterFile {
  store::StoredTensors trained;  // by their names in memory
  /// Whole tables that PEFT saved beside them. They replace the base's.
  store::StoredTensors embeddings;
  store::StoredTensors preserved;  // for parts of the base that are only carried, such as a tower
};

AdapterFile open_adapter(const store::Path& folder, const Family& family, const AdapterPlan& plan,
                         const nn::DecoderSpec& model);
AdapterNames adapter_names(const store::Path& folder, const Family& family);
store::Metadata adapter_metadata(const store::Path& folder);
/// The base's tensor that one of an adapter's `tables` replaces.
std::string replaced_embedding(const std::string& name, const nn::DecoderSpec& model);
/// The number of tokens that the base had when the adapter was trained.
int64_t adapter_vocab_size(const store::Path& folder, const Family& family,
                           const nn::DecoderSpec& model);

/// What to write, from the `sources` of the trained `tensors`.
std::vector<store::TensorSource> adapter_sources(std::vector<store::TensorSource> sources,
                                                 const std::vector<WeightBinding>& tensors,
                                                 const AdapterPlan& plan,
                                                 const nn::DecoderSpec& model);

}  // namespace burnish::models
