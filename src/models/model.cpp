#include "burnish/models/model.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/core/machine.h"
#include "burnish/core/pool.h"
#include "burnish/models/adapter_files.h"
#include "burnish/models/base_changes.h"
#include "burnish/models/carried.h"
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
  require(!spec.vision, "{} describes a classifier with a vision tower. Use one that reads text.",
          config.place());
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

bool may_hold_base(const store::Path& folder, const std::string& adapter_config) {
  const auto base =
      Fields::parse(adapter_config, kAdapterConfig).find<std::string>("base_model_name_or_path");
  std::error_code ignored;
  return !base || fs::equivalent(*base, folder, ignored);
}

/// An adapter fits its base with or without the MTP layers.
uint64_t fingerprint_without_mtp(store::StoredTensors weights, const Family& family,
                                 const Fields& config) {
  for (const std::string& start : parts_left_out(family, config, family.describe(config)))
    std::erase_if(weights, [&](const auto& entry) { return entry.first.starts_with(start); });
  return sample_fingerprint(weights);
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

std::optional<ops::QuantFormat> quantization_of(const store::Path& adapter) {
  const store::Metadata metadata = adapter_metadata(adapter);
  const auto found = metadata.find(kQuantizationKey);
  if (found == metadata.end()) return {};
  return quant_format(
      Fields::parse(found->second, formatted("{}, {}", adapter.string(), kQuantizationKey)));
}

Model::Model(const Fields& config, const LoadOptions& options)
    : config_(language_config(config)),
      family_(&family_of(config_, options.classifier)),
      decoder_(describe(*family_, config_, options.classifier, options.predicts), options.mesh,
               options.quantization),
      learnt_vocabulary_(decoder_.spec().vocab_size) {
  limit_threads();
  decoder_.add_settings(config_text());
}

Fields Model::config_in(const store::Path& folder, const LoadOptions& options) {
  Fields config = Fields::read(folder / kModelConfig);
  if (options.adapter.empty()) return config;
  const Fields own = language_config(config);
  const Family& family = family_of(own, options.classifier);
  const nn::DecoderSpec spec = family.describe(own);
  const int64_t size = adapter_vocabulary(options.adapter, family, spec);
  if (size == spec.vocab_size) return config;
  return with_text_field(own, "vocab_size", size);
}

Model::Model(const store::Path& folder, const LoadOptions& options)
    : Model(config_in(folder, options), options) {
  require_compute_type(options.type);
  const store::StoredTensors stored = open_base(folder);
  if (!options.adapter.empty() && options.checks_base) check_base_of(options.adapter, true);
  read_base(stored, folder, options);
  if (!options.adapter.empty()) load_adapter(options.adapter, options.checks_base);
}

std::unique_ptr<Model> Model::empty_copy(const Fields& config, comm::MeshPtr mesh) const {
  std::unique_ptr<Model> model(new Model(config, {.classifier = decoder_.spec().is_classifier,
                                                  .mesh = std::move(mesh),
                                                  .predicts = decoder_.spec().predictors() > 0,
                                                  .quantization = decoder_.parameters().format}));
  model->base_fingerprint_ = base_fingerprint_;
  model->stored_fingerprint_ = stored_fingerprint_;
  model->learnt_vocabulary_ = learnt_vocabulary_;
  model->carried_tables_ = carried_tables_;
  model->carried_ = carried_;
  model->carried_adapter_ = carried_adapter_;
  model->saved_tokens_ = saved_tokens_;
  model->folder_ = folder_;
  model->set_frozen(frozen());
  auto own = decoder_.parameters().coded.begin();
  for (nn::CodedMatrix& matrix : model->decoder_.parameters().coded) {
    require(own->is_held || !matrix.is_held,
            "A quantised model that is split by pipeline cannot change its layout. Load it again.");
    if (matrix.is_held) matrix.values = own->values;
    ++own;
  }
  model->note_codes();
  return model;
}

void Model::note_codes() {
  if (const auto& format = decoder_.parameters().format)
    decoder_.add_settings(formatted("{} {}", text_of(*format), base_fingerprint_));
}

store::StoredTensors Model::open_base(const store::Path& folder) {
  const nn::DecoderSpec& spec = decoder_.spec();
  auto [stored, left_out, shared_weights] = open_published(folder, *family_, config_, spec);
  const store::StoredTensors as_stored = stored;
  const auto carried = std::make_shared<Carried>(Fields::read(folder / kModelConfig),
                                                 CarriedTensors(left_out), shared_weights);
  carried->tensors.dequantize(config_);
  const Fields whole = language_config(carried->config);
  const Fields own = whole.has("text_config") ? whole.object("text_config") : whole;
  if (own.has("vocab_size") && own.size("vocab_size") != spec.vocab_size) {
    resize_tables(stored, spec, own.size("vocab_size"));
    carried->tensors.resize_vocabulary(spec.vocab_size);
  }
  // Checked before any memory is taken, since a wrong config may ask for any amount.
  require_match(bind_base(decoder_.parameters()), stored, folder);
  carried_ = carried;
  folder_ = folder;
  base_fingerprint_ = sample_fingerprint(as_stored);
  stored_fingerprint_ = spec.predictors() == 0
                            ? base_fingerprint_
                            : fingerprint_without_mtp(as_stored, *family_, config_);
  note_codes();
  return std::move(stored);
}

void Model::set_base(const store::Path& folder) {
  stored_fingerprint_ = fingerprint_without_mtp(
      open_published(folder, *family_, config_, decoder_.spec()).weights, *family_, config_);
  folder_ = folder;
}

bool Model::is_wrapped() const { return carried_ && carried_->is_wrapped(*family_); }

void Model::read_base(const store::StoredTensors& stored, const store::Path& source,
                      const LoadOptions& options) {
  decoder_.allocate(options.type, options.device, options.exact);
  read_tensors(bind_base(decoder_.parameters()), stored, source);
  if (options.quantization) pool::trim();
}

std::unique_ptr<Model> Model::random(const std::string& config, uint64_t seed,
                                     const LoadOptions& options) {
  require_compute_type(options.type);
  std::unique_ptr<Model> model(new Model(Fields::parse(config, "The model's config"), options));
  model->decoder_.allocate(options.type, options.device, options.exact);
  model->base_fingerprint_ = Hash().add(config).add(seed).value();
  model->note_codes();
  initialise(model->decoder_, *model->family_, model->config_.positive("initializer_range", 0.02),
             seed);
  return model;
}

std::unique_ptr<Model> Model::outline(const std::string& config, const LoadOptions& options) {
  return std::unique_ptr<Model>(new Model(Fields::parse(config, "The model's config"), options));
}

std::unique_ptr<Model> Model::with_vocabulary(int64_t size, uint64_t seed, bool exact) {
  require(!has_adapter(), "A model with an adapter cannot gain tokens. Add them to its base.");
  require(size >= decoder_.spec().vocab_size,
          "The vocabulary has {} tokens, and cannot shrink to {}. Keep the spare rows.",
          decoder_.spec().vocab_size, size);
  std::unique_ptr<Model> model =
      empty_copy(with_text_field(config_, "vocab_size", size), decoder_.shared_mesh());
  if (carried_) {
    auto resized = std::make_shared<Carried>(*carried_);
    resized->tensors.resize_vocabulary(size);
    model->carried_ = std::move(resized);
  }
  model->decoder_.allocate(decoder_.type(), decoder_.device(), exact);
  model->base_fingerprint_ = Hash().add(base_fingerprint_).add(size).add(seed).value();
  copy_growing(decoder_, model->decoder_, seed);
  return model;
}

std::unique_ptr<Model> Model::on_mesh(comm::MeshPtr mesh) {
  std::unique_ptr<Model> model = empty_copy(config_, std::move(mesh));
  model->decoder_.allocate(decoder_.type(), decoder_.device(),
                           !has_adapter() && !decoder_.parameters().format);
  if (has_adapter()) {
    model->install_adapter(*plan_);
    model->allocate_adapter(decoder_.type(), decoder_.device());
  }
  copy_growing(decoder_, model->decoder_, 0);
  return model;
}

void Model::check_folder(const store::Path& folder) {
  const Fields config = Fields::read(folder / kModelConfig);
  Model model(config, {.classifier = names_classifier(config)});
  require_match(
      bind_weights(model.decoder_.parameters().base()),
      open_published(folder, *model.family_, model.config_, model.decoder_.spec()).weights, folder);
}

std::string Model::config_text() const { return config_.json().dump(); }

int64_t Model::parameter_count(bool trainable_only) {
  nn::Parameters& parameters = decoder_.parameters();
  int64_t count = 0;
  for (const Binding& binding :
       trainable_only ? bind_weights(parameters.trainable()) : bind_all(parameters)) {
    if (!binding.traits.is_fixed) count += c10::multiply_integers(binding.shape);
  }
  return count;
}

int64_t Model::carried_bytes(at::ScalarType type) const {
  const CarriedTensors* tensors = has_adapter() ? carried_adapter_.get()
                                  : carried_    ? &carried_->tensors
                                                : nullptr;
  int64_t bytes = 0;
  if (tensors == nullptr) return bytes;
  for (const store::TensorSource& source : tensors->sources(type)) bytes += source.bytes();
  return bytes;
}

void Model::set_saved_token(const std::string& key, std::vector<int64_t> ids) {
  for (const int64_t id : ids) {
    require(id >= 0 && id < decoder_.spec().vocab_size,
            "config.{} cannot be {}, since the model has {} tokens. Call resize_token_embeddings "
            "first.",
            key, id, decoder_.spec().vocab_size);
  }
  saved_tokens_[key] = std::move(ids);
}

std::string Frozen::text() const {
  std::vector<std::string> parts;
  if (tower) parts.emplace_back("the vision tower");
  if (projector) parts.emplace_back("the projector");
  if (language) parts.emplace_back("the language model");
  return parts.empty() ? "nothing" : joined(parts, " and ");
}

Frozen Model::frozen() const {
  const nn::Vision* vision = decoder_.vision();
  if (vision == nullptr) return {};
  return {vision->tower_parameters().frozen, vision->projector_parameters().frozen,
          decoder_.parameters().frozen};
}

void Model::set_frozen(const Frozen& parts) {
  const nn::Vision* vision = decoder_.vision();
  if (vision == nullptr) return;
  vision->tower_parameters().frozen = parts.tower;
  vision->projector_parameters().frozen = parts.projector;
  decoder_.parameters().frozen = parts.language;
}

void Model::freeze(const Frozen& parts) {
  const bool any = parts.tower || parts.projector || parts.language;
  require(!any || decoder_.vision() != nullptr,
          "The model reads only text, so {} cannot be frozen. Leave out the freeze options.",
          parts.text());
  require(!(parts.tower && parts.projector && parts.language),
          "All three parts of the model are frozen. Leave out one of the freeze options.");
  if (!has_adapter()) return set_frozen(parts);
  const Frozen now = frozen();
  const Frozen adapted{parts.tower && !now.tower, parts.projector && !now.projector,
                       parts.language && !now.language};
  require(!adapted.tower && !adapted.projector && !adapted.language,
          "The model's adapter has weights in {}, and trains as a whole. Leave out the freeze "
          "options.",
          adapted.text());
}

void Model::set_type(at::ScalarType type) {
  require_compute_type(type);
  for (nn::FlatGroup* group : decoder_.parameters().all()) {
    if (!decoder_.parameters().holds_vectors(group)) group->convert(type);
  }
  pool::trim();
}

store::Contents Model::contents(std::vector<store::TensorSource> weights, at::ScalarType type,
                                const store::Files& files, int64_t shard_bytes,
                                int64_t writers) const {
  store::Contents contents{.files = files, .shard_bytes = shard_bytes, .writers = writers};
  if (decoder_.fake_quant().active() && !weights.empty())
    weights[0].metadata[kRoundingKey] = text_of(decoder_.fake_quant());
  return has_adapter() ? adapter_contents(std::move(contents), std::move(weights), type)
                       : whole_contents(std::move(contents), std::move(weights), type);
}

Json Model::saved_config(at::ScalarType type) const {
  const nn::DecoderSpec& spec = decoder_.spec();
  Fields fields = config_;
  for (const auto& [key, ids] : saved_tokens_)
    fields = with_text_field(fields, key,
                             ids.empty()       ? Json()
                             : ids.size() == 1 ? Json(ids[0])
                                               : Json(ids));
  Json config = fields.json();
  config["architectures"] = {family_->architecture};
  config["dtype"] = config["torch_dtype"] = name_of(type);
  for (const char* part : {"text_config", "vision_config"}) {
    if (!config_.has(part)) continue;
    for (const char* key : {"dtype", "torch_dtype", "auto_map"}) config[part].erase(key);
  }
  // The weights are floats, and a model's own code is not carried over.
  for (const char* key : {"quantization_config", "expert_dtype", "auto_map", "num_mtp_layers"})
    config.erase(key);
  if (family_->has_extra_layers || config.contains("num_nextn_predict_layers"))
    config["num_nextn_predict_layers"] = spec.predictors();
  if (carried_ && !carried_->tensors.all().empty() && spec.predictors() == 0) {
    const Fields before = language_config(carried_->config);
    for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers"}) {
      if (before.has(key)) config[key] = before.json()[key];
      if (!before.has(key)) config.erase(key);
    }
  }
  write_both_rope_layouts(config, spec.rotaries);
  return is_wrapped() ? carried_->wrap_config(std::move(config), spec) : config;
}

store::Contents Model::whole_contents(store::Contents contents,
                                      std::vector<store::TensorSource> weights,
                                      at::ScalarType type) const {
  if (family_->derived != nullptr)
    std::ranges::move(family_->derived(config_), std::back_inserter(weights));
  const bool wraps = is_wrapped();
  for (store::TensorSource& weight : weights) {
    // A merge may bring its own values for carried tensors, which have their final names.
    if (carried_ && carried_->tensors.all().contains(weight.name)) continue;
    weight.name = wraps ? family_->wrapped_name(weight.name) : family_->stored_name(weight.name);
  }
  if (carried_) {
    const nn::FlatGroup& matrices = decoder_.parameters().matrices;
    for (const auto& [copy, original] : carried_->shared_weights) {
      const std::vector<Binding> all = bind_copy(matrices, matrices.weights());
      weights.emplace_back(std::ranges::find(all, original, &Binding::name)->source(type)).name =
          copy;
    }
    carried_->add_to(weights, type);
  }
  contents.files[kModelConfig] = saved_config(type).dump(2) + "\n";
  contents.add_tensors("model", std::move(weights));
  return contents;
}

void Model::save(const store::Path& folder, at::ScalarType type, const store::Files& files,
                 int64_t shard_bytes) {
  auto weights = sources_of(bind_trained(decoder_.parameters()), type);
  publish(folder, contents(std::move(weights), type, files, shard_bytes),
          has_adapter() && may_hold_base(folder, plan_->config_text), decoder_.mesh());
}

store::StoredTensors Model::open_trained(const store::Path& folder) const {
  return has_adapter() ? open_adapter(folder, *family_, *plan_, decoder_.spec()).trained
                       : open_published(folder, *family_, config_, decoder_.spec()).weights;
}

void Model::restore(const store::Path& folder) {
  read_tensors(bind_trained(decoder_.parameters()), open_trained(folder), folder);
}

}  // namespace burnish::models
