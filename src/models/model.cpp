#include "burnish/models/model.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/core/machine.h"
#include "burnish/core/pool.h"
#include "burnish/models/family.h"
#include "burnish/models/initial_weights.h"
#include "burnish/models/lora_config.h"
#include "burnish/models/model_folder.h"
#include "burnish/models/predictors.h"
#include "burnish/models/published.h"
#include "burnish/models/rope_config.h"
#include "burnish/models/weight_files.h"

namespace burnish::models {
namespace {

namespace fs = std::filesystem;

void require_compute_type(at::ScalarType type) {
  require(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf,
          "Burnish computes in float32, bfloat16 or float16, not {}.", name_of(type));
}

nn::DecoderSpec describe(const Family& family, const Fields& config, bool classifier,
                         bool predicts) {
  nn::DecoderSpec spec =
      predicts ? describe_with_predictors(family, config) : family.describe(config);
  if (!classifier) return spec;
  const int64_t labels = config.has("id2label") ? std::ssize(config.object("id2label").keys())
                                                : config.size("num_labels", 2);
  require(labels == 1,
          "{} describes a {} with {} labels. Use a language model, or as a reward model a "
          "classifier with one label.",
          config.place(), joined(config.get<std::vector<std::string>>("architectures")), labels);
  spec.is_classifier = true;
  spec.head = "score";
  spec.tied_head = false;
  spec.logit_scale = 1;
  spec.logit_cap = 0;
  return spec;
}

/// PEFT gives indexers adapters too, which get no gradient and so stay at zero.
void drop_idle_adapters(store::StoredTensors& stored, const nn::DecoderSpec& spec) {
  for (const std::string& module : spec.indexer_modules()) {
    const auto found = stored.find(nn::adapter_name(module, 'B'));
    if (found == stored.end() || !found->second.holds_floats()) continue;
    require(!found->second.read_rows(0, found->second.shape[0]).any().item<bool>(),
            "{} changes the indexer {}, which Burnish cannot adapt. Merge the adapter with PEFT.",
            found->second.file.string(), module);
    for (const char half : {'A', 'B'}) stored.erase(nn::adapter_name(module, half));
  }
}

bool may_hold_base(const store::Path& folder, const std::string& adapter_config) {
  const auto base =
      Fields::parse(adapter_config, kAdapterConfig).find<std::string>("base_model_name_or_path");
  std::error_code ignored;
  return !base || fs::equivalent(*base, folder, ignored);
}

}  // namespace

at::ScalarType type_named(const std::string& name) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    if (name == name_of(type)) return type;
  }
  refuse("'{}' is not a supported dtype. Use float32, bfloat16 or float16.", name);
}

std::string name_of(at::ScalarType type) {
  if (type == at::kFloat) return "float32";
  if (type == at::kBFloat16) return "bfloat16";
  return type == at::kHalf ? "float16" : c10::toString(type);
}

Model::Model(const Fields& config, bool classifier, comm::MeshPtr mesh, bool predicts)
    : config_(language_config(config)),
      family_(&family_of(config_, classifier)),
      decoder_(describe(*family_, config_, classifier, predicts), std::move(mesh)) {
  limit_threads();
  decoder_.add_settings(config_text());
}

Model::Model(const store::Path& folder, const LoadOptions& options)
    : Model(Fields::read(folder / kModelConfig), options.classifier, options.mesh,
            options.predicts) {
  require_compute_type(options.type);
  read_base(open_base(folder), folder, options);
}

store::StoredTensors Model::open_base(const store::Path& folder) {
  auto [stored, left_out] = open_published(folder, *family_, config_, decoder_.spec());
  if (!left_out.empty()) {
    notices_.push_back(
        formatted("Only the language model is read. The tensors {}* are left out, and a saved "
                  "model will lack them.{}",
                  joined(left_out, "*, "),
                  family_->has_extra_layers ? " Loading with mtp=True keeps them." : ""));
  }
  // Checked before any memory is taken, since a wrong config may ask for any amount.
  require_match(bind_weights(decoder_.parameters().base()), stored, folder);
  base_fingerprint_ = sample_fingerprint(stored);
  base_is_stored_ = decoder_.spec().predictors() == 0;
  return std::move(stored);
}

void Model::read_base(const store::StoredTensors& stored, const store::Path& source, const LoadOptions& options) {
  decoder_.allocate(options.type, options.device, options.exact);
  read_tensors(bind_weights(decoder_.parameters().base()), stored, source);
}

std::unique_ptr<Model> Model::random(const std::string& config, uint64_t seed,
                                     const LoadOptions& options) {
  require_compute_type(options.type);
  std::unique_ptr<Model> model(new Model(Fields::parse(config, "The model's config"), false,
                                         options.mesh, options.predicts));
  model->decoder_.allocate(options.type, options.device, options.exact);
  model->base_fingerprint_ = Hash().add(config).add(seed).value();
  initialise(model->decoder_, *model->family_, model->config_.positive("initializer_range", 0.02),
             seed);
  return model;
}

std::unique_ptr<Model> Model::with_vocabulary(int64_t size, uint64_t seed) {
  require(!has_adapter(), "A model with an adapter cannot gain tokens. Add them to its base.");
  require(size >= decoder_.spec().vocab_size,
          "The vocabulary has {} tokens, and cannot shrink to {}. Keep the spare rows.",
          decoder_.spec().vocab_size, size);
  Json config = config_.json();
  config["vocab_size"] = size;
  std::unique_ptr<Model> model(new Model(Fields(std::move(config), config_.place()),
                                         decoder_.spec().is_classifier, decoder_.shared_mesh(),
                                         decoder_.spec().predictors() > 0));
  model->decoder_.allocate(decoder_.type(), decoder_.device(), true);
  model->base_fingerprint_ = Hash().add(base_fingerprint_).add(size).add(seed).value();
  copy_growing(decoder_, model->decoder_, seed);
  return model;
}

std::unique_ptr<Model> Model::on_mesh(comm::MeshPtr mesh) {
  std::unique_ptr<Model> model(new Model(config_, decoder_.spec().is_classifier, std::move(mesh),
                                         decoder_.spec().predictors() > 0));
  model->decoder_.allocate(decoder_.type(), decoder_.device(), !has_adapter());
  model->base_fingerprint_ = base_fingerprint_;
  model->base_is_stored_ = base_is_stored_;
  if (has_adapter()) {
    model->install_adapter(model->plan_adapter(Fields::parse(adapter_config_, kAdapterConfig)));
    model->decoder_.parameters().adapters.allocate(decoder_.type(), decoder_.device(), true);
  }
  copy_growing(decoder_, model->decoder_, 0);
  return model;
}

void Model::check_folder(const store::Path& folder) {
  const Fields config = Fields::read(folder / kModelConfig);
  Model model(config, names_classifier(config));
  require_match(
      bind_weights(model.decoder_.parameters().base()),
      open_published(folder, *model.family_, model.config_, model.decoder_.spec()).weights, folder);
}

std::string Model::config_text() const { return config_.json().dump(); }

int64_t Model::parameter_count(bool trainable_only) {
  nn::Parameters& parameters = decoder_.parameters();
  std::vector<nn::FlatGroup*> groups = parameters.trainable();
  if (!trainable_only) groups = parameters.all();
  int64_t count = 0;
  for (const Binding& binding : bind_weights(groups)) {
    if (!binding.traits.is_fixed) count += c10::multiply_integers(binding.shape);
  }
  return count;
}

void Model::set_type(at::ScalarType type) {
  require_compute_type(type);
  decoder_.parameters().matrices.convert(type);
  decoder_.parameters().adapters.convert(type);
  decoder_.parameters().experts.convert(type);
  pool::trim();
}

LoraPlan Model::plan_adapter(const Fields& config) {
  require(!has_adapter(),
          "The model already has an adapter. Leave out the LoRA options to continue it.");
  std::vector<nn::LoraTarget> targets;
  for (const nn::Adaptable* block : decoder_.adaptables())
    std::ranges::copy(block->targets(), std::back_inserter(targets));
  return plan_lora(config, *family_, decoder_.spec(), targets);
}

void Model::install_adapter(const LoraPlan& plan) {
  for (nn::Adaptable* block : decoder_.adaptables())
    block->adapt(decoder_.parameters(), plan.specs);
  lora_ = plan.spec;
  std::string others;
  for (const auto& [name, spec] : plan.specs) {
    if (spec.scale != plan.spec.scale) others += formatted("{} {} ", name, spec.scale);
  }
  lora_scales_ = formatted("{}", plan.spec.scale);
  if (!others.empty())
    lora_scales_ += formatted(" with the exceptions {:016x}", Hash().add(others).value());
  decoder_.add_settings(formatted("{} {}", lora_scales_, joined(plan.modules)));
  adapter_config_ = plan.config_text;
}

void Model::add_adapter(const std::string& config, uint64_t seed) {
  const Fields fields = Fields::parse(config, "The LoRA config");
  if (!fields.is_text("init_lora_weights") && !fields.get("init_lora_weights", true)) {
    fields.fail("init_lora_weights", "would start from a damaged model. Use true or gaussian");
  }
  const LoraPlan plan = plan_adapter(fields);
  install_adapter(plan);
  nn::FlatGroup& adapters = decoder_.parameters().adapters;
  adapters.allocate(decoder_.type(), decoder_.device(), true);
  for (const Binding& binding : bind_weights({&adapters})) {
    if (!binding.name.ends_with(".lora_A.weight")) continue;
    const int64_t rank = binding.shape[0] / binding.traits.stacked;
    const double spread =
        1 / (plan.gaussian ? static_cast<double>(rank) : std::sqrt(binding.shape[1]));
    binding.fill(seeded(binding, seed, plan.gaussian, spread));
  }
  publish(bind_weights({&adapters}));
}

void Model::load_adapter(const store::Path& folder) {
  read_adapter(folder, decoder_.type(), decoder_.device());
}

void Model::read_adapter(const store::Path& folder, at::ScalarType type, at::Device device) {
  const LoraPlan plan = plan_adapter(Fields::read(folder / kAdapterConfig));
  store::StoredTensors stored = store::open_weights(folder, "adapter_model");
  drop_idle_adapters(stored, decoder_.spec());
  // Tried on a model with no memory first, so that a bad adapter leaves this one as it was.
  Model trial(config_, decoder_.spec().is_classifier);
  trial.install_adapter(plan);
  require_match(bind_weights(trial.decoder_.parameters().trainable()), stored, folder);
  install_adapter(plan);
  decoder_.parameters().adapters.allocate(type, device, true);
  read_tensors(bind_weights(decoder_.parameters().trainable()), stored, folder);
}

store::Contents Model::contents(std::vector<store::TensorSource> weights, at::ScalarType type,
                                const store::Files& files, int64_t shard_bytes,
                                int64_t writers) const {
  store::Contents contents{.files = files, .shard_bytes = shard_bytes, .writers = writers};
  if (!has_adapter()) return whole_contents(std::move(contents), std::move(weights), type);
  contents.files[kAdapterConfig] = adapter_config_;
  if (base_is_stored_ && !weights.empty()) weights[0].metadata[kBaseKey] = formatted("{:016x}", base_fingerprint_);
  contents.add_tensors("adapter_model", std::move(weights), false);  // PEFT reads no shards
  return contents;
}

store::Contents Model::whole_contents(store::Contents contents, std::vector<store::TensorSource> weights, at::ScalarType type) const {
  Json config = config_.json();
  config["architectures"] = {family_->architecture};
  config["dtype"] = config["torch_dtype"] = name_of(type);
  // Neither a model's own code nor layers that were not read are carried over.
  for (const char* key : {"quantization_config", "expert_dtype", "auto_map", "num_mtp_layers"})
    config.erase(key);
  if (family_->has_extra_layers || config.contains("num_nextn_predict_layers"))
    config["num_nextn_predict_layers"] = decoder_.spec().predictors();
  write_both_rope_layouts(config, decoder_.spec().rotaries);
  if (family_->derived != nullptr)
    std::ranges::move(family_->derived(config_), std::back_inserter(weights));
  contents.files[kModelConfig] = config.dump(2) + "\n";
  contents.add_tensors("model", std::move(weights));
  return contents;
}

void Model::save(const store::Path& folder, at::ScalarType type, const store::Files& files,
                 int64_t shard_bytes) {
  auto weights = sources_of(bind_weights(decoder_.parameters().trainable()), type);
  publish(folder, contents(std::move(weights), type, files, shard_bytes),
          has_adapter() && may_hold_base(folder, adapter_config_), decoder_.mesh());
}

store::StoredTensors Model::open_trained(const store::Path& folder) const {
  return has_adapter() ? store::open_weights(folder, "adapter_model")
                       : open_published(folder, *family_, config_, decoder_.spec()).weights;
}

void Model::restore(const store::Path& folder) {
  read_tensors(bind_weights(decoder_.parameters().trainable()), open_trained(folder), folder);
}

std::vector<int64_t> Model::untrained_tokens(std::span<const int64_t> ids) const {
  constexpr int64_t kPieceRows = 1024;
  // Rows of trained tokens lie about their own length apart, and near synonyms a tenth of it.
  constexpr double kSameWithin = 0.01;
  std::vector<int64_t> untrained;
  if (!has_adapter() || ids.empty()) return untrained;
  const nn::FlatGroup& matrices = decoder_.parameters().matrices;
  const std::vector<Binding> all = bind_copy(matrices, matrices.weights());
  const Binding& table = decoder_.spec().tied_head ? all.front() : all.back();
  const comm::Group& world = decoder_.mesh().world;
  const Tensor head =
      world.alone() ? table.memory.value : table.source(at::kFloat).parcels[0]->gather(0);
  for (const int64_t id : ids) {
    require(id >= 0 && id < table.shape[0],
            "The token id {} is outside the model's vocabulary of {}.", id, table.shape[0]);
    if (!head.defined()) continue;
    const Tensor row = head[id].to(at::kFloat);
    const Tensor limit = row.square().sum() * (kSameWithin * kSameWithin);
    int64_t alike = 0;
    for (const Tensor& piece : head.split(kPieceRows)) {
      alike += (piece - row).square_().sum(1).le(limit).sum().item<int64_t>();
    }
    if (alike > 1) untrained.push_back(id);
  }
  return world.exchange("checking stop tokens", untrained)[0];
}

}  // namespace burnish::models
