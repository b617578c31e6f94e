#include "burnish/models/peft/adapter_init.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_qr.h>

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/models/init_weights.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::models {
namespace {

/// The top `rank` left singular vectors, in descending order.
Tensor top_singular_vectors(const Tensor& matrix, int64_t rank) {
  const Tensor vectors = std::get<1>(at::linalg_eigh(ops::gemm(matrix, matrix.t())));
  return vectors.slice(1, -rank).flip(1);
}

/// PiSSA (Meng et al., 2024): A and B such that scale * B A is the best rank-r approximation.
std::array<Tensor, 2> principal_factors(const Tensor& matrix, const nn::LoraSpec& spec,
                                        int64_t iterations, const WeightBinding& key,
                                        uint64_t seed) {
  if (matrix.size(0) > matrix.size(1)) {
    const auto [down, up] = principal_factors(matrix.t(), spec, iterations, key, seed);
    return {up.t(), down.t()};
  }
  Tensor left;
  if (iterations < 0) {
    left = top_singular_vectors(matrix, spec.rank);
  } else {
    // Randomized SVD by subspace iteration (Halko et al., 2011).
    const auto basis = [](const Tensor& a, const Tensor& b) {
      return std::get<0>(at::linalg_qr(ops::gemm(a, b)));
    };
    left = basis(
        matrix,
        random_init({key.name, {matrix.size(1), spec.rank}}, seed, true, 1).to(matrix.device()));
    for (int64_t iteration = 0; iteration < iterations; ++iteration)
      left = basis(matrix, basis(matrix.t(), left));
    left = left.mm(top_singular_vectors(ops::gemm(left.t(), matrix), spec.rank));
  }
  const Tensor right = ops::gemm(left.t(), matrix);
  const Tensor roots = (right.norm(2, 1).clamp_min(1e-20) / spec.scale).sqrt();
  return {right / (roots.unsqueeze(1) * spec.scale), left * roots};
}

/// OLoRA (Büyükakyüz, 2024): the first `rank` rows of R and columns of Q in the QR decomposition.
std::array<Tensor, 2> qr_factors(const Tensor& matrix, int64_t rank) {
  const Tensor left = std::get<0>(at::linalg_qr(matrix.narrow(1, 0, rank)));
  return {ops::gemm(left.t(), matrix), left};
}

class AdapterInitializer {
 public:
  AdapterInitializer(const AdapterPlan& plan, const nn::DecoderSpec& model, const BaseReader& base,
                     uint64_t seed)
      : plan_(plan),
        model_(model),
        base_(base),
        seed_(seed),
        vera_generator_(at::detail::createCPUGenerator(plan.vera.prng_key)) {
    for (const auto& [name, copy] : plan.trainable_copies) originals_[copy] = name;
  }

  /// Returns an undefined tensor for zeros.
  Tensor values(const WeightBinding& tensor) {
    const std::string& name = tensor.name;
    if (originals_.contains(name)) return base_(originals_.at(name));
    if (name.starts_with(nn::kUnusedPrefix))
      return base_(name.substr(std::string_view(nn::kUnusedPrefix).size()));
    if (name == kVeraNames[0] || name == kVeraNames[1]) {
      const double bound = std::sqrt(3.0) * (std::sqrt(2.0) / std::sqrt(tensor.shape[1]));
      return ops::empty(tensor.shape, at::kFloat).uniform_(-bound, bound, vera_generator_);
    }
    if (plan_.num_virtual_tokens > 0)
      return plan_.alternate_init ? Tensor() : random_init(tensor, seed_, true, 1);
    if (Tensor rows = embedding_rows(name); rows.defined()) return rows;
    if (plan_.spec.subtracts_init && tensor.shape.size() == 2) return principal(tensor);
    if (name.ends_with(".lora_magnitude_vector"))
      return matrix_of(module_in(name, ".lora_")).norm(2, 1);
    if (name.ends_with(".vera_lambda_d"))
      return ops::empty(tensor.shape, at::kFloat).fill_(plan_.vera.d_initial);
    if (name.ends_with(".lora_embedding_B")) return random_init(tensor, seed_, true, 1);
    if (!is_random(name)) return {};
    const int64_t rank = tensor.shape[0] / tensor.traits.stacked;
    return random_init(
        tensor, seed_, plan_.gaussian,
        1 / (plan_.gaussian ? static_cast<double>(rank) : std::sqrt(tensor.shape[1])));
  }

 private:
  static std::string module_in(const std::string& name, const char* marker) {
    const size_t first = nn::peft_name("").size();
    return name.substr(first, name.rfind(marker) - first);
  }

  [[nodiscard]] bool is_random(const std::string& name) const {
    if (name.find(".lokr_") == std::string::npos) return name.ends_with(".lora_A.weight");
    return plan_.alternate_init ? !name.ends_with("w2") && !name.ends_with("w2_b")
                                : !name.ends_with("w1") && !name.ends_with("w1_a");
  }

  [[nodiscard]] Tensor matrix_of(const std::string& module) const {
    const Tensor stored = base_(module + ".weight");
    return model_.layers[0].attention.qkv_proj.transposed ? stored.t() : stored;
  }

  [[nodiscard]] Tensor embedding_rows(const std::string& name) const {
    for (const bool is_head : {false, true}) {
      const std::string& module = is_head ? model_.head : model_.embedding;
      if (name != nn::peft_name(module) + ".weight" && name != nn::trainable_tokens_name(module))
        continue;
      const Tensor all =
          base_((model_.tie_word_embeddings ? model_.embedding : module) + ".weight");
      const nn::EmbeddingAdapterSpec& spec =
          is_head ? plan_.embeddings.head : plan_.embeddings.embedding;
      return spec.train_full
                 ? all
                 : all.index_select(0, ops::to_tensor(spec.trainable_tokens, all.device()));
    }
    return {};
  }

  Tensor principal(const WeightBinding& tensor) {
    const bool is_init_factor = tensor.traits.is_frozen;
    const std::string module = module_in(tensor.name, is_init_factor ? ".start_" : ".lora_");
    if (module != decomposed_) {
      const Tensor matrix = matrix_of(module);
      require(matrix.isfinite().all().item<bool>(),
              "{}.weight has values that are not finite. Download or save the model again.",
              module);
      factors_ = plan_.qr_init ? qr_factors(matrix, plan_.specs.at(module).rank)
                               : principal_factors(matrix, plan_.specs.at(module),
                                                   plan_.svd_iterations, tensor, seed_);
      decomposed_ = module;
    }
    if (tensor.name == (is_init_factor ? nn::lora_init_name : nn::lora_weight_name)(module, 'A'))
      return factors_[0];
    return is_init_factor ? -factors_[1] : factors_[1];
  }

  const AdapterPlan& plan_;
  const nn::DecoderSpec& model_;
  const BaseReader& base_;
  uint64_t seed_;
  at::Generator vera_generator_;
  std::map<std::string, std::string> originals_;
  std::string decomposed_;
  std::array<Tensor, 2> factors_;
};

}  // namespace

void init_adapter(const AdapterPlan& plan, const nn::DecoderSpec& model,
                  const std::vector<WeightBinding>& tensors, const BaseReader& base,
                  uint64_t seed) {
  AdapterInitializer initializer(plan, model, base, seed);
  for (const WeightBinding& tensor : tensors) {
    if (const Tensor values = initializer.values(tensor); values.defined())
      tensor.fill(values.reshape(tensor.shape).contiguous());
  }
}

}  // namespace burnish::models
