#include "burnish/train/engine.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <tuple>

#include "burnish/burnish.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/train/native_model.h"
#include "scratch_folder.h"
#include "thread_ranks.h"

namespace burnish::train {
namespace {

using NamedTensors = std::map<std::string, Tensor>;

constexpr const char* kDenseConfig =
    R"({"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2,
        "attention_dropout": 0.1, "tie_word_embeddings": true})";
constexpr const char* kMoeConfig =
    R"({"model_type": "glm4_moe", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
        "moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0})";

/// Twelve examples of different lengths.
data::Dataset engine_dataset() {
  data::Examples examples;
  for (int64_t example = 0; example < 12; ++example) {
    std::vector<int32_t> tokens(5 + example * 7 % 19);
    for (size_t i = 0; i < tokens.size(); ++i)
      tokens[i] = static_cast<int32_t>(Hash().add(example).add(i).value() % 64);
    examples.add(tokens);
  }
  return data::Dataset(examples);
}

TrainOptions engine_options(const store::Path& output_dir = {}) {
  TrainOptions options;
  options.output_dir = output_dir;
  options.micro_batch_tokens = 40;
  options.sampler.batch_size = 4;
  options.max_steps = 5;
  options.schedule.learning_rate = 1e-2;
  return options;
}

/// A model, an SFT objective on it, and what an engine needs to train it.
struct EngineFixture {
  explicit EngineFixture(const models::LoadOptions& load = {}, const char* config = kDenseConfig)
      : model(models::Model::random(config, 1, load)),
        native(*model),
        objective(model->decoder(), data) {}

  [[nodiscard]] NamedTensors weights() const {
    NamedTensors all;
    for (const auto& binding : models::bind_trained(model->decoder().parameters()))
      all[binding.name] = binding.read().clone();
    return all;
  }
  [[nodiscard]] NamedTensors gradients() const {
    NamedTensors all;
    for (const nn::FlatBuffer* buffer : model->decoder().parameters().trainable()) {
      for (const auto& [name, grad] : models::gather_gradients(*buffer)) all[name] = grad.clone();
    }
    return all;
  }
  /// One call for each range of examples, weighted so that the sum is the mean over all targets.
  void accumulate(TrainingEngine& engine, const std::vector<comm::Range>& calls,
                  bool marks_last = false) {
    const auto targets = [&](const comm::Range& range) {
      double count = 0;
      for (int64_t i = range.first; i < range.end(); ++i) count += data.documents()[i].targets;
      return count;
    };
    for (const comm::Range& call : calls) {
      std::vector<int64_t> indices(call.size);
      std::iota(indices.begin(), indices.end(), call.first);
      engine.forward_backward(objective, indices,
                              {.weight = targets(call) / targets({0, objective.size()}),
                               .is_last = marks_last && &call == &calls.back()});
    }
  }

  std::unique_ptr<models::Model> model;
  NativeModel native;
  data::Dataset data = engine_dataset();
  objectives::Sft objective;
};

void expect_tensors_near(const NamedTensors& found, const NamedTensors& wanted, double tolerance) {
  ASSERT_EQ(found.size(), wanted.size());
  ASSERT_FALSE(wanted.empty());
  for (const auto& [name, tensor] : wanted) {
    EXPECT_LE((found.at(name) - tensor).norm().item<double>(),
              tolerance * tensor.norm().item<double>())
        << name;
  }
}

TEST(TrainingEngine, AHandWrittenLoopEqualsTheTrainerBitForBit) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const testing::ScratchFolder folder;
    TrainOptions options = engine_options(folder.path);
    options.loss_scale.initial = 0x1p24;  // overflows in fp16
    EngineFixture built_in({.type = dtype, .exact = true});
    const TrainResult result =
        Trainer(*built_in.model, built_in.objective, nullptr, options).train();

    EngineFixture fixture({.type = dtype, .exact = true});
    TrainingEngine engine(fixture.native, options);
    data::Sampler sampler(fixture.objective.size(), options.sampler);
    const auto schedule = optim::make_lr_schedule(options.schedule, options.max_steps);
    int64_t overflows = 0;
    for (const TrainerState& state = engine.state(); state.step < options.max_steps;) {
      engine.forward_backward(fixture.objective, sampler.indices(state.step));
      overflows += engine.optim_step(schedule(state.step)).overflowed ? 1 : 0;
    }
    EXPECT_EQ(overflows > 0, dtype == at::kHalf);
    EXPECT_EQ(engine.state().loss_sum / 5, result.mean_loss);
    EXPECT_EQ(engine.state().tokens, result.tokens);
    expect_tensors_near(fixture.weights(), built_in.weights(), 0);
  }
}

/// The loss and gradient of the second step, so that the first must have left nothing behind.
std::pair<OptimStepResult, NamedTensors> second_step(const comm::MeshPtr& mesh, const char* config,
                                                     const std::vector<comm::Range>& calls,
                                                     bool marks_last) {
  EngineFixture fixture({.mesh = mesh}, config);
  TrainOptions options = engine_options();
  options.optimizer.eps = 1;  // Adam's step is then near linear, and does not magnify rounding.
  TrainingEngine engine(fixture.native, options);
  fixture.accumulate(engine, calls, marks_last);
  engine.optim_step(0.1);
  fixture.accumulate(engine, calls, marks_last);
  engine.reduce_gradients();
  NamedTensors gradients = fixture.gradients();
  const OptimStepResult result = engine.optim_step(0.1);
  mesh->comm_stream().synchronize();
  return {result, std::move(gradients)};
}

TEST(TrainingEngine, SeveralCallsEqualOneOverAllExamplesUnderEveryLayout) {
  const std::vector<std::pair<const char*, comm::ParallelDims>> cases{
      {kDenseConfig, {}},
      {kDenseConfig, {.world_size = 2}},
      {kDenseConfig, {.world_size = 2, .zero_stage = 1, .zero_shards = 2}},
      {kDenseConfig, {.world_size = 2, .zero_stage = 2, .zero_shards = 2}},
      {kDenseConfig, {.world_size = 2, .zero_stage = 3, .zero_shards = 2}},
      {kDenseConfig, {.world_size = 4, .zero_stage = 1, .zero_shards = 2}},
      {kDenseConfig, {.world_size = 4, .zero_stage = 3, .zero_shards = 2, .bucket_bytes = 4096}},
      {kDenseConfig, {.world_size = 2, .tp = 2}},
      {kDenseConfig, {.world_size = 2, .cp = 2}},
      {kDenseConfig, {.world_size = 2, .pp = 2}},
      {kDenseConfig,
       {.world_size = 4, .pp = 2, .virtual_stages = 2, .zero_stage = 1, .zero_shards = 2}},
      {kMoeConfig, {.world_size = 4, .ep = 2, .zero_stage = 2, .zero_shards = 2}}};
  for (const auto& [config, dims] : cases) {
    SCOPED_TRACE(dims.describe());
    const auto [wanted, wanted_gradients] =
        second_step(comm::Mesh::single_process(), config, {{0, 12}}, true);
    for (const bool marks_last : {false, true}) {
      // The call of one example leaves some ranks without any.
      const auto [found, gradients] = testing::on_thread_ranks(dims, [&](const auto& mesh) {
        return second_step(mesh, config, {{0, 7}, {7, 1}, {8, 4}}, marks_last);
      });
      EXPECT_NEAR(found.loss, wanted.loss, 1e-5);
      EXPECT_NEAR(found.grad_norm / wanted.grad_norm, 1, 1e-5);
      expect_tensors_near(gradients, wanted_gradients, 1e-4);
    }
  }
}

TEST(TrainingEngine, ReducesMtpLayersThatRanOnlyInAnEarlierCall) {
  const auto gradients_on = [](const comm::MeshPtr& mesh) {
    EngineFixture fixture({.mesh = mesh, .mtp = true}, kMoeConfig);
    objectives::Sft with_mtp(fixture.model->decoder(), fixture.data, {}, 0.5);
    TrainingEngine engine(fixture.native, engine_options());
    engine.forward_backward(with_mtp, std::vector<int64_t>{0, 1, 2, 3});
    engine.forward_backward(fixture.objective, std::vector<int64_t>{4, 5}, {.is_last = true});
    return fixture.gradients();
  };
  expect_tensors_near(testing::on_thread_ranks({.world_size = 2}, gradients_on),
                      gradients_on(comm::Mesh::single_process()), 1e-4);
}

TEST(TrainingEngine, UpdatesTheRouterBiasFromAllOfAStepsCalls) {
  const auto biases_after = [](const std::vector<comm::Range>& calls) {
    EngineFixture fixture({}, kMoeConfig);
    TrainOptions options = engine_options();
    options.router_balancing.bias_update_rate = 0.25;
    TrainingEngine engine(fixture.native, options);
    fixture.accumulate(engine, calls);
    engine.optim_step(0);
    NamedTensors biases = fixture.weights();
    std::erase_if(biases, [](const auto& entry) { return !entry.first.ends_with("_bias"); });
    return biases;
  };
  const NamedTensors wanted = biases_after({{0, 12}});
  expect_tensors_near(biases_after({{0, 11}, {11, 1}}), wanted, 0);
  // The last call alone would have moved them differently.
  const NamedTensors last_only = biases_after({{11, 1}});
  EXPECT_TRUE(std::ranges::any_of(
      wanted, [&](const auto& entry) { return !entry.second.equal(last_only.at(entry.first)); }));
}

/// A method on four prompts, with an engine that trains it. It records every sampled completion.
struct MethodFixture {
  MethodFixture(const char* name, const char* options, int64_t completions_per_prompt,
                const models::LoadOptions& load = {}, const TrainOptions& train = engine_options())
      : policy(load),
        teacher(models::Model::random(kDenseConfig, 2, load)),
        data(prompts_with(completions_per_prompt)),
        method(
            name, options, policy.model->decoder(),
            {.teacher = &teacher->decoder(),
             .on_samples = [this](const objectives::Samples& samples) { return reward(samples); }}),
        objective(method.make_objective(data)),
        engine(policy.native, train) {
    objective->prepare({1, [&](int64_t) { return std::span(batch); }, engine.execution()});
  }

  static data::PromptExamples prompts_with(int64_t completions) {
    data::PromptExamples examples{.num_completions = completions, .locations = {0, 1, 2, 3}};
    if (completions == 1) examples.desirable = {true, false, true, false};
    for (int32_t segment = 0; segment < 4 * (completions + 1); ++segment) {
      examples.tokens.insert(examples.tokens.end(), {segment, segment + 20, segment + 40});
      examples.offsets.push_back(std::ssize(examples.tokens));
    }
    return examples;
  }
  objectives::Rewards reward(const objectives::Samples& samples) {
    objectives::Rewards rewards(1);
    for (const generate::Tokens& tokens : samples.completions) {
      sampled.push_back(tokens);
      rewards[0].push_back(tokens.front());
    }
    return rewards;
  }
  /// Trains on a part of the batch, weighted by its size.
  void call(size_t first, size_t size) {
    engine.forward_backward(*objective, std::span(batch).subspan(first, size),
                            {.weight = static_cast<double>(size) / 4});
  }
  /// The message of a call that is rejected, or an empty string.
  std::string error_of_call(size_t first, size_t size) {
    try {
      call(first, size);
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
    return "";
  }

  const std::vector<int64_t> batch{0, 1, 2, 3};
  std::vector<generate::Tokens> sampled;
  EngineFixture policy;
  std::unique_ptr<models::Model> teacher;
  data::PromptDataset data;
  objectives::Method method;
  std::unique_ptr<objectives::Objective> objective;
  TrainingEngine engine;
};

constexpr const char* kOnPolicyGrpo =
    R"({"reward_names": ["first"], "num_generations": 2, "max_completion_length": 4})";
constexpr const char* kReusingGrpo =
    R"({"reward_names": ["first"], "num_generations": 2, "max_completion_length": 4,
        "num_iterations": 2})";

TEST(TrainingEngine, SeveralCallsOfAMethodEqualOneOverAllExamples) {
  const std::vector<std::tuple<const char*, const char*, int64_t>> cases{
      {"gkd", R"({"lmbda": 1, "max_new_tokens": 4})", 1},
      {"gkd", R"({"lmbda": 0, "seq_kd": true, "max_new_tokens": 4})", 1},
      {"gkd", R"({"lmbda": 0})", 1},
      {"dpo", "{}", 2},
      {"kto", R"({"loss_type": "apo_zero_unpaired"})", 1}};
  for (const auto& [name, options, completions] : cases) {
    SCOPED_TRACE(formatted("{} {}", name, options));
    const auto step_in_parts = [&](const comm::MeshPtr& mesh, size_t size) {
      MethodFixture fixture(name, options, completions, {.mesh = mesh});
      for (size_t first = 0; first < 4; first += size) fixture.call(first, size);
      fixture.engine.reduce_gradients();
      return std::pair(fixture.sampled, fixture.policy.gradients());
    };
    const auto [wanted, wanted_gradients] = step_in_parts(comm::Mesh::single_process(), 4);
    for (const comm::ParallelDims& dims : {comm::ParallelDims{}, {.world_size = 2}}) {
      const auto [sampled, gradients] =
          testing::on_thread_ranks(dims, [&](const auto& mesh) { return step_in_parts(mesh, 2); });
      EXPECT_EQ(sampled, wanted);
      expect_tensors_near(gradients, wanted_gradients, 1e-4);
    }
  }
}

TEST(TrainingEngine, AMethodThatNeedsTheWholeBatchRejectsASecondCall) {
  const std::vector<std::tuple<const char*, const char*, int64_t, const char*>> cases{
      {"grpo", kOnPolicyGrpo, 0, "rollouts"},
      {"grpo", kReusingGrpo, 0, "rollouts"},
      {"kto", R"({"sync_ref_model": true})", 1, "KL"},
      {"dpo", R"({"loss_type": ["aot"]})", 2, "couples"}};
  for (const auto& [name, options, completions, cause] : cases) {
    SCOPED_TRACE(formatted("{} {}", name, options));
    MethodFixture fixture(name, options, completions);
    fixture.call(0, 2);
    const std::string error = fixture.error_of_call(2, 2);
    EXPECT_NE(error.find(cause), std::string::npos) << error;
    EXPECT_NE(error.find("one call"), std::string::npos) << error;

    // Other objectives may share its step, and each step takes one call again.
    fixture.engine.zero_grad();
    for (int step = 0; step < 2; ++step) {
      fixture.policy.accumulate(fixture.engine, {{0, 2}, {2, 2}});
      fixture.call(0, 4);
      EXPECT_GT(fixture.engine.optim_step(1e-2).grad_norm, 0);
    }
  }
  // The KL term of a part pairs other examples than the reference model has scored.
  EXPECT_NE(MethodFixture("kto", "{}", 1).error_of_call(0, 2).find("whole batch"),
            std::string::npos);
}

TEST(TrainingEngine, GrpoReusesRolloutsOnlyForTheirOwnPrompts) {
  TrainOptions options = engine_options();
  options.loss_scale.initial = 0x1p30;
  // The rollouts are reused by the second iteration, and by the repeat of a step that overflowed.
  for (const auto& [grpo, dtype] :
       {std::pair{kReusingGrpo, at::kFloat}, {kOnPolicyGrpo, at::kHalf}}) {
    MethodFixture fixture("grpo", grpo, 0, {.type = dtype, .exact = true}, options);
    for (int repeat = 0; repeat < (dtype == at::kHalf ? 2 : 3); ++repeat) {
      fixture.call(0, 2);
      EXPECT_EQ(fixture.engine.optim_step(1e-2).overflowed, dtype == at::kHalf);
    }
    EXPECT_EQ(fixture.sampled.size(), dtype == at::kHalf ? 4 : 8);
    EXPECT_NE(fixture.error_of_call(2, 2).find("other prompts"), std::string::npos);
  }
}

const LocalOption<double> kTestThreshold("test_threshold", 0.5, &Fields::non_negative);

TEST(TrainingEngine, WarnsOnResumingIfALocalOptionThatAffectsTrainingChanged) {
  const testing::ScratchFolder folder;
  std::vector<std::string> warnings;
  const auto record = [&](const std::string& warning) { warnings.push_back(warning); };
  EngineFixture fixture;
  const auto engine_with = [&](const char* json) {
    TrainOptions options = TrainOptions::from_json(json);
    options.output_dir = folder.path;
    return TrainingEngine(fixture.native, options,
                          {.checkpoints = CheckpointSetup{}, .notifier = Notifier{.warn = record}});
  };
  store::Path checkpoint;
  {
    TrainingEngine engine = engine_with("{}");
    fixture.accumulate(engine, {{0, 2}});
    engine.optim_step(1e-2);
    checkpoint = engine.save_state();
    engine.saver().wait();
  }
  engine_with(R"({"test_threshold": 2, "cache_vision_outputs": false})").load_state(checkpoint);
  EXPECT_EQ(warnings, std::vector<std::string>{
                          "Resuming with a change: test_threshold was 0.5, and is now 2."});
}

TEST(TrainingEngine, StateRoundTrips) {
  const testing::ScratchFolder folder;
  TrainOptions options = engine_options(folder.path);
  options.loss_scale.growth_interval = 2;
  options.loss_scale.initial = 16;
  const auto take_steps = [](EngineFixture& fixture, TrainingEngine& engine, int64_t count) {
    for (int64_t step = 0; step < count; ++step) {
      fixture.accumulate(engine, {{0, 5}, {5, 7}});
      engine.optim_step(1e-2);
    }
  };
  EngineFixture first({.type = at::kHalf, .exact = true});
  TrainingEngine engine(first.native, options, {.checkpoints = CheckpointSetup{}});
  take_steps(first, engine, 3);
  const store::Path checkpoint = engine.save_state();
  EXPECT_EQ(checkpoint.filename(), "checkpoint-3");
  take_steps(first, engine, 2);
  const NamedTensors wanted = first.weights();
  const TrainerState wanted_state = engine.state();
  EXPECT_EQ(wanted_state.loss_scale->value, 64);

  // Into a new engine, and back into the first, with a gradient pending.
  EngineFixture second({.type = at::kHalf, .exact = true});
  TrainingEngine fresh(second.native, options, {.checkpoints = CheckpointSetup{}});
  first.accumulate(engine, {{0, 2}});
  for (const auto& [fixture, loader] : {std::pair{&second, &fresh}, {&first, &engine}}) {
    loader->load_state(checkpoint);
    take_steps(*fixture, *loader, 2);
    expect_tensors_near(fixture->weights(), wanted, 0);
    EXPECT_EQ(loader->state().step, 5);
    EXPECT_EQ(loader->state().loss_sum, wanted_state.loss_sum);
    EXPECT_EQ(loader->state().loss_scale->value, 64);
  }

  EngineFixture other({}, kMoeConfig);
  EXPECT_THROW(TrainingEngine(other.native, options, {.checkpoints = CheckpointSetup{}})
                   .load_state(checkpoint),
               InputError);
}

TEST(TrainingEngine, RejectsCallsOutOfOrderAndRecoversFromANonFiniteStep) {
  const testing::ScratchFolder folder;
  EngineFixture fixture;
  TrainingEngine engine(fixture.native, engine_options(folder.path),
                        {.checkpoints = CheckpointSetup{}});
  const std::vector<int64_t> batch{0, 1};
  const NamedTensors initial = fixture.weights();
  EXPECT_THROW(engine.optim_step(1), std::invalid_argument);
  engine.forward_backward(fixture.objective, batch, {.weight = NAN, .is_last = true});
  EXPECT_THROW(engine.forward_backward(fixture.objective, batch), std::invalid_argument);
  EXPECT_THROW(engine.save_state(), std::invalid_argument);
  EXPECT_THROW(engine.optim_step(1), NonFiniteError);
  expect_tensors_near(fixture.weights(), initial, 0);
  EXPECT_THROW(engine.forward_backward(fixture.objective, batch), std::invalid_argument);

  engine.zero_grad();
  EngineFixture undisturbed;
  TrainingEngine other(undisturbed.native, engine_options());
  engine.forward_backward(fixture.objective, batch);
  other.forward_backward(undisturbed.objective, batch);
  EXPECT_EQ(engine.optim_step(1e-2).grad_norm, other.optim_step(1e-2).grad_norm);
  expect_tensors_near(fixture.weights(), undisturbed.weights(), 0);
}

TEST(TrainingEngine, SamplesFromTheCurrentWeightsOnEveryRank) {
  const auto train_and_sample = [](const comm::MeshPtr& mesh) {
    EngineFixture fixture({.mesh = mesh});
    data::Examples examples;
    examples.add(std::vector<int32_t>{1, 2, 3, 4, 5, 6, 7});
    const data::Dataset counting(examples);
    objectives::Sft objective(fixture.model->decoder(), counting);
    TrainingEngine engine(fixture.native, engine_options());
    for (int step = 0; step < 40; ++step) {
      engine.forward_backward(objective, std::vector<int64_t>{0});
      engine.optim_step(1e-2);
    }
    return engine.sample({{1, 2}, {1, 2, 3}}, {.max_new_tokens = 3});
  };
  for (const comm::ParallelDims& dims :
       {comm::ParallelDims{}, {.world_size = 2, .zero_stage = 3, .zero_shards = 2}}) {
    const auto completions = testing::on_thread_ranks(dims, train_and_sample);
    ASSERT_EQ(completions.size(), 2);
    EXPECT_EQ(completions[0].tokens, (generate::Tokens{3, 4, 5}));
    EXPECT_EQ(completions[1].tokens, (generate::Tokens{4, 5, 6}));
  }
}

}  // namespace
}  // namespace burnish::train
