#pragma once

#include "burnish/data/dataset.h"
#include "burnish/data/prompt_dataset.h"
#include "burnish/nn/spec.h"
#include "burnish/plan/workload.h"

/// The work in a data set's rows. The data must outlive the result.
namespace burnish::objectives {

template <class Data>
plan::LongestExample longest_of(const Data& data) {
  return {data.summary().longest, [&data] { return data.location_of_longest(); }};
}

plan::Workload workload_of(const nn::DecoderSpec& model, const data::Dataset& data);

/// Of prompts with their answers, or with so many `completions` in their place. With `whole`, a
/// row's answers stay in one micro-batch.
plan::Workload workload_of(const nn::DecoderSpec& model, const data::PromptDataset& data,
                           bool whole, int64_t completions = 0, int64_t completion_tokens = 0);

}  // namespace burnish::objectives
