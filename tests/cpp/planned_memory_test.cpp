// What the planner expects of a forward and backward pass against what it really allocates and
// all-gathers, for a model family of each kind of block.

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "burnish/burnish.h"
#include "burnish/core/pool.h"
#include "burnish/nn/attention/mixer_kind.h"
#include "burnish/train/memory_plan.h"
#include "thread_ranks.h"

namespace burnish {
namespace {

/// Sends ATen's own temporaries to the pool, which counts only the engine's otherwise.
class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = pool::allocate(bytes);
    return {block, block, &pool::release, at::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &pool::release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct BlockCase {
  std::string name;
  std::string model_type;
  std::vector<const char*> fields;  // JSON objects, each applied over kBaseConfig
  bool lora = false;

  friend std::ostream& operator<<(std::ostream& out, const BlockCase& block) {
    return out << block.name;
  }
};

// The vocabulary is small, so that the layers and not the logits decide the peak.
constexpr const char* kBaseConfig = R"({
    "vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32})";
constexpr const char* kMlaFields = R"({
    "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 64, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32, "v_head_dim": 32, "head_dim": 16, "first_k_dense_replace": 9})";
constexpr const char* kIndexerFields =
    R"({"index_n_heads": 4, "index_head_dim": 32, "index_topk": 64})";
constexpr const char* kCompressedFields = R"({
    "compress_ratios": [0, 4, 128, 4], "sliding_window": 64, "num_key_value_heads": 1,
    "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 64, "o_groups": 2, "o_lora_rank": 32,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
    "num_hash_layers": 0})";
constexpr const char* kLinearLayers = R"({
    "layer_types": ["linear_attention", "linear_attention", "linear_attention",
                    "linear_attention"]})";
constexpr const char* kDeltaNetFields = R"({
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32})";
// Either block can set the peak of a layer's backward pass.
constexpr const char* kWideMixerFields =
    R"({"linear_num_key_heads": 8, "linear_num_value_heads": 16})";
constexpr const char* kNarrowMlpFields = R"({"intermediate_size": 32})";
constexpr const char* kMoeFields = R"({"num_local_experts": 8, "num_experts_per_tok": 2})";
constexpr const char* kSharedExpertFields = R"({
    "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128})";
constexpr const char* kMtpFields = R"({"num_nextn_predict_layers": 2})";
constexpr const char* kVisionFields = R"({
    "image_token_id": 1, "mm_tokens_per_image": 16,
    "vision_config": {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4,
                      "num_hidden_layers": 4, "patch_size": 4, "image_size": 128}})";

std::vector<BlockCase> block_cases() {
  return {{"Gqa", "llama"},
          {"GqaWithNarrowMlp", "llama", {kNarrowMlpFields}},
          {"SlidingWindow", "mistral", {R"({"sliding_window": 64})"}},
          {"Mla", "deepseek_v3", {kMlaFields}},
          {"SparseAttention", "deepseek_v32", {kMlaFields, kIndexerFields}},
          {"CompressedAttention", "deepseek_v4", {kCompressedFields, kIndexerFields}},
          {"GatedDeltaNet", "qwen3_5_text", {kLinearLayers, kDeltaNetFields}},
          {"WideGatedDeltaNet", "qwen3_5_text", {kLinearLayers, kDeltaNetFields, kWideMixerFields}},
          {"LightningAttention", "minimax", {kLinearLayers, kMoeFields}},
          {"Moe", "mixtral", {kMoeFields}},
          {"MoeWithSharedExpert", "qwen2_moe", {kSharedExpertFields}},
          {"MoeWithLora", "mixtral", {kMoeFields}, true},
          {"Mtp", "deepseek_v3", {kMlaFields, kMtpFields}},
          {"VisionTower", "gemma3", {kVisionFields}}};
}

Json config_of(const BlockCase& block) {
  Json config = Json::parse(kBaseConfig);
  for (const char* fields : block.fields) config.update(Json::parse(fields));
  config["model_type"] = block.model_type;
  return config;
}

/// One example of varied tokens, so that routers spread them. For a vision model it is short, and
/// holds one image of 1,024 patches.
data::Dataset one_example(bool with_image) {
  std::vector<int32_t> tokens(with_image ? 32 : 1024);
  for (size_t i = 0; i < tokens.size(); ++i)
    tokens[i] = static_cast<int32_t>(2 + Hash().add(i).value() % 60);
  data::Examples examples;
  if (with_image) {
    std::fill_n(tokens.begin() + 1, 16, 1);
    examples.image_store->add(0, {.first = 1, .length = 16, .height = 128, .width = 128}, "image");
    examples.image_store->set_loader(
        [](std::string_view) { return ops::zeros({1, 3, 128, 128}, at::kFloat); });
  }
  examples.add(tokens, with_image ? 17 : 0);
  return data::Dataset(examples, {.max_length = 0});
}

class PlannedMemory : public ::testing::TestWithParam<BlockCase> {
 protected:
  void SetUp() override {
    static auto* allocator = new CountingAllocator;  // tensors may outlive the test
    c10::SetCPUAllocator(allocator);
    // Each thread has scratch memory, which at these sizes would rival the activations.
    at::set_num_threads(1);
  }
  void TearDown() override {
    c10::SetCPUAllocator(default_allocator_);
    at::set_num_threads(threads_);
    ops::use_kernels(ops::available_kernels().front());
  }

 private:
  c10::Allocator* default_allocator_ = c10::GetCPUAllocator();
  int threads_ = at::get_num_threads();
};

TEST_P(PlannedMemory, MatchesTheMeasuredPeakWithAndWithoutRecomputation) {
  const BlockCase& block = GetParam();
  const Json config = config_of(block);
  const bool mtp = config.contains("num_nextn_predict_layers");
  const auto model =
      models::Model::random(config.dump(), 1, {.type = at::kBFloat16, .exact = true, .mtp = mtp});
  if (block.lora) model->add_adapter(R"({"peft_type": "LORA", "target_modules": "all-linear"})", 1);
  nn::Decoder& decoder = model->decoder();
  const data::Dataset dataset = one_example(decoder.vision() != nullptr);
  objectives::Sft objective(decoder, dataset, {}, mtp ? 0.3 : 0);
  const nn::GradientScope gradients(decoder.parameters());

  train::MemoryRequest request{.stats = plan::WorkloadStats::of(objective.workload(), {1, {1}}, 1)};
  // Without bf16 instructions, GEMMs hold widened copies of their operands.
  const std::vector<std::string> available = ops::available_kernels();
  const std::string widening =
      std::ranges::count(available, "avx2") > 0 ? "avx2" : available.back();
  for (const std::string& kernels : std::set{available.front(), widening}) {
    ops::use_kernels(kernels);
    for (const bool recompute : {false, true}) {
      request.overrides.recompute = recompute;
      train::MemoryPlan planned = train::plan_memory(decoder, request);
      std::optional<nn::ExpertLoad> load;
      if (decoder.spec().experts() != nullptr)
        planned.execution.expert_load = &load.emplace(decoder.spec(), at::kCPU, 0.0);
      const auto measure = [&] {
        const int64_t before = pool::used_bytes();
        pool::reset_peak();
        static_cast<void>(
            objective.forward_backward({0, std::vector<int64_t>{0}}, planned.execution).get());
        return static_cast<double>(pool::peak_bytes() - before);
      };
      if (!recompute) measure();  // allocates the scratch memory that stays, and runs self-checks
      EXPECT_NEAR(measure() / (planned.parts.activations + planned.parts.logits), 1, 0.15)
          << kernels << " kernels, " << (recompute ? "with" : "without") << " recomputation";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Blocks, PlannedMemory, ::testing::ValuesIn(block_cases()),
                         ::testing::PrintToStringParamName());

/// The widths of the tensors that cross the context axis in each pass.
struct ContextTraffic {
  std::multiset<int64_t> forward;
  std::multiset<int64_t> backward;
};

ContextTraffic planned_traffic(const nn::DecoderSpec& model, double length,
                               const comm::ParallelDims& dims) {
  ContextTraffic planned;
  for (const nn::LayerSpec& layer : model.layers) {
    for (const auto& [width, has_grad, regathered] :
         layer.attention.kind().all_gathers(layer.attention, length, at::kCPU, dims)) {
      planned.forward.insert(width);
      if (has_grad) planned.backward.insert(width);
      if (regathered) planned.backward.insert(width);
    }
  }
  return planned;
}

class PlannedAllGathers : public ::testing::TestWithParam<BlockCase> {};

TEST_P(PlannedAllGathers, MatchWhatTheContextRanksSend) {
  const comm::ParallelDims dims{.world_size = 4, .tp = 2, .cp = 2};
  const std::string config = config_of(GetParam()).dump();
  // Below and above the lengths at which an indexer selects, and a compressor has a whole block.
  for (const int64_t length : {32, 272}) {
    SCOPED_TRACE(length);
    std::multiset<int64_t> sent;
    const auto record = [&](const Tensor& values, int64_t to) {
      if (to == dims.tp) sent.insert(values.numel() * dims.cp / length);  // the other context rank
    };
    const auto run = [&](const comm::MeshPtr& mesh) {
      const auto take_sent = [&] {
        return mesh->is_rank_zero() ? std::exchange(sent, {}) : std::multiset<int64_t>();
      };
      const auto model = models::Model::random(config, 1, {.exact = true, .mesh = mesh});
      nn::Decoder& decoder = model->decoder();
      const nn::GradientScope gradients(decoder.parameters());
      data::Batch batch;
      batch.append(std::vector<int32_t>(length, 2));
      std::vector<int64_t> rows(length);
      std::iota(rows.begin(), rows.end(), 0);

      take_sent();
      const Tensor hidden = decoder.forward(0, {}, batch, rows, {});
      ContextTraffic measured{.forward = take_sent()};
      decoder.backward(hidden, hidden.detach(), {});
      measured.backward = take_sent();
      return std::pair(measured, planned_traffic(decoder.spec(), length, dims));
    };
    const auto [measured, planned] = testing::on_thread_ranks(dims, run, record);
    EXPECT_EQ(measured.forward, planned.forward);
    EXPECT_EQ(measured.backward, planned.backward);
  }
}

INSTANTIATE_TEST_SUITE_P(Blocks, PlannedAllGathers, ::testing::ValuesIn(block_cases()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace burnish
