#include "burnish/generate/logits.h"

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/data/packing.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::generate {

Tensor all_logits(const nn::Backbone& model, const std::vector<Tokens>& sequences,
                  const std::vector<data::Images>& images) {
  require(!sequences.empty(), "There are no rows to score. Give at least one.");
  check_sequences(model.spec(), sequences, images);
  const ops::NoGrad no_grad;
  data::Batch batch;
  for (size_t sequence = 0; sequence < sequences.size(); ++sequence) {
    if (!images.empty()) batch.add_images(images[sequence], batch.size());
    batch.append(sequences[sequence]);
  }
  std::vector<int64_t> all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  return model.logits(model.forward(batch, all));
}

std::vector<float> classifier_scores(const nn::Backbone& model,
                                     const std::vector<Tokens>& sequences,
                                     std::optional<int64_t> pad_token_id) {
  require(model.spec().is_classifier,
          "This is a language model, and gives no score. Use a reward model.");
  if (sequences.empty()) return {};
  check_sequences(model.spec(), sequences);
  const ops::NoGrad no_grad;
  std::vector<int64_t> lengths;
  for (const Tokens& sequence : sequences) {
    int64_t length = std::ssize(sequence);
    while (length > 1 && sequence[length - 1] == pad_token_id) --length;
    lengths.push_back(length);
  }
  std::vector<float> scores(sequences.size());
  for (const auto& members :
       data::split_evenly(lengths, nn::default_micro_batch_tokens(model.device()))) {
    data::Batch batch;
    std::vector<int64_t> ends;
    for (const int64_t sequence : members) {
      batch.append(std::span(sequences[sequence]).first(lengths[sequence]));
      ends.push_back(batch.size() - 1);
    }
    const Tensor logits = model.logits(model.forward(batch, ends)).cpu();
    for (size_t i = 0; i < members.size(); ++i)
      scores[members[i]] = logits.const_data_ptr<float>()[i];
  }
  return scores;
}

}  // namespace burnish::generate
