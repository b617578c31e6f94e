// The part of Model that gives it an adapter.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/core/pool.h"
#include "burnish/models/adapter_files.h"
#include "burnish/models/adapter_start.h"
#include "burnish/models/base_changes.h"
#include "burnish/models/carried.h"
#include "burnish/models/model.h"
#include "burnish/models/model_folder.h"

namespace burnish::models {
namespace {

void require_adapter_layout(const LoraPlan& plan, const comm::Layout& layout) {
  comm::Layout instead = layout;
  instead.tensor = 1;
  if (const std::string feature = plan.uncut_feature(); !feature.empty() && layout.tensor > 1)
    layout.refuse(feature + " needs each matrix whole on one rank", instead);
  instead.pipeline = instead.context = 1;
  if (plan.prefix > 0 && layout.splits_passes())
    layout.refuse("A prefix needs each micro-batch whole on one rank", instead);
}

/// VeRA's two projections are as large as the largest of its targets.
void share_projections(nn::LoraSpecs& specs, const LoraPlan& plan, nn::Decoder& model) {
  int64_t in = 0;
  int64_t out = 0;
  for (const nn::Adaptable* block : model.unfrozen_adaptables()) {
    for (const nn::LoraTarget& target : block->targets()) {
      if (!specs.contains(target.name)) continue;
      in = std::max(in, target.in);
      out = std::max(out, target.out);
    }
  }
  nn::FlatGroup& group = model.parameters().adapters;
  group.declare_as(nn::Holding::kOwn);
  const nn::Traits traits{.is_fixed = true, .is_idle = !plan.vera.saves_projections};
  const ops::Weight* down = group.add({{kVeraNames[0], plan.spec.rank, {}, traits}}, in);
  const ops::Weight* up = group.add({{kVeraNames[1], out, {}, traits}}, plan.spec.rank);
  for (auto& [name, spec] : specs) {
    spec.shared_down = down;
    spec.shared_up = up;
  }
}

/// Whether the plan adapts or copies one of the part's own matrices or vectors.
bool changes(const LoraPlan& plan, const nn::Parameters& part) {
  const auto is_changed = [&](const nn::NamedTensor& tensor) {
    return plan.copies.contains(tensor.name) ||
           plan.specs.contains(tensor.name.substr(0, tensor.name.rfind('.')));
  };
  return std::ranges::any_of(part.matrices.wholes(), is_changed) ||
         std::ranges::any_of(part.vectors.wholes(), is_changed);
}

std::map<std::string, Binding> by_name(const std::vector<Binding>& bindings) {
  std::map<std::string, Binding> all;
  for (const Binding& binding : bindings) all[binding.name] = binding;
  return all;
}

BaseReader reader_of_base(nn::Parameters& parameters) {
  return [all = by_name(bind_base(parameters))](const std::string& name) {
    return all.at(name).read();
  };
}

}  // namespace

LoraPlan Model::plan_adapter(const Fields& config, const std::vector<int64_t>& new_tokens,
                             const store::Path& saved) {
  require(!has_adapter(),
          "The model already has an adapter. Leave out the LoRA options to continue it.");
  std::vector<nn::LoraTarget> targets;
  for (const nn::Adaptable* block : decoder_.unfrozen_adaptables())
    std::ranges::copy(block->targets(), std::back_inserter(targets));
  nn::Parameters& parameters = decoder_.parameters();
  AdapterBase base{.names = saved.empty() ? AdapterNames(*family_) : adapter_names(saved, *family_),
                   .is_wrapped = is_wrapped(),
                   .new_tokens = new_tokens};
  for (const nn::FlatGroup* group : parameters.trainable()) {
    if (group != &parameters.experts)
      std::ranges::move(group->parameter_names(), std::back_inserter(base.parameters));
  }
  for (const Binding& tensor : bind_base(parameters)) {
    if (tensor.coded != nullptr || tensor.group == &parameters.experts)
      base.frozen.push_back(tensor.name);
  }
  try {
    return plan_lora(config, *family_, decoder_.spec(), targets, base);
  } catch (const InputError& error) {
    if (!saved.empty()) refuse("{} {}", error.what(), kMergeWithPeft);
    const Frozen parts = frozen();
    if (!parts.tower && !parts.projector && !parts.language) throw;
    refuse("{} The freeze options keep the adapter out of {}.", error.what(), parts.text());
  }
}

void Model::install_adapter(const LoraPlan& plan) {
  require_adapter_layout(plan, decoder_.mesh().layout);
  nn::Parameters& parameters = decoder_.parameters();
  nn::LoraSpecs specs = plan.specs;
  if (plan.spec.kind == nn::LoraSpec::kVera) share_projections(specs, plan, decoder_);
  for (nn::Adaptable* block : decoder_.unfrozen_adaptables()) block->adapt(parameters, specs);
  decoder_.adapt_tables(plan.tables);
  if (plan.prefix > 0) decoder_.add_prefix(plan.prefix);
  parameters.adapters.stand_in_for(parameters.matrices, plan.copies);
  parameters.adapter_vectors.stand_in_for(parameters.vectors, plan.copies);
  for (const auto& side : parameters.sides) {
    parameters.adapters.stand_in_for(side->matrices, plan.copies);
    parameters.adapter_vectors.stand_in_for(side->vectors, plan.copies);
    side->frozen = !changes(plan, *side);
  }
  if (!parameters.sides.empty()) {
    parameters.frozen =
        !changes(plan, parameters) && !plan.tables.embedding.any() && !plan.tables.head.any() &&
        std::ranges::none_of(decoder_.adaptables(), [&](const nn::Adaptable* block) {
          return std::ranges::any_of(
              block->targets(), [&](const auto& target) { return specs.contains(target.name); });
        });
  }

  lora_ = plan.spec;
  std::string others;
  if (const auto& spec = plan.tables.embedding.lora) specs[decoder_.spec().embedding] = *spec;
  if (const auto& spec = plan.tables.head.lora) specs[decoder_.spec().head] = *spec;
  for (const auto& [name, spec] : specs) {
    if (spec.scale != plan.spec.scale) others += formatted("{} {} ", name, spec.scale);
  }
  for (const nn::TableSpec& table : {plan.tables.embedding, plan.tables.head}) {
    if (!table.tokens.empty()) others += listed(table.tokens);
  }
  if (plan.spec.kind == nn::LoraSpec::kVera) others += formatted("key {}", plan.vera.key);
  lora_scales_ = formatted("{}", plan.spec.scale);
  if (!others.empty())
    lora_scales_ += formatted(" with the exceptions {:016x}", Hash().add(others).value());
  decoder_.add_settings(formatted("{} {}", lora_scales_, joined(plan.modules)));
  plan_ = std::make_shared<const LoraPlan>(plan);
}

void Model::allocate_adapter(at::ScalarType type, at::Device device) {
  nn::Parameters& parameters = decoder_.parameters();
  parameters.allocate(parameters.trainable(), type, device, true);
}

void Model::outline_adapter(const std::string& config) {
  install_adapter(plan_adapter(Fields::parse(config, "The adapter's config"), {}));
}

void Model::require_layout(const comm::Layout& layout) const {
  nn::require_layout(decoder_.spec(), layout);
  if (decoder_.parameters().format) nn::require_coded_layout(layout);
  if (plan_) require_adapter_layout(*plan_, layout);
}

void Model::add_adapter(const std::string& config, uint64_t seed, std::vector<int64_t> new_tokens) {
  const Fields fields = Fields::parse(config, "The adapter's config");
  for (int64_t token = learnt_vocabulary_; token < decoder_.spec().vocab_size; ++token)
    new_tokens.push_back(token);
  const LoraPlan plan = plan_adapter(fields, new_tokens);
  if (plan.starts_damaged)
    fields.fail(fields.has("init_weights") ? "init_weights" : "init_lora_weights",
                "would start from a damaged model. Use true");
  if (plan.prefix > 0) fields.refuse_if_set("prefix_projection");
  install_adapter(plan);
  allocate_adapter(decoder_.type(), decoder_.device());
  const std::vector<Binding> tensors = bind_weights(decoder_.parameters().trainable());
  start_adapter(plan, decoder_.spec(), tensors, reader_of_base(decoder_.parameters()), seed);
  publish(tensors);
  pool::trim();
}

void Model::load_adapter(const store::Path& folder, bool checks_base) {
  check_base_of(folder, checks_base);
  const store::StoredTensors tables = read_adapter(folder, decoder_.type(), decoder_.device(),
                                                   reader_of_base(decoder_.parameters()));
  const std::vector<Binding> base = bind_weights({&decoder_.parameters().matrices});
  for (const auto& [name, table] : tables)
    by_name(base)
        .at(replaced_table(name, decoder_.spec()))
        .fill(std::bind_front(&store::StoredTensor::read_rows, table));
  if (!tables.empty()) publish(base);
}

void Model::check_base_of(const store::Path& adapter, bool refuses) {
  const store::Metadata metadata = adapter_metadata(adapter);
  const auto recorded = metadata.find(kBaseKey);
  if (recorded == metadata.end() || !stored_fingerprint_ ||
      recorded->second == formatted("{:016x}", *stored_fingerprint_))
    return;
  const std::string finding =
      formatted("The adapter {} was trained on other weights than those in {}.", adapter.string(),
                folder_.string());
  require(!refuses,
          "{} Name the right base in its adapter_config.json, or set allow_other_base to use this "
          "one.",
          finding);
  notices_.push_back(finding);
}

store::StoredTensors Model::read_adapter(const store::Path& folder, at::ScalarType type,
                                         at::Device device, const BaseReader& base) {
  const Fields config = Fields::read(folder / kAdapterConfig);
  const LoraPlan plan = plan_adapter(config, {}, folder);
  const AdapterFile file = open_adapter(folder, *family_, plan, decoder_.spec());
  // PEFT does not save what PiSSA started as.
  const auto is_made = [&](const Binding& tensor) {
    return tensor.traits.is_idle || (plan.spec.takes_off_start && tensor.traits.is_fixed &&
                                     !file.trained.contains(tensor.name));
  };
  const auto tensors_of = [&](Model& model, bool made) {
    std::vector<Binding> tensors = bind_weights(model.decoder_.parameters().trainable());
    std::erase_if(tensors, [&](const Binding& tensor) { return is_made(tensor) != made; });
    return tensors;
  };
  // Tried on a model with no memory first, so that a bad adapter leaves this one as it was.
  Model trial(config_, {.classifier = decoder_.spec().is_classifier,
                        .quantization = decoder_.parameters().format});
  trial.install_adapter(plan);
  require_match(tensors_of(trial, false), file.trained, folder);
  for (const auto& [name, table] : file.tables)
    require_match({{name, {decoder_.spec().vocab_size, decoder_.spec().width}}}, {{name, table}},
                  folder);
  carried_adapter_ = std::make_shared<const CarriedTensors>(file.carried);
  if (!plan.unknown_fields.empty())
    notices_.push_back(formatted("{} has fields that PEFT does not read either: {}.",
                                 config.place(), joined(plan.unknown_fields)));
  install_adapter(plan);
  allocate_adapter(type, device);
  start_adapter(plan, decoder_.spec(), tensors_of(*this, true), base, 0);
  read_tensors(tensors_of(*this, false), file.trained, folder);
  publish(tensors_of(*this, true));
  for (const auto& [name, table] : file.tables) carried_tables_.push_back(name);
  return file.tables;
}

store::Contents Model::adapter_contents(store::Contents contents,
                                        std::vector<store::TensorSource> weights,
                                        at::ScalarType type) const {
  const nn::Parameters& parameters = decoder_.parameters();
  weights = adapter_sources(std::move(weights),
                            bind_copy(parameters.adapters, parameters.adapters.weights()), *plan_,
                            decoder_.spec());
  const auto base = by_name(bind_copy(parameters.matrices, parameters.matrices.weights()));
  for (const std::string& name : carried_tables_)
    weights.emplace_back(base.at(replaced_table(name, decoder_.spec())).source(type)).name = name;
  if (is_wrapped()) {
    for (store::TensorSource& weight : weights)
      weight.name =
          with_module_renamed(weight.name, std::bind_front(&Family::wrapped_name, family_));
  }
  if (carried_adapter_)
    std::ranges::move(carried_adapter_->sources(type), std::back_inserter(weights));
  if (stored_fingerprint_ && !weights.empty())
    weights[0].metadata[kBaseKey] = formatted("{:016x}", *stored_fingerprint_);
  if (parameters.format && !weights.empty())
    weights[0].metadata[kQuantizationKey] = text_of(*parameters.format);
  contents.files[kAdapterConfig] = plan_->config_text;
  contents.add_tensors("adapter_model", std::move(weights), false);  // PEFT reads no shards
  return contents;
}

void Model::set_fake_quant(const ops::FakeQuant& rounding) {
  require(!rounding.active() || !lora_ ||
              (lora_->is_low_rank() && lora_->dropout == 0 && plan_->prefix == 0),
          "qat rounds each matrix with its adapter added in, so it needs LoRA with no dropout. Set "
          "lora_dropout to 0, and leave out other methods.");
  decoder_.set_fake_quant(rounding);
}

bool Model::trains_token(int64_t id) const {
  if (!has_adapter()) return true;
  const auto trains = [id](const nn::TableSpec& table) {
    return table.whole || table.lora || std::ranges::count(table.tokens, id) > 0;
  };
  return trains(plan_->tables.embedding) && (plan_->tables.tied || trains(plan_->tables.head));
}

std::vector<int64_t> Model::untrained_tokens(std::span<const int64_t> ids) const {
  constexpr int64_t kPieceRows = 1024;
  // Rows of trained tokens lie about their own length apart, and near synonyms a tenth of it.
  constexpr double kSameWithin = 0.01;
  std::vector<int64_t> untrained;
  if (!has_adapter() || ids.empty()) return untrained;
  const nn::TableSpec& trained = plan_->tables.tied ? plan_->tables.embedding : plan_->tables.head;
  if (trained.whole || trained.lora) return untrained;
  const nn::FlatGroup& matrices = decoder_.parameters().matrices;
  const std::vector<Binding> all = bind_copy(matrices, matrices.weights());
  const Binding& table = decoder_.spec().tied_head ? all.front() : all.back();
  const comm::Group& world = decoder_.mesh().world;
  const Tensor head =
      world.alone() ? table.memory.value : table.source(at::kFloat).parcels[0]->gather(0);
  for (const int64_t id : ids) {
    require(id >= 0 && id < table.shape[0],
            "The token id {} is outside the model's vocabulary of {}.", id, table.shape[0]);
    if (!head.defined() || std::ranges::count(trained.tokens, id) > 0) continue;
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
