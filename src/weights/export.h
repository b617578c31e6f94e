#pragma once

#include "burnish/models/stored_model.h"
#include "burnish/weights/gptq.h"

namespace burnish::weights {

struct ExportOptions {
  at::ScalarType type = at::kFloat;  // of what is not quantised
  std::optional<Scheme::Code> code;
  int64_t group_size = 0;  // 0: whole rows for 8 bits, and for 4 the usual size that fits best
};

/// A model for serving, in Hugging Face's format, with its adapter folded in.
class Export {
 public:
  /// Refuses what cannot be written, before any weight is read.
  Export(models::StoredModel model, const ExportOptions& options);

  [[nodiscard]] const std::optional<Scheme>& scheme() const { return scheme_; }
  /// Has GPTQ choose the codes, and not rounding to the nearest. It loads the whole model.
  void calibrate(const std::vector<generate::Tokens>& rows, const models::LoadOptions& load,
                 const Progress& progress);
  [[nodiscard]] store::Contents contents(const store::Files& files, int64_t shard_bytes) const;

 private:
  void choose_matrices(const ExportOptions& options);
  [[nodiscard]] std::vector<store::TensorSource> sources_of(const models::Binding& tensor) const;

  models::StoredModel model_;
  at::ScalarType type_;
  std::optional<Scheme> scheme_;
  std::set<std::string> quantized_;
  std::map<std::string, Quantized> calibrated_;
};

}  // namespace burnish::weights
