#include "burnish/objectives/workload.h"

#include <algorithm>
#include <numeric>

#include "burnish/nn/vision/image_tokens.h"
#include "burnish/objectives/scoring.h"

namespace burnish::objectives {
namespace {

void add_pictures(const nn::DecoderSpec& model, const data::Images& pictures, plan::Work& work) {
  if (!model.vision) return;
  for (const data::Image& picture : pictures) {
    const nn::PatchGrid grid = nn::PatchGrid::of(*model.vision, picture);
    work.patches += static_cast<double>(grid.patches());
    work.patch_pairs += static_cast<double>(grid.patches() * grid.area());
  }
}

plan::Work work_of(const nn::DecoderSpec& model, const data::CompletionGroup& exchange,
                   bool whole) {
  const int64_t prompt = std::ssize(exchange.prompt);
  // An answer's last token is a target, but no input.
  std::vector<int64_t> inputs;
  inputs.reserve(exchange.completions.size());
  for (const data::TokenSpan answer : exchange.completions)
    inputs.push_back(std::ssize(answer) - 1);
  plan::Work work{.targets = static_cast<double>(exchange.targets()),
                  .prompt_tokens = static_cast<double>(prompt)};
  if (can_share_prompt(model, exchange)) {
    work.add_document(prompt, inputs);
  } else {
    for (const int64_t length : inputs) work.add_document(prompt + length);
  }
  work.documents = whole ? 1 : static_cast<double>(inputs.size());
  work.longest = whole ? work.tokens : static_cast<double>(exchange.longest());
  add_pictures(model, exchange.images, work);
  return work;
}

}  // namespace

plan::Workload workload_of(const nn::DecoderSpec& model, const data::Dataset& data) {
  plan::Workload demand{.rows = std::ssize(data.sequences()),
                        .longest_document = data.summary().longest,
                        .longest_row = data.packed_index().longest_sequence,
                        .longest_example = longest_of(data)};
  demand.work_of = [&model, &data](int64_t row) {
    plan::Work work;
    for (const int64_t document : data.sequences().at(row)) {
      work.add_document(data.documents()[document].length);
      work.targets += data.documents()[document].targets;
      if (model.vision) add_pictures(model, data.images(document), work);
    }
    return work;
  };
  if (!model.vision) return demand;
  data.for_each_with_images([&](int64_t document) {
    demand.max_patches =
        std::max(demand.max_patches, nn::count_patches(model, data.images(document)));
  });
  return demand;
}

plan::Workload workload_of(const nn::DecoderSpec& model, const data::PromptDataset& data,
                           bool whole, int64_t completions, int64_t completion_tokens) {
  const int64_t positions = model.learned_positions.value_or(INT64_MAX);
  // An exchange's answers may each need a copy of the prompt.
  const int64_t longest = data.summary().longest * (whole ? data.num_completions() : 1);
  plan::Workload demand{.rows = data.size(),
                        .longest_document = completions > 0
                                                ? std::min(longest + completion_tokens, positions)
                                                : longest,
                        .longest_example = longest_of(data),
                        .completions = completions,
                        .completion_tokens = completion_tokens};
  demand.work_of = [=, &model, &data,
                    blank = std::vector<int32_t>(completion_tokens)](int64_t row) {
    data::CompletionGroup exchange = data.completion_group(row);
    const int64_t room = std::max<int64_t>(positions - std::ssize(exchange.prompt), 1);
    if (completions > 0)
      exchange.completions.assign(completions,
                                  std::span(blank).first(std::min(completion_tokens, room)));
    return work_of(model, exchange, whole);
  };
  for (int64_t row = 0; model.vision && row < data.size(); ++row)
    demand.max_patches = std::max(demand.max_patches, nn::count_patches(model, data.images(row)));
  return demand;
}

}  // namespace burnish::objectives
