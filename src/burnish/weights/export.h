#pragma once

#include "burnish/models/io/stored_model.h"
#include "burnish/weights/gptq.h"

namespace burnish::weights {

struct ExportOptions {
  at::ScalarType dtype = at::kFloat;  // of the unquantized tensors
  std::optional<QuantScheme::Format> format;
  int64_t group_size = 0;  // 0: per-channel for 8 bits, and the default group size for int4
};

/// Exports a model in Hugging Face's format for serving, with any adapter merged in.
class Export {
 public:
  /// Rejects unsupported combinations before any weight is read.
  Export(models::StoredModel model, const ExportOptions& options);

  [[nodiscard]] const std::optional<QuantScheme>& scheme() const { return scheme_; }
  /// Quantizes with GPTQ instead of round-to-nearest. Loads the whole model.
  void calibrate(const std::vector<generate::Tokens>& sequences, const models::LoadOptions& load,
                 const Progress& progress);
  [[nodiscard]] store::FolderContents contents(const store::Files& files,
                                               int64_t shard_bytes) const;

 private:
  void select_quantized_weights(const ExportOptions& options);
  [[nodiscard]] std::vector<store::TensorSource> sources_of(
      const models::WeightBinding& tensor) const;

  models::StoredModel model_;
  at::ScalarType dtype_;
  std::optional<QuantScheme> scheme_;
  std::set<std::string> quantized_;
  std::map<std::string, PackedWeight> calibrated_;
};

}  // namespace burnish::weights
