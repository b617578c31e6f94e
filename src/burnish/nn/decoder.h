#pragma once

#include <span>
#include <vector>

#include "burnish/core/hash.h"
#include "burnish/data/batch.h"
#include "burnish/nn/layers/mtp.h"
#include "burnish/nn/layers/transformer_layer.h"
#include "burnish/nn/parallel/partition.h"
#include "burnish/nn/peft/embedding_adapter.h"
#include "burnish/nn/vision/vision_model.h"
#include "burnish/ops/loss/lm_head.h"

namespace burnish::nn {

/// What a training pass works out again for the gradient, so as not to keep it.
struct Recompute {
  int64_t mlps = 0;           // so many of the first layers keep nothing of their MLP
  int64_t layers = 0;         // and so many keep only their input
  int64_t vision_layers = 0;  // as do so many of a vision tower's

  /// In the language model.
  [[nodiscard]] bool any() const { return mlps > 0 || layers > 0; }
  static Recompute all(const DecoderSpec& model) {
    return {std::ssize(model.layers), std::ssize(model.layers),
            model.vision ? std::ssize(model.vision->layers) : 0};
  }
};

struct ForwardOptions {
  Recompute recompute;
  ops::Fp8 fp8;  // for the layers' matrices, and not the head
  ExpertLoad* expert_load = nullptr;
  const KvCache* cache = nullptr;
  std::span<const int64_t> cache_slots;  // one for each token
  std::span<const int64_t> state_rows;   // one for each document
  bool decoding = false;                 // each row has one new token
  bool last_micro_batch =
      false;             // of an update, so that gradients are summed over ranks as they come
  bool run_mtp = false;  // the predictors run too, and the rows are the batch's targets
};

/// Past about this many tokens a pass gains little more speed, while activations go on growing.
int64_t default_micro_batch_tokens(at::Device device);
/// More, where each weight meets only some of the tokens.
int64_t default_micro_batch_tokens(const DecoderSpec& model, at::Device device);

/// A decoder-only language model up to its last hidden states. Logits are left to the caller, so
/// that they need never exist whole.
class Decoder {
 public:
  /// Declares the parameters. They have no memory until `allocate`.
  explicit Decoder(DecoderSpec spec, comm::MeshPtr mesh = comm::Mesh::single_process(),
                   std::optional<ops::QuantFormat> format = {});
  void allocate(at::ScalarType type, at::Device device, bool exact);

  /// [rows, the whole head's width]: the final hidden states of the batch's tokens `rows`.
  [[nodiscard]] Tensor forward(const data::Batch& batch, const std::vector<int64_t>& rows,
                               const ForwardOptions& options = {}) const;
  /// The same for one chunk of a pipeline, from the `stream` that the chunk before it gave. The
  /// last gives hidden states, for those of `rows` that this context rank has.
  [[nodiscard]] Tensor forward(int64_t chunk, const Tensor& stream, const data::Batch& batch,
                               const std::vector<int64_t>& rows,
                               const ForwardOptions& options) const;
  /// In one process: takes all batches through one layer after another. Each layer first runs under
  /// `watch`, then `revise` may change its weights, and then it runs for the next layer's input.
  void run_layerwise(std::span<const data::Batch> batches, const LinearInputHook& watch,
                     const std::function<void(int64_t layer)>& revise) const;
  /// Room for the stream between two chunks, or its gradient.
  [[nodiscard]] Tensor empty_stage_activation(const data::Batch& batch) const;
  /// Sends a gradient back from what `forward` gave. On a mesh, ops::backward is not enough.
  void backward(const Tensor& output, const Tensor& grad, const ForwardOptions& options) const;
  /// Runs `work`, during which `head` may be read, and with `trains` added to.
  void with_head(bool trains, const ForwardOptions& options,
                 const std::function<void()>& work) const;
  /// fp32 [rows, vocabulary], or only the first `classes` of it. Records no gradient.
  [[nodiscard]] Tensor logits(const Tensor& hidden, int64_t classes = 0) const;
  [[nodiscard]] KvCache make_kv_cache(int64_t slots, int64_t rows) const;
  [[nodiscard]] int64_t micro_batch_tokens() const {
    return default_micro_batch_tokens(spec_, device());
  }
  /// Moves the routers' biases by `step`, towards an even load.
  void update_router_bias(const ExpertLoad& load, const Tensor& step) const;

  [[nodiscard]] const DecoderSpec& spec() const { return spec_; }
  [[nodiscard]] const ops::Weight& head() const { return *head_; }
  /// With what an adapter adds to it.
  [[nodiscard]] ops::LmHead head_with_adapter(double scale = 1) const;
  [[nodiscard]] at::ScalarType dtype() const {
    return parameters_.matrices.weights().value.scalar_type();
  }
  [[nodiscard]] at::Device device() const { return parameters_.matrices.weights().value.device(); }
  [[nodiscard]] Parameters& parameters() { return parameters_; }
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const comm::Mesh& mesh() const { return *mesh_; }
  [[nodiscard]] const comm::MeshPtr& shared_mesh() const { return mesh_; }
  /// Whether a forward pass is a collective among the replicas.
  [[nodiscard]] bool forward_is_collective() const;
  /// Null if it reads only text.
  [[nodiscard]] const VisionModel* vision() const { return vision_ ? &*vision_ : nullptr; }
  /// The language model's, and those of all parts that are not frozen.
  [[nodiscard]] std::vector<Adaptable*> adaptables();
  [[nodiscard]] std::vector<Adaptable*> unfrozen_adaptables();
  void add_embedding_adapters(const EmbeddingAdapterSpecs& specs);
  void add_prefix(int64_t length);
  /// Whether the head, with any adapter, is still the embedding.
  [[nodiscard]] bool has_tied_embeddings() const {
    return spec_.tie_word_embeddings && head_adapter_ == embedding_adapter_;
  }
  /// As Adaptable::folds, for all blocks and tables.
  [[nodiscard]] MergeFns merge_fns();
  /// Has every pass round the layers' linear modules. A group of 0 is the usual one for the bits.
  void set_fake_quant(ops::FakeQuant rounding);
  [[nodiscard]] const ops::FakeQuant& fake_quant() const { return fake_quant_; }
  /// A hash of the settings, and of every weight as it is computed with. It reads them all.
  [[nodiscard]] uint64_t fingerprint() const;
  /// Has the fingerprint cover text that says what is done with the weights, such as a config.
  void add_to_fingerprint(std::string_view text) { settings_.add(text); }

 private:
  [[nodiscard]] int64_t mlp_tile_tokens() const;
  [[nodiscard]] StageOwnership ownership_of(int64_t chunk) const;
  [[nodiscard]] StageOwnership embedding_ownership(bool tied) const;
  [[nodiscard]] ForwardContext::MixerContext make_prefixed_mixer_context(
      const data::Batch& batch, ForwardOptions options) const;
  /// From the hidden states of the pass's tokens `rows`.
  [[nodiscard]] Tensor head_input(const Tensor& hidden, const Tensor& rows,
                                  const ForwardContext& ctx) const;
  /// Whether the embedding stays at hand, for the head, through the whole pass.
  [[nodiscard]] bool keeps_embedding_unsharded() const {
    return spec_.tie_word_embeddings && chunks_.size() == 1;
  }
  [[nodiscard]] ForwardContext make_context(const data::Batch& batch,
                                            const ForwardOptions& options) const;
  [[nodiscard]] ForwardContext::MixerContext make_mixer_context(
      const data::Batch& batch, const ForwardOptions& options) const;
  [[nodiscard]] Tensors rope_cos_sin(const data::Batch& batch) const;
  [[nodiscard]] Tensor image_token_mask(const data::Batch& batch) const;
  [[nodiscard]] int64_t num_layers_to_run(const ForwardOptions& options) const {
    return options.run_mtp ? std::ssize(layers_) : spec_.num_hidden_layers();
  }
  [[nodiscard]] Tensor embed_tokens(const std::vector<int64_t>& tokens,
                                    const ForwardContext& ctx) const;
  /// The stream, and beside it the embeddings that predictors take. These travel with it, so that
  /// only the first chunk needs the table.
  [[nodiscard]] Tensor embed(const data::Batch& batch, const ForwardContext& ctx) const;
  [[nodiscard]] Residual run_layer(int64_t index, const Residual& in,
                                   const std::shared_ptr<const ForwardContext>& ctx,
                                   const ForwardOptions& options, const Tensor& kept_rows) const;
  /// Marks the output of a unit, so that the backward pass turns to that unit on reaching it.
  [[nodiscard]] Residual hook_unit_backward(const Residual& out, int64_t unit, int64_t lowest,
                                            bool last_micro_batch) const;
  void finish_unit_backward(bool last_micro_batch) const;

  Hash settings_;
  DecoderSpec spec_;
  comm::MeshPtr mesh_;
  std::vector<comm::Range> chunks_;
  Parameters parameters_;  // Its units are the embeddings, each layer, and an untied head.
  const ops::Weight* embedding_ = nullptr;
  const ops::Weight* position_embedding_ = nullptr;
  std::vector<TransformerLayer> layers_;
  std::vector<MtpLayer> mtp_layers_;
  std::optional<VisionModel> vision_;
  std::optional<ResidualBranch> final_norm_;
  const ops::Weight* head_ = nullptr;
  int64_t head_unit_ = 0;
  std::shared_ptr<const EmbeddingAdapter> embedding_adapter_;
  std::shared_ptr<const EmbeddingAdapter> head_adapter_;
  const ops::Weight* prefix_ = nullptr;
  ops::FakeQuant fake_quant_;
  mutable std::optional<int64_t> unit_in_backward_;
};

}  // namespace burnish::nn
