#include "burnish/models/stored_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "burnish/core/error.h"
#include "burnish/models/adapter_files.h"
#include "burnish/models/base_changes.h"
#include "burnish/models/carried.h"
#include "burnish/models/compressed_tensors.h"
#include "burnish/models/model_folder.h"
#include "burnish/models/published.h"

namespace burnish::models {
namespace {

/// `owner` keeps the adapter alive. A transposed matrix is folded whole.
store::StoredTensor folded(const store::StoredTensor& base, const nn::Fold& add, bool transposed,
                           const std::shared_ptr<Model>& owner) {
  const int64_t width = base.shape.back();
  const auto decode = [=,
                       matrix = base.part(0, {c10::multiply_integers(base.shape) / width, width}),
                       kept = owner](int64_t first, int64_t count) {
    const comm::Range read =
        transposed ? comm::Range{0, matrix.shape[0]} : comm::Range{first / width, count / width};
    const Tensor rows = matrix.read_rows(read.first, read.size).to(at::kFloat);
    add(read.first, transposed ? rows.t() : rows);
    return rows.narrow(0, first / width - read.first, count / width);
  };
  return {base.file, "F32", base.shape, 0, decode};
}

/// Folds what PEFT trained in carried parts. Factors that stayed at zero change no bit.
void fold_carried(CarriedTensors& base, const CarriedTensors& adapter, const LoraPlan& plan,
                  const Family& family, const store::Path& folder) {
  const auto matrix = [](const store::StoredTensor& tensor) {
    return tensor.read_rows(0, tensor.shape[0]).to(at::kFloat).reshape({tensor.shape[0], -1});
  };
  for (const auto& [key, tensor] : adapter.all()) {
    const auto [module, rest] = split_at_module(key.substr(nn::in_adapter("").size()));
    const auto require_foldable = [&, &name = module](bool holds) {
      require(holds, "{} changes {} in a way that Burnish cannot fold into this base. {}",
              folder.string(), name, kMergeWithPeft);
    };
    if (rest == ".lora_A.weight") continue;
    require_foldable(tensor.holds_floats());
    const bool is_factor = rest == ".lora_B.weight";
    if (is_factor && !matrix(tensor).any().item<bool>()) continue;
    const bool is_copy = rest.find('.', 1) == std::string::npos || rest.starts_with(".base_layer.");
    const std::string name =
        family.stored_name(module + rest.substr(std::min(rest.rfind('.'), rest.size())));
    require_foldable((is_factor || is_copy) && base.all().contains(name));
    const store::StoredTensor weight = base.all().at(name);
    if (is_copy) {
      require_foldable(tensor.shape == weight.shape);
      if (!same_values(tensor, weight)) base.replace(name, tensor);
      continue;
    }
    const auto down = adapter.all().find(nn::adapter_name(module, 'A'));
    require_foldable(down != adapter.all().end() && down->second.holds_floats() &&
                     plan.carried_scales.contains(module));
    // A convolution's kernel counts as part of its inputs.
    const Tensor a = matrix(down->second);
    const Tensor b = matrix(tensor) * plan.carried_scales.at(module);
    require_foldable(b.size(0) == weight.shape[0] && b.size(1) == a.size(0) &&
                     b.size(0) * a.size(1) == c10::multiply_integers(weight.shape));
    const auto decode = [=](int64_t first, int64_t count) {
      const int64_t row = first / a.size(1);
      const int64_t rows = (first + count + a.size(1) - 1) / a.size(1) - row;
      return weight.read_rows(row, rows)
          .to(at::kFloat)
          .view({rows, -1})
          .addmm(b.narrow(0, row, rows), a)
          .flatten()
          .narrow(0, first - row * a.size(1), count);
    };
    base.replace(name, {weight.file, "F32", weight.shape, 0, decode});
  }
}

std::set<store::Path> files_of(const store::StoredTensors& tensors) {
  std::set<store::Path> files;
  for (const auto& [name, tensor] : tensors) files.insert(tensor.file);
  return files;
}

ops::FakeQuant rounding_in(const std::set<store::Path>& files) {
  for (const store::Path& file : files) {
    const store::Metadata metadata = store::read_metadata(file);
    if (const auto found = metadata.find(kRoundingKey); found != metadata.end())
      return fake_quant(
          Fields::parse(found->second, formatted("{}, {}", file.string(), kRoundingKey)));
  }
  return {};
}

}  // namespace

StoredModel::StoredModel(const Fields& config, const StoredModel& carrier) {
  const auto carried = std::make_shared<Carried>(*carrier.model_->carried_);
  describe(config, carried);
  carried->tensors.shift_mtp_layers(spec().trunk() - carrier.spec().trunk());
}

const store::StoredTensors& StoredModel::carried() const { return model_->carried_->tensors.all(); }

const store::StoredTensor* StoredModel::carried_for(const StoredModel& result,
                                                    const std::string& name) const {
  const auto found =
      carried().find(with_mtp_layer_shifted(name, spec().trunk() - result.spec().trunk()));
  return found == carried().end() ? nullptr : &found->second;
}

void StoredModel::describe(const Fields& config, std::shared_ptr<const Carried> carried) {
  model_.reset(new Model(config, {}));
  model_->carried_ = std::move(carried);
  layout_ = bind_base(model_->decoder_.parameters());
}

StoredModel::StoredModel(const store::Path& folder, const store::Path& adapter,
                         const FoldOptions& options)
    : folder_(folder), adapter_(adapter) {
  LoadOptions load{.adapter = adapter};
  if (has_adapter()) load.quantization = trained_format_ = quantization_of(adapter);
  const std::shared_ptr<Model> trained(new Model(Model::config_in(folder, load), load));
  base_ = trained->open_base(folder);
  type_ = usual_type(base_);
  if (has_adapter()) trained->check_base_of(adapter, options.checks_base);
  std::set<store::Path> files = files_of(base_);
  describe(trained->config_, trained->carried_);
  files.merge(files_of(carried()));
  weights_ = base_;
  if (has_adapter()) {
    fold(trained, options);
    std::set<store::Path> own = files_of(trained->open_trained(adapter));
    rounding_ = rounding_in(own);
    files.merge(own);
    files.insert(adapter / kAdapterConfig);
  } else {
    rounding_ = rounding_in(files);
    rounding_.activations = rounding_.activations || rounds_activations(config());
  }
  files.insert(folder / kModelConfig);
  files_.assign(files.begin(), files.end());
}

void StoredModel::fold(const std::shared_ptr<Model>& trained, const FoldOptions& options) {
  nn::Decoder& decoder = trained->decoder_;
  if (trained_format_ && options.as_quantized)
    round_as_coded(base_, bind_base(decoder.parameters()), *trained_format_);
  const auto read = [&](const std::string& name) {
    const store::StoredTensor& tensor = base_.at(name);
    return tensor.read_rows(0, tensor.shape[0]).to(at::kFloat);
  };
  for (const auto& [name, table] : trained->read_adapter(adapter_, at::kFloat, at::kCPU, read))
    base_[replaced_table(name, decoder.spec())] = table;
  require(trained->plan_->prefix == 0,
          "{} holds a prefix, which cannot be folded into weights. Serve it as an adapter, with "
          "PEFT or Burnish.",
          adapter_.string());
  notices_ = trained->notices();
  const auto carried = std::make_shared<Carried>(*trained->carried_);
  fold_carried(carried->tensors, *trained->carried_adapter_, *trained->plan_, family(), adapter_);
  model_->carried_ = carried;
  if (decoder.spec().tied_head && !decoder.has_one_table()) {
    describe(with_text_field(config(), "tie_word_embeddings", false), carried);
    base_[spec().head + ".weight"] = base_.at(spec().embedding + ".weight");
    notices_.emplace_back(
        "The adapter changes the embedding and the head apart, so they are no longer tied.");
  }
  weights_ = base_;
  const store::StoredTensors stored = trained->open_trained(adapter_);
  for (const auto& [name, copy] : trained->plan_->copies) weights_[name] = stored.at(copy);
  std::set<std::string> transposed;
  for (const nn::FlatGroup* group : model_->decoder_.parameters().base()) {
    for (const nn::NamedTensor& tensor : group->wholes()) {
      if (tensor.transposed) transposed.insert(tensor.name);
    }
  }
  for (const auto& [name, add] : decoder.folds()) {
    require(weights_.contains(name),
            "{} has a lora_bias, but the base has no {} to fold it into. Serve it as an adapter.",
            adapter_.string(), name);
    weights_[name] = folded(weights_[name], add, transposed.contains(name), trained);
  }
}

at::ScalarType StoredModel::usual_type(const store::StoredTensors& tensors) {
  std::map<std::string, int64_t> elements;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.decode) elements[tensor.type] += c10::multiply_integers(tensor.shape);
  }
  const auto most =
      std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; });
  if (most == elements.end()) return at::kFloat;
  return most->first == "BF16" ? at::kBFloat16 : most->first == "F16" ? at::kHalf : at::kFloat;
}

std::vector<std::string> StoredModel::linear_weights() const {
  std::vector<std::string> names;
  for (const nn::Adaptable* block : model_->decoder_.adaptables()) {
    for (const nn::LoraTarget& target : block->targets()) {
      if (!target.is_parameter) names.push_back(target.name + ".weight");
    }
  }
  return names;
}

std::vector<std::string> StoredModel::other_linear_modules() const {
  std::vector<std::string> names{spec().head};
  const std::vector<nn::Adaptable*> all = model_->decoder_.unfrozen_adaptables();
  for (const nn::Adaptable* block : std::span(all).subspan(model_->decoder_.adaptables().size())) {
    for (const nn::LoraTarget& target : block->targets()) names.push_back(target.name);
  }
  for (const auto& [name, tensor] : carried()) {
    if (tensor.shape.size() == 2 && name.ends_with(".weight"))
      names.push_back(name.substr(0, name.rfind('.')));
  }
  return names;
}

StoredModel StoredModel::with_weights(store::StoredTensors weights) const {
  require_match(layout_, weights, folder_);
  StoredModel other = *this;
  other.adapter_.clear();
  other.rounding_ = {};
  other.weights_ = other.base_ = std::move(weights);
  return other;
}

std::unique_ptr<Model> StoredModel::load(LoadOptions options, bool folded) const {
  std::unique_ptr<Model> model;
  if (has_adapter() && !folded) {
    options.adapter = adapter_;
    options.quantization = trained_format_;
    options.checks_base = false;  // That was settled when the folders were opened.
    model = std::make_unique<Model>(folder_, options);
  } else {
    model.reset(new Model(config(), {}));
    model->read_base(weights_, folder_, options);
    if (rounds_activations(config())) model->set_fake_quant({.activations = true});
  }
  if (rounding_.active() && !folded) model->set_fake_quant(rounding_);
  return model;
}

store::Contents StoredModel::contents(std::vector<store::TensorSource> weights, at::ScalarType type,
                                      const store::Files& files, int64_t shard_bytes) const {
  store::Contents contents = model_->whole_contents({.files = files, .shard_bytes = shard_bytes},
                                                    std::move(weights), type);
  // Some servers take the end tokens from config.json alone.
  if (const auto generation = files.find("generation_config.json"); generation != files.end()) {
    const Json settings = parse_json(generation->second, generation->first);
    Json config = Json::parse(contents.files.at(kModelConfig));
    if (settings.contains("eos_token_id")) {
      config["eos_token_id"] = settings["eos_token_id"];
      if (model_->is_wrapped()) config["text_config"]["eos_token_id"] = settings["eos_token_id"];
    }
    contents.files[kModelConfig] = config.dump(2) + "\n";
  }
  return contents;
}

}  // namespace burnish::models
