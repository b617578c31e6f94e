// Sizes that are valid alone, but whose products would overflow. The sanitized build catches an
// overflow that comes before the rejection.

#include <gtest/gtest.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "burnish/burnish.h"
#include "burnish/core/error.h"

namespace burnish {
namespace {

constexpr int64_t kLargestSize = std::numeric_limits<int32_t>::max();

std::string meta_model_error(const char* family, const Json& config,
                             const models::LoadOptions& options = {}) {
  Json whole{{"model_type", family},     {"vocab_size", 100},         {"hidden_size", 64},
             {"intermediate_size", 64},  {"num_hidden_layers", 4},    {"num_attention_heads", 4},
             {"num_key_value_heads", 4}, {"first_k_dense_replace", 0}};
  whole.update(config);
  try {
    (void)models::Model::meta(whole.dump(), options);
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

TEST(Sizes, RejectsAParameterCountThatWouldOverflow) {
  const Json large{
      {"hidden_size", kLargestSize}, {"intermediate_size", kLargestSize}, {"head_dim", 8}};
  const Json shared{{"moe_intermediate_size", kLargestSize}, {"n_shared_experts", kLargestSize}};
  for (const std::string& error :
       {meta_model_error("llama", large), meta_model_error("deepseek_v3", shared),
        meta_model_error("llama", large, {.quantization = ops::QuantFormat{}})})
    EXPECT_TRUE(error.find("more than 10^15 weights") != std::string::npos) << error;
}

TEST(Sizes, RejectsAHugeStateOrMergeSizeAndNamesTheField) {
  for (const char* key : {"linear_key_head_dim", "linear_value_head_dim", "linear_num_value_heads",
                          "linear_conv_kernel_dim"}) {
    const std::string error = meta_model_error("qwen3_next", {{key, kLargestSize}});
    EXPECT_TRUE(error.find(key) != std::string::npos) << error;
  }
  const std::string error =
      meta_model_error("paddleocr_vl", {{"vision_config", {{"spatial_merge_size", kLargestSize}}}});
  EXPECT_TRUE(error.find("spatial_merge_size") != std::string::npos) << error;
}

}  // namespace
}  // namespace burnish
