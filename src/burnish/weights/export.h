#pragma once

#include "burnish/models/io/stored_model.h"
#include "burnish/weights/gptq.h"

namespace burnish::weights {

struct ExportOptions {
  at::ScalarType dtype = at::kFloat;  // of what is not quantised
  std::optional<QuantScheme::Format> format;
  int64_t group_size = 0;  // 0: whole rows for 8 bits, and for 4 the usual size that fits best
};

/// A model for serving, in Hugging Face's format, with its adapter folded in.
class Export {
 public:
  /// Refuses what cannot be written, before any weight is read.
  Export(models::StoredModel model, const ExportOptions& options);

  [[nodiscard]] const std::optional<QuantScheme>& scheme() const { return scheme_; }
  /// Has GPTQ choose the codes, and not rounding to the nearest. It loads the whole model.
  void calibrate(const std::vector<generate::Tokens>& rows, const models::LoadOptions& load,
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
