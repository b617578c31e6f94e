// A second Backbone, written in plain ATen, that shares no code with nn::Decoder.

#include <gtest/gtest.h>

#include <numeric>

#include "burnish/burnish.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/train/engine.h"
#include "scratch_folder.h"
#include "thread_ranks.h"

namespace burnish {
namespace {

constexpr int64_t kBigramVocab = 16;
constexpr int64_t kBigramHidden = 24;

/// Predicts each token from the one before it: logits = tanh(embedding[token] W^T) head^T.
class Bigram final : public nn::Backbone, public generate::Generator {
 public:
  explicit Bigram(const comm::MeshPtr& mesh = comm::Mesh::single_process()) : parameters_(mesh) {
    embedding_ = parameters_.matrices.add({{"embedding", kBigramVocab}}, kBigramHidden);
    mix_ = parameters_.matrices.add({{"mix", kBigramHidden}}, kBigramHidden);
    head_ = parameters_.matrices.add({{"head", kBigramVocab}}, kBigramHidden);
    parameters_.allocate(parameters_.base(), at::kFloat, at::kCPU, true);
    const auto bindings = models::bind_trained(parameters_);
    for (const auto& binding : bindings) {
      std::vector<float> values(c10::multiply_integers(binding.shape));
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = static_cast<float>(Hash().add(binding.name).add(i).uniform() - 0.5);
      binding.fill(ops::to_tensor(values, at::kCPU).view(binding.shape));
    }
    models::sync_replicas(bindings);
  }

  [[nodiscard]] const nn::DecoderSpec& spec() const override { return spec_; }
  [[nodiscard]] nn::Parameters& parameters() override { return parameters_; }
  [[nodiscard]] const nn::Parameters& parameters() const override { return parameters_; }
  [[nodiscard]] uint64_t fingerprint() const override {
    Hash hash;
    parameters_.matrices.hash_values(hash);
    return mesh().world.all_gather_object("hashing", std::vector{hash.value()})[0].at(0);
  }

  using Backbone::forward;
  [[nodiscard]] Tensor forward(int64_t /*chunk*/, const Tensor& /*input*/, const data::Batch& batch,
                               const std::vector<int64_t>& rows,
                               const nn::ForwardOptions& /*options*/) const override {
    zero().unshard(0);
    const Tensor ids =
        ops::to_tensor(batch.tokens, at::kCPU).index_select(0, ops::to_tensor(rows, at::kCPU));
    return ops::leaf(*embedding_).index_select(0, ids).matmul(ops::leaf(*mix_).t()).tanh();
  }
  void backward(const Tensor& output, const Tensor& grad,
                const nn::ForwardOptions& options) const override {
    ops::backward({output}, {grad});
    zero().reduce_gradient(0, options.last_micro_batch);
  }
  [[nodiscard]] ops::LmHead head_with_adapter(double scale) const override {
    return {.weight = *head_, .scale = scale};
  }
  void with_head(bool training, const nn::ForwardOptions& /*options*/,
                 const std::function<void()>& work) const override {
    if (training) zero().allocate_gradient(0);
    work();
  }

  /// Greedy, and without a KV cache.
  [[nodiscard]] std::vector<generate::Completion> generate(
      const std::vector<generate::Tokens>& prompts, const generate::GenerateOptions& options,
      const generate::OnToken& /*on_token*/) const override {
    std::vector<generate::Completion> completions(prompts.size());
    for (size_t i = 0; i < prompts.size(); ++i) {
      for (int32_t last = prompts[i].back();
           std::ssize(completions[i].tokens) < options.max_new_tokens;) {
        data::Batch batch;
        batch.append(std::vector{last});
        last = logits(forward(batch, {0})).argmax().item<int32_t>();
        completions[i].tokens.push_back(last);
      }
    }
    return completions;
  }

 private:
  [[nodiscard]] nn::ZeroSharding& zero() const { return parameters_.matrices.zero(); }

  nn::DecoderSpec spec_{.vocab_size = kBigramVocab, .hidden_size = kBigramHidden};
  nn::Parameters parameters_;
  const ops::Weight* embedding_;
  const ops::Weight* mix_;
  const ops::Weight* head_;
};

/// Saves a Bigram as one safetensors file.
class BigramModel final : public train::TrainableModel {
 public:
  explicit BigramModel(const comm::MeshPtr& mesh = comm::Mesh::single_process())
      : bigram_(std::make_unique<Bigram>(mesh)) {}

  [[nodiscard]] nn::Backbone& backbone() const override { return *bigram_; }
  [[nodiscard]] train::MemoryPlan plan_memory(
      const train::MemoryRequest& /*request*/) const override {
    return {.execution = {.micro_batch_tokens = 16}};
  }
  void add_to_signature(objectives::RunSignature& signature) const override {
    signature.strict["model_type"] = "bigram";
  }
  [[nodiscard]] store::FolderContents contents(std::vector<store::TensorSource> weights,
                                               at::ScalarType /*dtype*/, const store::Files& files,
                                               int64_t /*shard_bytes*/,
                                               int64_t /*writers*/) const override {
    store::FolderContents folder{files};
    folder.add_tensors("model", std::move(weights));
    return folder;
  }
  [[nodiscard]] store::StoredTensors open_trained(const store::Path& folder) const override {
    return store::open_weights(folder, "model");
  }
  void restore(const store::Path& folder) override {
    models::read_tensors(bindings(), open_trained(folder), folder);
  }
  void save(const store::Path& folder, at::ScalarType dtype, const store::Files& /*files*/,
            int64_t /*shard_bytes*/) override {
    store::write_safetensors(folder / "model.safetensors", models::sources_of(bindings(), dtype));
  }
  [[nodiscard]] int64_t num_parameters(bool /*trainable_only*/) const override {
    return (2 * kBigramVocab + kBigramHidden) * kBigramHidden;
  }

  [[nodiscard]] std::vector<models::WeightBinding> bindings() const {
    return models::bind_trained(bigram_->parameters());
  }

 private:
  std::unique_ptr<Bigram> bigram_;
};

/// Example i counts up from i, for six tokens.
data::Dataset counting_dataset() {
  data::Examples examples;
  for (int32_t first = 0; first + 6 <= kBigramVocab; ++first) {
    std::vector<int32_t> tokens(6);
    std::iota(tokens.begin(), tokens.end(), first);
    examples.add(tokens);
  }
  return data::Dataset(examples);
}

TEST(Backbone, ACustomBackboneMatchesAutogradOnOneRankAndUnderZeRO) {
  std::map<std::string, Tensor> weights;
  const BigramModel initial;
  for (const auto& binding : initial.bindings())
    weights[binding.name] = binding.read().clone().requires_grad_();
  std::vector<int64_t> inputs;
  for (int64_t first = 0; first < 4; ++first) {
    for (int64_t i = 0; i < 5; ++i) inputs.push_back(first + i);
  }
  const Tensor ids = ops::to_tensor(inputs, at::kCPU);
  const Tensor hidden = weights["embedding"].index_select(0, ids).matmul(weights["mix"].t()).tanh();
  const Tensor loss =
      -hidden.matmul(weights["head"].t()).log_softmax(1).gather(1, ids.unsqueeze(1) + 1).mean();
  loss.backward();

  for (const comm::ParallelDims& dims : {comm::ParallelDims{},
                                         {.world_size = 2, .zero_stage = 1, .zero_shards = 2},
                                         {.world_size = 2, .zero_stage = 2, .zero_shards = 2}}) {
    SCOPED_TRACE(dims.describe());
    const auto grads = testing::on_thread_ranks(dims, [&](const comm::MeshPtr& mesh) {
      BigramModel model(mesh);
      const data::Dataset data = counting_dataset();
      objectives::Sft objective(model.backbone(), data);
      train::TrainingEngine engine(model, {});
      engine.forward_backward(objective, std::vector<int64_t>{0, 1}, {.weight = 0.5});
      engine.forward_backward(objective, std::vector<int64_t>{2, 3}, {.weight = 0.5});
      engine.reduce_gradients();
      auto found = models::gather_gradients(model.backbone().parameters().matrices);
      for (auto& [name, grad] : found) grad = grad.clone();
      EXPECT_NEAR(engine.optim_step(0).loss, loss.item<double>(), 1e-5);
      mesh->comm_stream().synchronize();
      return found;
    });
    for (const auto& [name, weight] : weights)
      EXPECT_TRUE(grads.at(name).allclose(weight.grad(), 1e-4, 1e-6)) << name;
  }
}

TEST(Backbone, ABackboneWithoutLayerSpecsRejectsModelParallelism) {
  const auto make_engine = [](const comm::MeshPtr& mesh) {
    BigramModel model(mesh);
    return train::TrainingEngine(model, {}).state().step;
  };
  EXPECT_THROW(testing::on_thread_ranks({.world_size = 2, .tp = 2}, make_engine), InputError);
}

TEST(Backbone, TheTrainerTrainsResumesAndSamplesACustomBackbone) {
  const testing::ScratchFolder folder;
  const data::Dataset data = counting_dataset();
  train::TrainOptions options;
  options.max_steps = 40;
  options.save_interval.steps = 25;
  options.schedule.learning_rate = 0.03;
  const auto train_in = [&](const char* name) {
    auto model = std::make_shared<BigramModel>();
    objectives::Sft objective(model->backbone(), data);
    options.output_dir = folder.path / name;
    EXPECT_TRUE(train::Trainer(model, objective, nullptr, options).train().finished);
    return model;
  };
  const auto trained = train_in("whole");
  EXPECT_EQ(generate::generate(trained->backbone(), {{3, 4}}, {.max_new_tokens = 4})[0],
            (generate::Tokens{5, 6, 7, 8}));

  options.resume_from_checkpoint = folder.path / "whole" / "checkpoint-25";
  EXPECT_EQ(train_in("resumed")->backbone().fingerprint(), trained->backbone().fingerprint());
  BigramModel loaded;
  EXPECT_NE(loaded.backbone().fingerprint(), trained->backbone().fingerprint());
  loaded.restore(folder.path / "whole");
  EXPECT_EQ(loaded.backbone().fingerprint(), trained->backbone().fingerprint());
}

}  // namespace
}  // namespace burnish
