#pragma once

#include "burnish/models/family.h"

/// Multi-token prediction. Checkpoints hold its layers past the last of the others.
namespace burnish::models {

/// How many the config promises.
int64_t read_predictor_count(const Family& family, const Fields& config);

nn::DecoderSpec describe_with_predictors(const Family& family, const Fields& config);

}  // namespace burnish::models
