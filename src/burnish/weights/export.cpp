#include "burnish/weights/export.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/pool.h"
#include "burnish/models/family.h"
#include "burnish/models/io/model_folder.h"
#include "burnish/store/finite.h"

namespace burnish::weights {

Export::Export(models::StoredModel model, const ExportOptions& options)
    : model_(std::move(model)), dtype_(options.dtype) {
  if (options.format) select_quantized_weights(options);
}

void Export::select_quantized_weights(const ExportOptions& options) {
  const nn::DecoderSpec& spec = model_.spec();
  const std::string& family = model_.family().model_type;
  require(!spec.layers[0].attention.qkv_proj.transposed,
          "A {} model cannot be quantized for compressed-tensors, whose loaders support nn.Linear "
          "but not Conv1D. Leave out quantization.",
          family);
  require(
      spec.experts() == nullptr,
      "A {} model has experts, and exporting MoE to compressed-tensors is not supported. Leave out "
      "quantization.",
      family);
  const std::vector<std::string> names = model_.linear_weights();
  const auto find_indivisible = [&](int64_t group) {
    return std::ranges::find_if(names, [&](const std::string& name) {
      return model_.weights().at(name).shape[1] % group != 0;
    });
  };
  int64_t group = options.group_size;
  if (group == 0 && options.format == QuantScheme::kInt4) {
    std::vector<int64_t> in_features;
    in_features.reserve(names.size());
    for (const std::string& name : names) in_features.push_back(model_.weights().at(name).shape[1]);
    group = ops::default_group_size(in_features);
  }
  require(group == 0 || QuantScheme{*options.format}.is_packed(),
          "fp8 and w8a8 have per-channel scales. Leave out group_size.");
  if (const auto name = group > 0 ? find_indivisible(group) : names.end(); name != names.end()) {
    reject(
        "{} has {} columns, which do not divide into groups of {}. Choose a group_size that "
        "divides them, or int8.",
        *name, model_.weights().at(*name).shape[1], group);
  }
  scheme_ = {*options.format, group, dtype_};
  quantized_.insert(names.begin(), names.end());
}

void Export::calibrate(const std::vector<generate::Tokens>& sequences,
                       const models::LoadOptions& load, const Progress& progress) {
  expect(scheme_ && scheme_->format != QuantScheme::kFp8,
         "calibrate: GPTQ needs an integer format");
  require(!sequences.empty(), "GPTQ has no calibration data. Set dataset_name.");
  calibrated_ = weights::calibrate(*model_.load(load, true), model_.weights(), quantized_, *scheme_,
                                   sequences, progress);
  pool::trim();
}

std::vector<store::TensorSource> Export::sources_of(const models::WeightBinding& tensor) const {
  const std::string& name = tensor.name;
  const auto read = std::bind_front(&store::StoredTensor::read_rows,
                                    model_.weights().at(name).slice(0, tensor.shape));
  if (!quantized_.contains(name)) {
    return {{.name = name,
             .dtype = tensor.traits.save_dtype.value_or(dtype_),
             .shape = tensor.shape,
             .rows = read,
             .file_shape = tensor.file_shape()}};
  }
  if (const auto found = calibrated_.find(name); found != calibrated_.end()) {
    return compressed_sources(name, tensor.shape, *scheme_,
                              [all = found->second](int64_t first, int64_t count) {
                                return PackedWeight{all.packed.narrow(0, first, count),
                                                    all.scales.narrow(0, first, count)};
                              });
  }
  return compressed_sources(
      name, tensor.shape, *scheme_, [read, name, scheme = *scheme_](int64_t first, int64_t count) {
        const Tensor rows = store::checked_cast(read(first, count), at::kFloat, name);
        const Tensor scales = scheme.scales(rows);
        return PackedWeight{scheme.pack(scheme.quantize(rows, scales)), scales};
      });
}

store::FolderContents Export::contents(const store::Files& files, int64_t shard_bytes) const {
  std::vector<store::TensorSource> sources;
  for (const models::WeightBinding& tensor : model_.bindings())
    std::ranges::move(sources_of(tensor), std::back_inserter(sources));
  store::FolderContents contents = model_.contents(std::move(sources), dtype_, files, shard_bytes);
  if (!scheme_) return contents;
  Json config = Json::parse(contents.files.at(models::kModelConfig));
  config["quantization_config"] = scheme_->config(model_.other_linear_modules());
  contents.files[models::kModelConfig] = config.dump(2) + "\n";
  return contents;
}

}  // namespace burnish::weights
