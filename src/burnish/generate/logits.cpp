#include "burnish/generate/logits.h"

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/data/packing.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::generate {

Tensor all_logits(const nn::Decoder& model, const std::vector<Tokens>& rows,
                  const std::vector<data::Images>& pictures) {
  require(!rows.empty(), "There are no rows to score. Give at least one.");
  check_sequences(model.spec(), rows, pictures);
  const ops::NoGrad no_grad;
  data::Batch batch;
  for (size_t row = 0; row < rows.size(); ++row) {
    if (!pictures.empty()) batch.add_images(pictures[row], batch.size());
    batch.append(rows[row]);
  }
  std::vector<int64_t> all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  return model.logits(model.forward(batch, all));
}

std::vector<float> classifier_scores(const nn::Decoder& model, const std::vector<Tokens>& rows,
                                     std::optional<int64_t> padding) {
  require(model.spec().is_classifier,
          "This model writes text, and gives no score. Use a reward model.");
  if (rows.empty()) return {};
  check_sequences(model.spec(), rows);
  const ops::NoGrad no_grad;
  std::vector<int64_t> lengths;
  for (const Tokens& row : rows) {
    int64_t length = std::ssize(row);
    while (length > 1 && row[length - 1] == padding) --length;
    lengths.push_back(length);
  }
  std::vector<float> scores(rows.size());
  for (const auto& members :
       data::split_evenly(lengths, nn::default_micro_batch_tokens(model.device()))) {
    data::Batch batch;
    std::vector<int64_t> ends;
    for (const int64_t row : members) {
      batch.append(std::span(rows[row]).first(lengths[row]));
      ends.push_back(batch.size() - 1);
    }
    const Tensor found = model.logits(model.forward(batch, ends)).cpu();
    for (size_t i = 0; i < members.size(); ++i)
      scores[members[i]] = found.const_data_ptr<float>()[i];
  }
  return scores;
}

}  // namespace burnish::generate
