#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/nn/decoder.h"
#include "burnish/store/folder_writer.h"

namespace burnish::models {

struct Preserved;
class PreservedTensors;
struct Family;
struct AdapterPlan;

struct LoadOptions {
  at::ScalarType type = at::kFloat;  // to compute in: fp32, bf16 or fp16
  at::Device device = at::kCPU;
  bool exact = false;       // keep the bits that the type drops, as full training needs
  bool classifier = false;  // a ...ForSequenceClassification model with one label
  /// On several ranks, each reads only its own part, and all must make the same calls.
  comm::MeshPtr mesh = comm::Mesh::single_process();
  bool mtp = false;  // with the layers of multi-token prediction
  /// Linear modules and experts are quantised one by one as they are read, and cannot train.
  std::optional<ops::QuantFormat> quantization;
  store::Path adapter;     // to load too. The vocabulary is then the one that it was trained with.
  bool check_base = true;  // refuses an adapter that records another base
};

/// The parts of a vision-language model in which nothing trains.
struct FrozenParts {
  bool tower = false;
  bool projector = false;
  bool language = false;

  [[nodiscard]] std::string to_string() const;
};

/// "float32", "bfloat16" or "float16", and back.
at::ScalarType dtype_from_name(const std::string& name);
std::string dtype_name(at::ScalarType type);

/// How the base was quantised when an adapter was trained, if it records that.
std::optional<ops::QuantFormat> adapter_quantization(const store::Path& adapter);

/// A decoder with its Hugging Face config and, optionally, a PEFT adapter.
class Model {
 public:
  explicit Model(const store::Path& folder, const LoadOptions& options = {});

  /// A model as its family starts to train, from the text of a config.json.
  static std::unique_ptr<Model> random(const std::string& config, uint64_t seed,
                                       const LoadOptions& options = {});
  /// A model with no memory, which serves only to be planned for. It may be frozen, and given an
  /// adapter by `outline_adapter`.
  static std::unique_ptr<Model> meta(const std::string& config, const LoadOptions& options = {});
  void add_meta_adapter(const std::string& config);
  /// Refuses a layout that the model, as it is quantised and adapted, cannot be cut for.
  void check_parallel_dims(const comm::ParallelDims& layout) const;
  /// Checks the config and the weight files' headers, without reading any weight. A classifier
  /// passes.
  static void check_folder(const store::Path& folder);

  [[nodiscard]] nn::Decoder& decoder() { return decoder_; }
  [[nodiscard]] const nn::Decoder& decoder() const { return decoder_; }
  [[nodiscard]] std::string config_json() const;
  [[nodiscard]] std::optional<int64_t> pad_token_id() const {
    return config_.find<int64_t>("pad_token_id");
  }
  /// Changes the id of a special token in the config that is saved, and nothing that is computed.
  void set_token_ids(const std::string& key, std::vector<int64_t> ids);
  /// What the user should know of how it was loaded.
  [[nodiscard]] const std::vector<std::string>& notices() const { return notices_; }
  [[nodiscard]] bool has_adapter() const { return lora_.has_value(); }
  [[nodiscard]] const std::optional<nn::LoraSpec>& lora() const { return lora_; }
  /// The adapter's scale, and a hash of those targets that have another.
  [[nodiscard]] const std::string& lora_scales() const { return lora_scales_; }
  /// Of the weights as they were loaded. It tells whether a checkpoint's adapter belongs here.
  [[nodiscard]] uint64_t base_fingerprint() const { return base_fingerprint_; }
  /// After its weights were trained and saved there: an adapter that is added later records the
  /// folder's fingerprint, and not that of the folder which the model was loaded from.
  void set_base(const store::Path& folder);
  [[nodiscard]] int64_t num_parameters(bool trainable_only);
  /// What a save adds for the parts that are only copied from the base, or from a loaded adapter.
  [[nodiscard]] int64_t preserved_bytes(at::ScalarType type) const;

  /// Comes before an adapter is added, which then leaves those parts out.
  void freeze(const FrozenParts& parts);
  /// With an adapter, the parts that it leaves alone.
  [[nodiscard]] FrozenParts frozen() const;

  /// Changes the type that is computed with, and loses no bit.
  void set_dtype(at::ScalarType type);

  /// A copy with more tokens. Each new row of the embedding and the head starts at the mean of the
  /// others, so that the model's predictions hardly move, with a trace of noise to tell them apart.
  [[nodiscard]] std::unique_ptr<Model> with_vocab_size(int64_t size, uint64_t seed,
                                                       bool exact = true);

  /// This rank's part of a copy, adapter included.
  [[nodiscard]] std::unique_ptr<Model> on_mesh(comm::MeshPtr mesh);

  /// Freezes the model and adds a fresh adapter, from the text of an adapter_config.json. The rows
  /// of `new_tokens` train too, and so do any that the vocabulary has gained.
  void add_adapter(const std::string& config, uint64_t seed, std::vector<int64_t> new_tokens = {});
  void load_adapter(const store::Path& folder, bool checks_base = true);
  /// For quantisation-aware training. It comes after any adapter.
  void set_fake_quant(const ops::FakeQuant& rounding);

  /// Writes the adapter if there is one, or else the model, with `files` beside it. It replaces any
  /// earlier result in the folder.
  void save(const store::Path& folder, at::ScalarType type = at::kFloat,
            const store::Files& files = {}, int64_t shard_bytes = store::kShardBytes);
  /// The files of such a folder, given the weights that train. Its config names `type`.
  [[nodiscard]] store::FolderContents contents(std::vector<store::TensorSource> weights,
                                               at::ScalarType type, const store::Files& files,
                                               int64_t shard_bytes, int64_t writers = 1) const;
  /// Reads back what `save` wrote.
  void restore(const store::Path& folder);
  /// The tensors that `restore` reads.
  [[nodiscard]] store::StoredTensors open_trained(const store::Path& folder) const;

  /// Those of `ids` whose frozen row of the head is all but equal to another token's. Training can
  /// never prefer one of two such tokens.
  [[nodiscard]] std::vector<int64_t> untrained_tokens(std::span<const int64_t> ids) const;
  /// Whether training can change the token's row in both the embedding and the head.
  [[nodiscard]] bool is_token_trainable(int64_t id) const;

 private:
  friend class StoredModel;

  /// With no memory.
  Model(const Fields& config, const LoadOptions& options);
  static Fields read_config(const store::Path& folder, const LoadOptions& options);
  /// Likewise, and like this one in all else.
  [[nodiscard]] std::unique_ptr<Model> empty_copy(const Fields& config, comm::MeshPtr mesh) const;
  /// Checks a folder's tensors against the config, and takes them for this model's.
  [[nodiscard]] store::StoredTensors open_base(const store::Path& folder);
  void read_base(const store::StoredTensors& stored, const store::Path& source,
                 const LoadOptions& options);
  /// Returns the tables that are to replace the base's.
  store::StoredTensors read_adapter(const store::Path& folder, at::ScalarType type,
                                    at::Device device,
                                    const std::function<Tensor(const std::string&)>& base);
  void check_adapter_base(const store::Path& adapter, bool refuses);
  [[nodiscard]] bool has_multimodal_wrapper() const;
  [[nodiscard]] Json saved_config(at::ScalarType type) const;
  /// As `contents`, for a whole model and for an adapter.
  [[nodiscard]] store::FolderContents model_contents(store::FolderContents contents,
                                                     std::vector<store::TensorSource> weights,
                                                     at::ScalarType type) const;
  [[nodiscard]] store::FolderContents adapter_contents(store::FolderContents contents,
                                                       std::vector<store::TensorSource> weights,
                                                       at::ScalarType type) const;
  [[nodiscard]] AdapterPlan plan_adapter(const Fields& config,
                                         const std::vector<int64_t>& new_tokens,
                                         const store::Path& saved = {});
  void install_adapter(const AdapterPlan& plan);
  void set_frozen(const FrozenParts& parts);
  void allocate_adapter(at::ScalarType type, at::Device device);
  /// Codes are frozen, so the decoder's fingerprint takes the base's in their place.
  void fingerprint_quantized_base();

  Fields config_;
  const Family* family_;
  nn::Decoder decoder_;
  std::optional<nn::LoraSpec> lora_;
  std::string lora_scales_;
  std::shared_ptr<const AdapterPlan> plan_;
  std::vector<std::string> replaced_embeddings_;  // the adapter's names for those that it replaced
  std::shared_ptr<const Preserved> preserved_;    // if it came from a folder
  std::shared_ptr<const PreservedTensors>
      preserved_adapter_;  // a loaded adapter's, for those parts
  std::map<std::string, std::vector<int64_t>> token_ids_;
  store::Path folder_;  // of the base
  std::vector<std::string> notices_;
  uint64_t base_fingerprint_ = 0;
  std::optional<uint64_t> stored_fingerprint_;  // of the folder's language model that it came from
  int64_t pretrained_vocab_size_;               // before it grew
};

}  // namespace burnish::models
