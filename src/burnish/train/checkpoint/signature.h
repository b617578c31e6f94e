#pragma once

#include <string>

#include "burnish/train/trainable_model.h"

/// The settings that a checkpoint records about its run.
namespace burnish::train {

using objectives::RunSignature;

/// Keys in burnish_state.json. They are a stored format and must not change, so messages show
/// `setting_label` instead.
namespace setting {
constexpr const char* kData = "the data's fingerprint";
constexpr const char* kDataSeed = "the data's seed";
constexpr const char* kGlobalBatchSize = "the number of rows in an update";
constexpr const char* kRankBatchSize = "a rank's rows in an update";
constexpr const char* kStepsPerEpoch = "the number of updates in an epoch";
constexpr const char* kTotalSteps = "the number of steps";
constexpr const char* kBaseWeights = "the base model's fingerprint";
constexpr const char* kBaseConfig = "the base model's config";
constexpr const char* kRandomInit = "the random initialization";
constexpr const char* kReference = "the reference's fingerprint";  // set by ReferenceModel
constexpr const char* kReferenceWeights = "the hash of the reference model's weights";
constexpr const char* kFrozenParts = "what is frozen";
constexpr const char* kComputeDtype = "the compute type";
constexpr const char* kOptimizerStateDtype = "the moments' type";
}  // namespace setting

/// What users are shown for a stored key. Most keys are option names, and are their own label.
std::string setting_label(const std::string& key);

/// The part of a run's signature that does not depend on its data or its loop: the model, the
/// optimizer and the precision.
RunSignature training_signature(const TrainableModel& model, const TrainOptions& options);

}  // namespace burnish::train
