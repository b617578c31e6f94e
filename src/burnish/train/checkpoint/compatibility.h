#pragma once

#include "burnish/train/checkpoint/checkpoint.h"

/// Whether a checkpoint is this run's.
namespace burnish::train {

/// The fixed settings that say which examples each step takes.
objectives::Settings data_settings(uint64_t fingerprint, const data::SamplerOptions& order,
                                   int64_t steps_per_epoch);
/// The fixed settings that tell the model's base from another.
objectives::Settings base_settings(const models::Model& model);

/// Where a resumed run starts.
struct ResumePoint {
  store::Path folder;
  int64_t step = 0;
  bool has_same_data = true;  // false only under ignore_data_skip
};

/// Refuses a verified checkpoint that is not this run's. It warns of settings that differ.
ResumePoint check_checkpoint(const store::Path& folder, const RunSignature& identity,
                             const models::Model& model, const TrainOptions& options,
                             const Notify& warn);

}  // namespace burnish::train
