#include "burnish/models/peft/adapter_files.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <set>

#include "burnish/core/error.h"
#include "burnish/models/io/model_folder.h"
#include "burnish/models/peft/adapter_targets.h"
#include "burnish/models/peft/expert_adapters.h"

namespace burnish::models {
namespace {

constexpr const char* kAdapterStem = "adapter_model";

std::vector<std::string> whole_table_names(const nn::DecoderSpec& model) {
  std::vector<std::string> names;
  for (const std::string& module : {model.embedding, model.head}) {
    for (const char* ending : {".weight", ".base_layer.weight", ".token_adapter.base_layer.weight",
                               ".original_module.weight"})
      names.push_back(nn::peft_name(module) + ending);
  }
  return names;
}

store::StoredTensors open_under_own_names(const store::Path& folder, const Family& family) {
  store::StoredTensors tensors;
  for (auto& [key, tensor] : store::open_weights(folder, kAdapterStem)) {
    const std::string name =
        with_module_renamed(key, std::bind_front(&Family::internal_name, &family));
    require(tensors.emplace(name, std::move(tensor)).second,
            "{} has the tensor {} under two names. Save the adapter again.", folder.string(), name);
  }
  return tensors;
}

/// Beside a module of modules_to_save, PEFT may save both the trained copy again and the frozen
/// original, neither of which it computes with.
void drop_unused_copies(store::StoredTensors& stored) {
  std::erase_if(stored, [&](const auto& entry) {
    return std::ranges::any_of(
        std::array<std::string_view, 2>{".modules_to_save.", ".original_module."},
        [&](std::string_view mark) {
          std::string name = entry.first;
          const size_t at = name.find(mark);
          return at != std::string::npos && stored.contains(name.replace(at, mark.size(), "."));
        });
  });
}

/// A file repeats a tied adapter for the head. These are the head's names, with the embedding's.
std::map<std::string, std::string> repeats_for_head(const AdapterPlan& plan,
                                                    const nn::DecoderSpec& model) {
  const nn::EmbeddingAdapterSpec& spec = plan.embeddings.embedding;
  if (plan.embeddings.tied && spec.train_full)
    return {{nn::peft_name(model.head) + ".weight", nn::peft_name(model.embedding) + ".weight"}};
  if (!plan.embeddings.tied || !spec.lora) return {};
  return {{nn::lora_weight_name(model.head, 'A'), nn::lora_embedding_name(model.embedding, 'B')},
          {nn::lora_weight_name(model.head, 'B'), nn::lora_embedding_name(model.embedding, 'A')}};
}

/// PEFT gives indexers adapters too, which get no gradient and so stay at zero.
void drop_idle_adapters(store::StoredTensors& stored, const nn::DecoderSpec& spec) {
  for (const std::string& module : spec.indexer_modules()) {
    const auto found = stored.find(nn::lora_weight_name(module, 'B'));
    if (found == stored.end() || !found->second.is_floating_point() || found->second.shape.empty())
      continue;
    require(!found->second.read_rows(0, found->second.shape[0]).any().item<bool>(),
            "{} changes the indexer {}, which Burnish cannot adapt. Merge the adapter with PEFT.",
            found->second.file.string(), module);
    for (const char half : {'A', 'B'}) stored.erase(nn::lora_weight_name(module, half));
  }
}

/// From the factors of twice the rank that PiSSA is saved as.
void split_off_starts(store::StoredTensors& stored, const AdapterPlan& plan) {
  for (const auto& [module, spec] : plan.specs) {
    for (const char half : {'A', 'B'}) {
      const int64_t dim = half == 'A' ? 0 : 1;
      const auto found = stored.find(nn::lora_weight_name(module, half));
      if (found == stored.end() || found->second.shape.size() != 2 ||
          found->second.shape[dim] != 2 * spec.rank)
        continue;
      const store::StoredTensor both = found->second;
      const auto part = [&, rank = spec.rank](int64_t which) {
        store::Shape shape = both.shape;
        shape[dim] = rank;
        return store::StoredTensor{both.file, both.dtype, shape, 0,
                                   [=](int64_t first, int64_t count) {
                                     return both.read_rows(0, both.shape[0])
                                         .narrow(dim, which * rank, rank)
                                         .flatten()
                                         .narrow(0, first, count);
                                   }};
      };
      found->second = part(0);
      stored[nn::lora_init_name(module, half)] = part(1);
    }
  }
}

store::TensorSource side_by_side(store::TensorSource own, const store::TensorSource& other,
                                 int64_t dim) {
  const int64_t rows = own.shape[0];
  own.rows = [=, first_part = own.rows](int64_t first, int64_t count) {
    return at::cat({first_part(0, rows), other.rows(0, rows)}, dim).narrow(0, first, count);
  };
  own.shape[dim] *= 2;
  own.gathered.insert(own.gathered.end(), other.gathered.begin(), other.gathered.end());
  return own;
}

}  // namespace

AdapterFile open_adapter(const store::Path& folder, const Family& family, const AdapterPlan& plan,
                         const nn::DecoderSpec& model) {
  AdapterFile file{open_under_own_names(folder, family)};
  drop_idle_adapters(file.trained, model);
  std::erase_if(file.trained, [](const auto& entry) {  // These two variants' state for training.
    const std::string rest = split_at_module(entry.first).second;
    return rest.starts_with(".lora_velora_") || rest.starts_with(".lora_monteclora_");
  });
  stack_expert_adapters(file.trained, plan, model);
  if (plan.spec.subtracts_init) split_off_starts(file.trained, plan);
  for (const std::string& module : {model.embedding, model.head})
    file.embeddings.insert(file.trained.extract(nn::peft_name(module) + ".original_module.weight"));
  drop_unused_copies(file.trained);
  for (const auto& [name, original] : repeats_for_head(plan, model)) file.trained.erase(name);
  if (plan.embeddings.tied) file.trained.erase(nn::trainable_tokens_name(model.head));
  for (const std::string& name : whole_table_names(model)) {
    const bool trains =
        (plan.embeddings.embedding.train_full &&
         name == nn::peft_name(model.embedding) + ".weight") ||
        (plan.embeddings.head.train_full && name == nn::peft_name(model.head) + ".weight");
    if (!trains) file.embeddings.insert(file.trained.extract(name));
  }
  const std::string prefix = nn::peft_name("");
  for (const auto& [name, tensor] : file.trained) {
    if (name.starts_with(prefix) && family.is_preserved(name.substr(prefix.size())))
      file.preserved.emplace(name, tensor);
  }
  for (const auto& [name, tensor] : file.preserved) file.trained.erase(name);
  return file;
}

AdapterNames adapter_names(const store::Path& folder, const Family& family) {
  return {family, store::open_weights(folder, kAdapterStem)};
}

store::Metadata adapter_metadata(const store::Path& folder) {
  const store::StoredTensors all = store::open_weights(folder, kAdapterStem);
  return all.empty() ? store::Metadata() : store::read_metadata(all.begin()->second.file);
}

std::string replaced_embedding(const std::string& name, const nn::DecoderSpec& model) {
  return (!model.tie_word_embeddings && name.starts_with(nn::peft_name(model.head))
              ? model.head
              : model.embedding) +
         ".weight";
}

int64_t adapter_vocab_size(const store::Path& folder, const Family& family,
                           const nn::DecoderSpec& model) {
  const Fields config = Fields::read(folder / kAdapterConfig);
  const store::StoredTensors stored = open_under_own_names(folder, family);
  for (const std::string& name : whole_table_names(model)) {
    const auto found = stored.find(name);
    if (found == stored.end() || found->second.shape.size() != 2 ||
        !found->second.is_floating_point())
      continue;
    const store::Shape& shape = found->second.shape;
    if (shape[0] > 0 && shape[1] == model.hidden_size) return shape[0];
  }
  // An id past a gap is refused with the rest of the config.
  std::set<int64_t> tokens;
  for (const auto& listed : trainable_token_indices(config, model))
    tokens.insert(listed.begin(), listed.end());
  int64_t size = model.vocab_size;
  while (tokens.contains(size)) ++size;
  return size;
}

std::vector<store::TensorSource> adapter_sources(std::vector<store::TensorSource> sources,
                                                 const std::vector<WeightBinding>& tensors,
                                                 const AdapterPlan& plan,
                                                 const nn::DecoderSpec& model) {
  if (sources.empty()) return sources;
  const auto find = [&](const std::string& name) {
    return std::ranges::find(sources, name, &store::TensorSource::name);
  };
  for (const std::string& module :
       plan.spec.subtracts_init ? plan.modules : std::vector<std::string>()) {
    for (const char half : {'A', 'B'}) {
      const auto own = find(nn::lora_weight_name(module, half));
      const auto start = find(nn::lora_init_name(module, half));
      *own = side_by_side(*own, *start, half == 'A' ? 0 : 1);
      sources.erase(start);
    }
  }
  for (const auto& [name, original] : repeats_for_head(plan, model)) {
    store::TensorSource repeat =
        std::ranges::find(tensors, original, &WeightBinding::name)->source(find(original)->dtype);
    repeat.name = name;
    if (plan.embeddings.embedding.lora) {
      repeat.rows = [all = repeat.rows, rows = repeat.shape[0]](int64_t first, int64_t count) {
        return all(0, rows).t().narrow(0, first, count);
      };
      std::ranges::reverse(repeat.shape);
    }
    sources.push_back(std::move(repeat));
  }
  return sources;
}

}  // namespace burnish::models
