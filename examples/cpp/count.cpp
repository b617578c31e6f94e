// Trains a tiny model to count, from token ids and with no Python. Usage: count OUTPUT_DIR

#include <burnish/burnish.h>

#include <iostream>
#include <numeric>

namespace {

void learn_to_count(const std::string& output_dir) {
  using namespace burnish;
  // For real weights:
  //   models::Model model("path/to/folder", {.type = at::kBFloat16, .exact = true});
  const auto model = models::Model::random(
      R"({"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 128,
          "num_hidden_layers": 2, "num_attention_heads": 4})",
      /*seed=*/0, {.type = at::kBFloat16, .exact = true});

  data::Examples examples;
  for (int32_t first = 0; first < 56; ++first) {
    std::vector<int32_t> ids(8);
    std::iota(ids.begin(), ids.end(), first);
    examples.add(ids);
  }
  const data::Dataset dataset(examples);
  objectives::Sft objective(model->decoder(), dataset);

  train::TrainOptions options;
  options.output_dir = output_dir;
  options.max_steps = 100;
  options.schedule.learning_rate = 3e-3;
  const train::TrainResult result = train::Trainer(*model, objective, nullptr, options).train();
  std::cout << "Trained on " << result.tokens << " tokens. After 20 21 come:";

  const auto completions = generate::generate(model->decoder(), {{20, 21}}, {.max_new_tokens = 5});
  for (const int32_t token : completions[0]) std::cout << ' ' << token;
  std::cout << '\n';
}

}  // namespace

int main(int count, char** values) {
  try {
    learn_to_count(count > 1 ? values[1] : "out/count");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
