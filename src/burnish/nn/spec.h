#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "burnish/nn/attention/rotary.h"
#include "burnish/ops/moe/expert_rows.h"
#include "burnish/ops/pointwise/activation.h"
#include "burnish/ops/pointwise/rope.h"

/// A model as data. A family fills these in from its config, and the shared blocks do the rest.
/// Names are Hugging Face's module names, without ".weight" or ".bias".
namespace burnish::nn {

struct NormSpec {
  enum Kind : uint8_t {
    kRms,
    kRmsZeroCentered,  // it multiplies by 1 + weight
    kLayer,
    kLayerWithoutBias,
  };
  std::string name;  // empty if it has no weight
  double eps = 0;
  Kind kind = kRms;
};

struct LinearSpec {
  /// One name, or one for each of the projections that are computed together. Neighbours with the
  /// same name are one module.
  std::vector<std::string> names;
  bool bias = false;
  bool transposed = false;         // checkpoints hold [in, out]
  bool skip_quantization = false;  // in a quantised model
  // Neither of these is a linear module to an adapter.
  std::vector<int64_t> conv_kernel;  // if set, it is a convolution with this shape for each output
  bool is_raw_parameter = false;     // the name is the tensor's own
};

/// How far back a query sees.
struct AttentionWindow {
  int64_t size = 0;      // 0: all earlier positions
  bool chunked = false;  // the window does not slide, but starts at a multiple of its length

  auto operator<=>(const AttentionWindow&) const = default;
};

struct QkNormSpec {
  enum Scope : uint8_t {
    kSharedByHeads,
    kPerHead,      // has a weight of its own
    kAcrossHeads,  // are normalised together
  };
  NormSpec query;
  NormSpec key;
  Scope scope = kSharedByHeads;
};

/// Queries grow by 1 + gain * log(1 + floor((position + 1) / period)).
struct AttentionTemperature {
  int64_t floor_scale = 0;
  double attn_scale = 0;
};

/// Keys and values come from one narrow vector. The end of each key, which alone turns, is shared
/// by all heads.
struct MlaSpec {
  int64_t q_lora_rank = 0;  // 0: queries come straight from the input
  int64_t kv_lora_rank = 0;
  int64_t qk_rope_head_dim = 0;
  LinearSpec q_a_proj;
  NormSpec q_a_layernorm;
  LinearSpec q_b_proj;
  LinearSpec kv_a_proj;
  NormSpec kv_a_layernorm;
  LinearSpec kv_b_proj;
};

/// The gated delta rule, after a short convolution. `qkv` gives q, k, v, the output's gate, the
/// rate and the decay's step: as six projections, or `by_key_head` as two, of the first four and
/// the last two, each grouped by key head.
struct GatedDeltaNetSpec {
  bool grouped_by_key_head = false;
  int64_t conv_kernel_size = 0;
  std::string conv1d;
  std::string a_log;  // these two are tensors' names
  std::string dt_bias;
  NormSpec norm;
};

/// Linear attention whose heads fade at fixed rates. `qkv` gives each head's q, k and v, and then
/// the output's gate.
struct LightningAttentionSpec {
  std::vector<float> log_decays;
  NormSpec norm;
};

/// Makes one entry of each `rate` tokens: a mean of their values, weighted by a softmax of their
/// gates, and then normalised and turned. With a rate of 1 there is no gate and no bias.
struct CompressorSpec {
  int64_t compress_rate = 1;
  bool overlaps = false;      // an entry also takes in the block before, by other projections
  LinearSpec projection;      // the values before the gates
  std::string position_bias;  // a tensor's name: added to the gates, by their place in the block
  NormSpec norm;
  ops::RopeLayout rope;  // its head_dim is an entry's size

  [[nodiscard]] int64_t projected_width() const { return (overlaps ? 4 : 2) * rope.head_dim; }
  [[nodiscard]] int64_t cache_width() const {
    return rope.head_dim + (compress_rate > 1 ? projected_width() : 0);
  }
};

/// Picks the entries that each query attends to. It gets no gradient.
struct IndexerSpec {
  int64_t num_heads = 0;
  int64_t top_k = 0;
  LinearSpec q_b_proj;      // from attention's narrow query
  LinearSpec weights_proj;  // of its heads
  CompressorSpec keys;
};

/// One vector a token is the key and the value for all heads, within the window. Beyond it a query
/// sees compressed entries. The result is turned back, and narrowed in `kv_heads` groups of heads.
struct CompressedAttentionSpec {
  int64_t q_lora_rank = 0;
  int64_t o_lora_rank = 0;
  ops::RopeLayout rope;
  LinearSpec q_a_proj;
  NormSpec q_a_norm;
  LinearSpec q_b_proj;
  LinearSpec kv_proj;
  NormSpec kv_norm;
  std::string o_a_proj;  // a module's name
  std::optional<CompressorSpec> compressor;
};

/// What mixes tokens: softmax attention, unless it has one of the last four parts.
struct AttentionSpec {
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;  // in a recurrent layer, those of queries and keys
  int64_t head_dim = 0;
  int64_t v_head_dim = 0;
  double scale = 1;
  AttentionWindow window;
  double dropout = 0;
  double softcap = 0;
  LinearSpec qkv_proj;
  LinearSpec o_proj;
  std::optional<size_t> rotary;   // one of the decoder's
  bool rope_interleaved = false;  // it pairs neighbours, as against the two halves
  std::optional<QkNormSpec> qk_norm;
  std::optional<AttentionTemperature> temperature;
  std::string sinks;                   // a tensor's name, if there are any
  bool output_gate = false;            // each head's query is followed by a gate for its output
  std::optional<IndexerSpec> indexer;  // for latent or compressed attention
  std::optional<MlaSpec> mla;
  std::optional<CompressedAttentionSpec> compressed;
  std::optional<GatedDeltaNetSpec> gated_delta_net;
  std::optional<LightningAttentionSpec> lightning;

  [[nodiscard]] bool is_recurrent() const { return gated_delta_net || lightning; }
  /// Whether queries may see keys that no interval describes.
  [[nodiscard]] bool is_sparse() const { return indexer || compressed; }
  /// Of what goes to `out`.
  [[nodiscard]] int64_t output_size() const {
    return compressed ? num_kv_heads * compressed->o_lora_rank : num_heads * v_head_dim;
  }
  /// In generation: the elements that are kept of each token, and the fp32 ones of each row.
  [[nodiscard]] int64_t cache_width() const;
  [[nodiscard]] int64_t state_size() const;
};

struct MlpSpec {
  int64_t intermediate_size = 0;  // 0: there is none
  ops::Activation activation = ops::Activation::kSilu;
  bool gated = false;
  LinearSpec up_proj;  // the gate before the value
  LinearSpec down_proj;
  std::string shared_expert_gate;  // if set, the output is scaled by the sigmoid of this projection
  std::optional<ops::GateOptions> gate;  // in place of the activation
};

struct RouterSpec {
  enum ScoringFunc : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };
  LinearSpec linear;
  std::string module;  // its name in transformers, which adapters go by
  int64_t top_k = 0;
  ScoringFunc scoring_func = kSoftmax;
  bool norm_topk_prob = false;  // the chosen scores, by their sum or `least_sum`
  double norm_eps = 1e-20;
  double routed_scaling_factor = 1;
  // Experts are chosen from the groups whose two best scores are highest.
  int64_t n_group = 1;
  int64_t topk_group = 1;
  std::string
      correction_bias;  // a tensor that sways the choice but not the weights, if there is one
  std::vector<int64_t> correction_bias_shape;  // a second row is for the experts of pictures
  std::string hash_table;  // a tensor that makes the choice by the token's id, if there is one
  int64_t hash_table_rows = 0;
};

struct MoeSpec {
  int64_t num_experts = 0;
  int64_t intermediate_size = 0;
  RouterSpec router;
  std::string name;    // in checkpoints
  std::string module;  // in transformers
  /// An expert's gate, value and output matrices are "name.N.matrix.weight".
  std::array<std::string, 3> matrices{"gate_proj", "up_proj", "down_proj"};
  int64_t first_expert_id = 0;  // the first expert's N
  /// Instead, checkpoints hold all as "name.gate_up_proj" and "name.down_proj", [count, in, out].
  bool stacked = false;
  bool adapters_transposed = false;  // PEFT takes those for [count, out, in]
  bool interleaved = false;          // gates and values take turns
  bool bias = false;
  ops::GateOptions gate;
  bool scales_input = false;  // and not the output
};

/// A block's own weights for reading several residual streams, for writing to them, and for mixing
/// them by a matrix that is made doubly stochastic.
struct HyperConnectionSpec {
  std::string name;  // its tensors' names go on with "fn", "base" and "scale"
  int64_t num_streams = 0;
  int64_t sinkhorn_iters = 0;  // of Sinkhorn's iteration; 0 if it only reads
  double eps = 0;
  double norm_eps = 0;
};

/// How a block meets the residual stream.
struct ResidualBranchSpec {
  std::optional<NormSpec> pre_norm;
  std::optional<NormSpec> post_norm;
  double scale = 1;
  std::optional<double>
      normed_residual_scale;  // the stream is replaced by the normalised one, times this
  std::optional<HyperConnectionSpec> hyper_connection;
};

/// Makes a layer predict one token further ahead than the one before it. Its input is a projection
/// of that one's hidden state and of the next token's embedding.
struct MtpSpec {
  NormSpec enorm;
  NormSpec hnorm;
  LinearSpec eh_proj;
  NormSpec final_norm;
  // With hyper-connections it takes each stream, and `join` the embedding alone.
  LinearSpec h_proj;
  std::optional<HyperConnectionSpec> final_hyper_connection;
};

struct LayerSpec {
  ResidualBranchSpec attention_branch;
  AttentionSpec attention;
  ResidualBranchSpec mlp_branch;
  MlpSpec mlp;  // beside experts, the shared one
  std::optional<MoeSpec> experts;
  std::optional<MoeSpec> image_experts;  // if set, the others take only text
  double residual_dropout = 0;
  bool parallel_residual = false;  // the MLP takes the same input as attention
  std::optional<MtpSpec> mtp;      // such layers come last
};

struct VisionSpec;

struct DecoderSpec {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  std::string embedding;
  int64_t padding_idx = -1;  // of the embedding; as in transformers, lookups do not train it
  double embedding_scale = 1;
  double embedding_dropout = 0;
  std::vector<Rotary> rotaries;
  std::string position_embedding;
  std::optional<int64_t> learned_positions;
  int64_t prefix_length = 0;  // positions that an adapter takes before each document
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  std::optional<HyperConnectionSpec> final_hyper_connection;
  std::string head = "lm_head";
  bool tie_word_embeddings = false;
  double logit_scale = 1;
  double final_logit_softcapping = 0;  // if not 0, logits are taken to cap * tanh(logit / cap)
  bool is_classifier = false;          // the head gives one score, and not logits
  double router_aux_loss_coef = 0;     // of the routers' auxiliary loss, unless a run gives another
  std::shared_ptr<const VisionSpec> vision;  // null if it reads only text

  /// Those of the first layer that has any, or null. All layers have as many, and choose as many.
  [[nodiscard]] const MoeSpec* experts() const;
  [[nodiscard]] std::vector<std::string> indexer_modules() const;
  /// One that can be moved towards an even load.
  [[nodiscard]] bool has_router_bias() const;
  /// The longest document in which no indexer has a choice to make, if there are any.
  [[nodiscard]] std::optional<int64_t> max_dense_length() const;
  [[nodiscard]] int64_t num_mtp_layers() const;
  /// The layers that predict the next token.
  [[nodiscard]] int64_t num_hidden_layers() const { return std::ssize(layers) - num_mtp_layers(); }
  [[nodiscard]] int64_t residual_size() const {
    return hidden_size * (final_hyper_connection ? final_hyper_connection->num_streams : 1);
  }
};

}  // namespace burnish::nn
