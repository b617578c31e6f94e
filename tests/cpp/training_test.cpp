#include <gtest/gtest.h>

#include <cmath>

#include "burnish/burnish.h"
#include "burnish/core/pool.h"
#include "burnish/ops/runtime/op_test_case.h"

namespace burnish {
namespace {

std::unique_ptr<models::Model> small_model(int64_t vocab_size,
                                           at::ScalarType type = at::kBFloat16) {
  return models::Model::random(
      formatted(
          R"({{"model_type": "llama", "hidden_size": 128, "intermediate_size": 384,
               "vocab_size": {}, "num_hidden_layers": 8, "num_attention_heads": 4,
               "num_key_value_heads": 2}})",
          vocab_size),
      1, {.type = type, .exact = true});
}

data::Dataset dataset_of(const std::vector<int64_t>& lengths) {
  data::Examples examples;
  for (const int64_t length : lengths) examples.add(std::vector<int32_t>(length, 3));
  return data::Dataset(examples, {.max_length = 0});
}

/// Of one step over the whole dataset.
plan::WorkloadStats full_batch_stats(const objectives::Objective& objective) {
  return plan::WorkloadStats::of(objective.workload(), {objective.size(), {objective.size()}}, 1);
}

/// The bytes of a bf16 model with master weights.
int64_t weight_bytes(models::Model& model) { return 4 * model.num_parameters(false); }

/// The pool's peak during `work`, above its use before.
int64_t extra_bytes(const std::function<void()>& work) {
  const int64_t before = pool::used_bytes();
  pool::reset_peak();
  work();
  return pool::peak_bytes() - before;
}

TEST(Rotary, KeepsDistantPositionsApartAndExact) {
  const nn::Rotary rotary{[](int64_t) { return std::vector{1.0, 0.37}; }};
  data::Batch batch;
  batch.append(std::vector<int32_t>(16'002));
  const std::vector<float> angles = rotary.cos_sin(batch.positions, batch.lengths);
  for (const int64_t position : {255, 256, 257, 16'001}) {
    EXPECT_NEAR(angles[4 * position], std::cos(position), 1e-7);
    EXPECT_NEAR(angles[4 * position + 3], std::sin(0.37 * static_cast<double>(position)), 1e-7);
  }
}

TEST(AdamW, KeepsUpdatesFarBelowOneBf16Ulp) {
  nn::Parameters parameters;
  const ops::Weight* weight = parameters.matrices.add({{"w", 1}}, 1);
  parameters.matrices.allocate(at::kBFloat16, at::kCPU, false);
  parameters.vectors.allocate(at::kFloat, at::kCPU, false);
  weight->value.fill_(1);
  optim::Optimizer optimizer(parameters, {});
  for (int64_t step = 1; step <= 1000; ++step) {
    weight->grad.add_(0.5);
    optimizer.step(step, 1e-5);
  }
  // Each step is rounded to fp32, by up to 3e-8.
  EXPECT_NEAR(parameters.matrices.weights().read()[0].item<double>(), 0.99, 3e-5);
  EXPECT_NEAR(weight->value.item<double>(), 0.99, 0x1p-9);
}

TEST(Memory, StepPeakMatchesThePlanAndRespectsTheLimit) {
  const auto model = small_model(512);
  const data::Dataset data = dataset_of({40, 40, 2500});
  objectives::Sft objective(model->decoder(), data);
  train::MemoryRequest request{.stats = full_batch_stats(objective),
                               .used_bytes = weight_bytes(*model)};
  const auto used_under = [&](const train::MemoryPlan& plan) {
    const auto step = [&] {
      optim::Optimizer optimizer(model->decoder().parameters(), request.optimizer);
      EXPECT_EQ(objective.forward_backward({0, std::vector<int64_t>{0, 1, 2}}, plan.execution)
                    .get()
                    .tokens,
                2580);
      optimizer.step(1, 0);
    };
    const auto used = static_cast<double>(extra_bytes(step));
    EXPECT_NEAR(
        used / (static_cast<double>(plan.peak_bytes - request.used_bytes) - plan.parts.slack), 1,
        0.15);
    return used;
  };
  const train::MemoryPlan unconstrained = train::plan_memory(model->decoder(), request);
  static_cast<void>(objective.evaluate(unconstrained.execution,
                                       0));  // allocates the threads' lasting scratch memory
  const double peak_used = used_under(unconstrained);
  for (const double fraction : {0.9, 0.7}) {
    request.limit_bytes = request.used_bytes + std::llround(peak_used * fraction);
    EXPECT_LT(used_under(train::plan_memory(model->decoder(), request)), peak_used * fraction);
  }
  request.overrides.recompute = true;
  request.optimizer = {.kind = optim::OptimizerOptions::kAdamW8Bit, .grad_dtype = at::kBFloat16};
  EXPECT_LT(used_under(train::plan_memory(model->decoder(), request)), peak_used / 2);
}

TEST(Recompute, GivesTheSameGradientForAnyPolicyAndInTiles) {
  for (const bool lora : {false, true}) {
    const auto model = small_model(64, at::kFloat);
    nn::Parameters& parameters = model->decoder().parameters();
    if (lora) {
      model->add_adapter(
          R"({"peft_type": "LORA", "target_modules": "all-linear", "lora_dropout": 0.2})", 1);
      parameters.adapters.weights().value.add_(0.01);
    }
    // Only a sequence of over 2,048 tokens is tiled, which changes the order of summation.
    for (const int64_t length : {90, 2100}) {
      data::Examples examples;
      std::vector<int32_t> tokens(length);
      for (int64_t i = 0; i < length; ++i)
        tokens[i] = static_cast<int32_t>(Hash().add(i).value() % 64);
      examples.add(tokens);
      const data::Dataset data(examples, {.max_length = 0});
      objectives::Sft objective(model->decoder(), data);
      const auto gradient = [&](nn::Recompute recompute) {
        const nn::GradientScope scope(parameters);
        static_cast<void>(
            objective.forward_backward({0, std::vector<int64_t>{0}, 5}, {1024, recompute}));
        return parameters.trainable().front()->grads();
      };
      const Tensor kept = gradient({});
      for (const nn::Recompute recompute : {nn::Recompute{5, 2}, {8, 8}})
        EXPECT_LE(ops::relative_error(gradient(recompute), kept), length < 2048 ? 0 : 0x1p-16)
            << length;
    }
  }
}

TEST(Memory, LowerLimitsShrinkMicroBatchesThenRecomputeThenFail) {
  const auto model = small_model(512);
  const data::Dataset data =
      dataset_of({600, 600, 500, 500, 400, 400, 400, 300, 300, 300, 200, 200, 200, 100});
  const objectives::Sft objective(model->decoder(), data);
  train::MemoryRequest request{.stats = full_batch_stats(objective),
                               .used_bytes = weight_bytes(*model)};
  const auto within = [&](int64_t limit) {
    request.limit_bytes = limit;
    return train::plan_memory(model->decoder(), request);
  };
  const train::MemoryPlan unconstrained = within(int64_t{1} << 40);
  const train::MemoryPlan smaller = within(unconstrained.peak_bytes);
  EXPECT_FALSE(smaller.execution.recompute.any());
  EXPECT_LT(smaller.execution.micro_batch_tokens, unconstrained.execution.micro_batch_tokens);
  // Each lower limit brings a little more recomputation: first of MLPs, then of whole layers.
  nn::Recompute before;
  for (int64_t peak = smaller.peak_bytes; before.layers < 6;) {
    const train::MemoryPlan next = within(peak / 9 * 10 - 1000);
    const nn::Recompute now = next.execution.recompute;
    ASSERT_GT(now.mlps + now.layers, before.mlps + before.layers);
    ASSERT_LE(now.mlps + now.layers, before.mlps + before.layers + 2);
    EXPECT_TRUE(now.layers == 0 || now.mlps == 8);
    before = now;
    peak = next.peak_bytes;
  }
  EXPECT_THROW(within(1 << 20), InputError);
}

TEST(Memory, EvaluationPeakDependsOnNeitherDatasetSizeNorFullLogits) {
  const auto model = small_model(150'000);
  const auto evaluation_bytes = [&](size_t examples) {
    std::vector<int64_t> lengths(examples, 3);
    lengths.back() = 600;
    const data::Dataset data = dataset_of(lengths);
    return extra_bytes([&] {
      EXPECT_TRUE(
          std::isfinite(objectives::Sft(model->decoder(), data).evaluate({1024}, 0).loss()));
    });
  };
  // The long sequence's logits alone would take 360 MB.
  for (const size_t examples : {10, 1000})
    EXPECT_LT(evaluation_bytes(examples), ops::logit_chunk_bytes(at::kCPU) + (64 << 20));
}

}  // namespace
}  // namespace burnish
