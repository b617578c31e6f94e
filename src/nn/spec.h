#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "burnish/nn/rotary.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/expert_rows.h"
#include "burnish/ops/rope.h"

/// A model as data. A family fills these in from its config, and the shared blocks do the rest.
/// Names are Hugging Face's module names, without ".weight" or ".bias".
namespace burnish::nn {

struct NormSpec {
  enum Kind : uint8_t {
    kRms,
    kRmsFromOne,  // it multiplies by 1 + weight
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
  bool transposed = false;       // checkpoints hold [in, out]
  bool stays_in_floats = false;  // in a quantised model
  // Neither of these is a linear module to an adapter.
  std::vector<int64_t> kernel;  // if set, it is a convolution with this shape for each output
  bool is_bare = false;         // the name is the tensor's own
};

/// How far back a query sees.
struct Reach {
  int64_t window = 0;    // 0: all earlier positions
  bool chunked = false;  // the window does not slide, but starts at a multiple of its length

  auto operator<=>(const Reach&) const = default;
};

struct QueryKeyNorms {
  enum Scope : uint8_t {
    kSharedByHeads,
    kEachHead,  // has a weight of its own
    kAllHeads,  // are normalised together
  };
  NormSpec query;
  NormSpec key;
  Scope scope = kSharedByHeads;
};

/// Queries grow by 1 + gain * log(1 + floor((position + 1) / period)).
struct QueryGrowth {
  int64_t period = 0;
  double gain = 0;
};

/// Keys and values come from one narrow vector. The end of each key, which alone turns, is shared
/// by all heads.
struct LatentSpec {
  int64_t query_rank = 0;  // 0: queries come straight from the input
  int64_t rank = 0;
  int64_t rotary_dim = 0;
  LinearSpec query_down;
  NormSpec query_norm;
  LinearSpec query_up;
  LinearSpec down;
  NormSpec norm;
  LinearSpec up;
};

/// The gated delta rule, after a short convolution. `qkv` gives q, k, v, the output's gate, the
/// rate and the decay's step: as six projections, or `by_key_head` as two, of the first four and
/// the last two, each grouped by key head.
struct DeltaSpec {
  bool by_key_head = false;
  int64_t taps = 0;
  std::string convolution;
  std::string log_decay;  // these two are tensors' names
  std::string step_bias;
  NormSpec norm;
};

/// Linear attention whose heads fade at fixed rates. `qkv` gives each head's q, k and v, and then
/// the output's gate.
struct FadingSpec {
  std::vector<float> log_decays;
  NormSpec norm;
};

/// Makes one entry of each `rate` tokens: a mean of their values, weighted by a softmax of their
/// gates, and then normalised and turned. With a rate of 1 there is no gate and no bias.
struct CompressorSpec {
  int64_t rate = 1;
  bool overlaps = false;  // an entry also takes in the block before, by other projections
  LinearSpec in;          // the values before the gates
  std::string bias;       // a tensor's name: added to the gates, by their place in the block
  NormSpec norm;
  ops::RopeLayout turn;  // its head_dim is an entry's size

  [[nodiscard]] int64_t projected_width() const { return (overlaps ? 4 : 2) * turn.head_dim; }
  [[nodiscard]] int64_t cache_width() const {
    return turn.head_dim + (rate > 1 ? projected_width() : 0);
  }
};

/// Picks the entries that each query attends to. It gets no gradient.
struct IndexerSpec {
  int64_t heads = 0;
  int64_t top_k = 0;
  LinearSpec query;    // from attention's narrow query
  LinearSpec weights;  // of its heads
  CompressorSpec keys;
};

/// One vector a token is the key and the value for all heads, within the window. Beyond it a query
/// sees compressed entries. The result is turned back, and narrowed in `kv_heads` groups of heads.
struct CompressedSpec {
  int64_t query_rank = 0;
  int64_t group_rank = 0;
  ops::RopeLayout turn;
  LinearSpec query_down;
  NormSpec query_norm;
  LinearSpec query_up;
  LinearSpec key;
  NormSpec key_norm;
  std::string groups;  // a module's name
  std::optional<CompressorSpec> compressor;
};

/// What mixes tokens: softmax attention, unless it has one of the last four parts.
struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;  // in a recurrent layer, those of queries and keys
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  double scale = 1;
  Reach reach;
  double dropout = 0;
  double softcap = 0;
  LinearSpec qkv;
  LinearSpec out;
  std::optional<size_t> rotary;  // one of the decoder's
  bool interleaved = false;      // it pairs neighbours, as against the two halves
  std::optional<QueryKeyNorms> norms;
  std::optional<QueryGrowth> growth;
  std::string sinks;                   // a tensor's name, if there are any
  bool gated = false;                  // each head's query is followed by a gate for its output
  std::optional<IndexerSpec> indexer;  // for latent or compressed attention
  std::optional<LatentSpec> latent;
  std::optional<CompressedSpec> compressed;
  std::optional<DeltaSpec> delta;
  std::optional<FadingSpec> fading;

  [[nodiscard]] bool is_recurrent() const { return delta || fading; }
  /// Whether queries may see keys that no interval describes.
  [[nodiscard]] bool is_sparse() const { return indexer || compressed; }
  /// Of what goes to `out`.
  [[nodiscard]] int64_t mixed_width() const {
    return compressed ? kv_heads * compressed->group_rank : heads * value_dim;
  }
  /// In generation: the elements that are kept of each token, and the fp32 ones of each row.
  [[nodiscard]] int64_t cache_width() const;
  [[nodiscard]] int64_t state_size() const;
};

struct MlpSpec {
  int64_t width = 0;  // 0: there is none
  ops::Activation activation = ops::Activation::kSilu;
  bool gated = false;
  LinearSpec in;  // the gate before the value
  LinearSpec out;
  std::string share;              // if set, the output is scaled by the sigmoid of this projection
  std::optional<ops::Gate> gate;  // in place of the activation
};

struct RouterSpec {
  enum Score : uint8_t { kSoftmax, kSigmoid, kRootOfSoftplus };
  LinearSpec linear;
  std::string module;  // its name in transformers, which adapters go by
  int64_t top_k = 0;
  Score score = kSoftmax;
  bool normalises = false;  // the chosen scores, by their sum or `least_sum`
  double least_sum = 1e-20;
  double scale = 1;
  // Experts are chosen from the groups whose two best scores are highest.
  int64_t groups = 1;
  int64_t top_groups = 1;
  std::string bias;  // a tensor that sways the choice but not the weights, if there is one
  std::vector<int64_t> bias_shape;  // a second row is for the experts of pictures
  std::string table;  // a tensor that makes the choice by the token's id, if there is one
  int64_t table_rows = 0;
};

struct ExpertsSpec {
  int64_t count = 0;
  int64_t width = 0;
  RouterSpec router;
  std::string name;    // in checkpoints
  std::string module;  // in transformers
  /// An expert's gate, value and output matrices are "name.N.matrix.weight".
  std::array<std::string, 3> matrices{"gate_proj", "up_proj", "down_proj"};
  int64_t first_number = 0;  // the first expert's N
  /// Instead, checkpoints hold all as "name.gate_up_proj" and "name.down_proj", [count, in, out].
  bool stacked = false;
  bool adapters_transposed = false;  // PEFT takes those for [count, out, in]
  bool interleaved = false;          // gates and values take turns
  bool bias = false;
  ops::Gate gate;
  bool weighs_input = false;  // and not the output
};

/// A block's own weights for reading several residual streams, for writing to them, and for mixing
/// them by a matrix that is made doubly stochastic.
struct HyperSpec {
  std::string name;  // its tensors' names go on with "fn", "base" and "scale"
  int64_t streams = 0;
  int64_t rounds = 0;  // of Sinkhorn's iteration; 0 if it only reads
  double eps = 0;
  double norm_eps = 0;
};

/// How a block meets the residual stream.
struct BranchSpec {
  std::optional<NormSpec> before;
  std::optional<NormSpec> after;
  double scale = 1;
  std::optional<double> restart;  // the stream is replaced by the normalised one, times this
  std::optional<HyperSpec> hyper;
};

/// Makes a layer predict one token further ahead than the one before it. Its input is a projection
/// of that one's hidden state and of the next token's embedding.
struct PredictorSpec {
  NormSpec embedding_norm;
  NormSpec hidden_norm;
  LinearSpec join;
  NormSpec final_norm;
  // With hyper-connections it takes each stream, and `join` the embedding alone.
  LinearSpec each_stream;
  std::optional<HyperSpec> final_hyper;
};

struct LayerSpec {
  BranchSpec attention_branch;
  AttentionSpec attention;
  BranchSpec mlp_branch;
  MlpSpec mlp;  // beside experts, the shared one
  std::optional<ExpertsSpec> experts;
  std::optional<ExpertsSpec> picture_experts;  // if set, the others take only text
  double residual_dropout = 0;
  bool parallel = false;                   // the MLP takes the same input as attention
  std::optional<PredictorSpec> predictor;  // such layers come last
};

struct VisionSpec;

struct DecoderSpec {
  int64_t vocab_size = 0;
  int64_t width = 0;
  std::string embedding;
  int64_t padding_row = -1;  // of the embedding; as in transformers, lookups do not train it
  double embedding_scale = 1;
  double embedding_dropout = 0;
  std::vector<Rotary> rotaries;
  std::string position_embedding;
  std::optional<int64_t> learned_positions;
  int64_t prefix_length = 0;  // positions that an adapter takes before each document
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  std::optional<HyperSpec> final_hyper;
  std::string head = "lm_head";
  bool tied_head = false;
  double logit_scale = 1;
  double logit_cap = 0;        // if not 0, logits are taken to cap * tanh(logit / cap)
  bool is_classifier = false;  // the head gives one score, and not logits
  double balance_weight = 0;   // of the routers' auxiliary loss, unless a run gives another
  std::shared_ptr<const VisionSpec> vision;  // null if it reads only text

  /// Those of the first layer that has any, or null. All layers have as many, and choose as many.
  [[nodiscard]] const ExpertsSpec* experts() const;
  [[nodiscard]] std::vector<std::string> indexer_modules() const;
  /// One that can be moved towards an even load.
  [[nodiscard]] bool has_router_bias() const;
  /// The longest document in which no indexer has a choice to make, if there are any.
  [[nodiscard]] std::optional<int64_t> most_unpicked() const;
  [[nodiscard]] int64_t predictors() const;
  /// The layers that predict the next token.
  [[nodiscard]] int64_t trunk() const { return std::ssize(layers) - predictors(); }
  [[nodiscard]] int64_t stream_width() const {
    return width * (final_hyper ? final_hyper->streams : 1);
  }
};

}  // namespace burnish::nn
