#include "burnish/objectives/demands.h"

#include <algorithm>
#include <numeric>

#include "burnish/nn/picture_tokens.h"
#include "burnish/objectives/scoring.h"

namespace burnish::objectives {
namespace {

void add_pictures(const nn::DecoderSpec& model, const data::Pictures& pictures, plan::Work& work) {
  if (!model.vision) return;
  for (const data::Picture& picture : pictures) {
    const nn::Grid grid = nn::Grid::of(*model.vision, picture);
    work.patches += static_cast<double>(grid.patches());
    work.patch_pairs += static_cast<double>(grid.patches() * grid.area());
  }
}

plan::Work work_of(const nn::DecoderSpec& model, const data::Exchange& exchange, bool whole) {
  const int64_t prompt = std::ssize(exchange.prompt);
  // An answer's last token is a target, but no input.
  std::vector<int64_t> inputs;
  inputs.reserve(exchange.answers.size());
  for (const data::TokenSpan answer : exchange.answers) inputs.push_back(std::ssize(answer) - 1);
  plan::Work work{.targets = static_cast<double>(exchange.targets()),
                  .prompts = static_cast<double>(prompt)};
  if (can_share(model, exchange)) {
    work.add_document(prompt, inputs);
  } else {
    for (const int64_t length : inputs) work.add_document(prompt + length);
  }
  work.documents = whole ? 1 : static_cast<double>(inputs.size());
  work.longest = whole ? work.tokens : static_cast<double>(exchange.longest());
  add_pictures(model, exchange.pictures, work);
  return work;
}

}  // namespace

plan::Demand demand_of(const nn::DecoderSpec& model, const data::Dataset& data) {
  plan::Demand demand{.rows = std::ssize(data.rows()),
                      .longest_document = data.summary().longest,
                      .longest_row = data.layout().longest_row,
                      .longest_example = longest_of(data)};
  demand.row = [&model, &data](int64_t row) {
    plan::Work work;
    for (const int64_t document : data.rows().at(row)) {
      work.add_document(data.documents()[document].length);
      work.targets += data.documents()[document].targets;
      if (model.vision) add_pictures(model, data.pictures(document), work);
    }
    return work;
  };
  if (!model.vision) return demand;
  data.for_pictured([&](int64_t document) {
    demand.most_patches =
        std::max(demand.most_patches, nn::count_patches(model, data.pictures(document)));
  });
  return demand;
}

plan::Demand demand_of(const nn::DecoderSpec& model, const data::Prompts& data, bool whole,
                       int64_t completions, int64_t completion_tokens) {
  const int64_t positions = model.learned_positions.value_or(INT64_MAX);
  // An exchange's answers may each need a copy of the prompt.
  const int64_t longest = data.summary().longest * (whole ? data.answers() : 1);
  plan::Demand demand{.rows = data.size(),
                      .longest_document = completions > 0
                                              ? std::min(longest + completion_tokens, positions)
                                              : longest,
                      .longest_example = longest_of(data),
                      .completions = completions,
                      .completion_tokens = completion_tokens};
  demand.row = [=, &model, &data, blank = std::vector<int32_t>(completion_tokens)](int64_t row) {
    data::Exchange exchange = data.exchange(row);
    const int64_t room = std::max<int64_t>(positions - std::ssize(exchange.prompt), 1);
    if (completions > 0)
      exchange.answers.assign(completions,
                              std::span(blank).first(std::min(completion_tokens, room)));
    return work_of(model, exchange, whole);
  };
  for (int64_t row = 0; model.vision && row < data.size(); ++row)
    demand.most_patches =
        std::max(demand.most_patches, nn::count_patches(model, data.pictures(row)));
  return demand;
}

}  // namespace burnish::objectives
