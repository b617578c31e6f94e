#include "burnish/train/checkpoint/compatibility.h"

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/io/load_transforms.h"
#include "burnish/models/io/weight_bindings.h"

namespace burnish::train {
namespace {

using objectives::Settings;

constexpr const char* kData = "the data's fingerprint";
constexpr const char* kBatch = "the number of rows in an update";
constexpr const char* kEpochSteps = "the number of updates in an epoch";
constexpr const char* kDataSeed = "the data's seed";
constexpr const char* kBaseWeights = "the base model's fingerprint";
constexpr const char* kBaseConfig = "the base model's config";

/// With sorted keys, and without the fields that say nothing of what the model computes.
nlohmann::json computing_fields(const Json& config) {
  static const std::set<std::string> others{
      "architectures", "auto_map",     "transformers_version", "dtype",        "torch_dtype",
      "use_cache",     "bos_token_id", "eos_token_id",         "pad_token_id", "name_or_path"};
  nlohmann::json kept = nlohmann::json::object();
  for (const auto& [key, value] : config.items()) {
    if (value.is_null() || key.starts_with('_') || others.contains(key)) continue;
    kept[key] = value.is_object() ? computing_fields(value) : nlohmann::json(value);
  }
  return kept;
}

/// Empty if the two differ only in spelling, as 1e4 and 10000 do.
std::string changed_field(const nlohmann::json& before, const nlohmann::json& now) {
  if (before == now) return "";
  if (!before.is_object() || !now.is_object()) {
    const auto shown = [](const nlohmann::json& value) {
      return value.is_null() ? "unset" : value.dump();
    };
    return formatted(" was {:.200}, and is now {:.200}", shown(before), shown(now));
  }
  for (const nlohmann::json* side : {&before, &now}) {
    for (const auto& [key, value] : side->items()) {
      const std::string change =
          changed_field(before.value(key, nlohmann::json()), now.value(key, nlohmann::json()));
      if (!change.empty()) return formatted(", {}{}", key, change);
    }
  }
  return "";
}

/// By name. A setting that the checkpoint does not record has not changed.
Settings changes_from(const Fields& saved, const Settings& settings) {
  Settings changes;
  for (const auto& [name, value] : settings) {
    const auto before = saved.get<std::string>(name, value);
    if (before == value) continue;
    if (name != kBaseConfig) {
      changes[name] = formatted("{} was {}, and is now {}", name, before, value);
    } else if (const std::string field = changed_field(
                   nlohmann::json::parse(before, nullptr, false), nlohmann::json::parse(value));
               !field.empty()) {
      changes[name] = formatted("in {}{}", name, field);
    }
  }
  return changes;
}

/// Takes the changes with these names out, and gives the first of them or an empty text.
std::string take(Settings& changes, std::initializer_list<const char*> names) {
  std::string first;
  for (const char* name : names) {
    if (const auto found = changes.extract(name); found && first.empty()) first = found.mapped();
  }
  return first;
}

/// Scripts for transformers often name the checkpoint as the model too.
bool was_loaded_from(const models::Model& model, const store::Path& checkpoint) {
  try {
    return !model.has_adapter() &&
           models::sample_fingerprint(model.open_trained(checkpoint)) == model.base_fingerprint();
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

Settings data_settings(uint64_t fingerprint, const data::SamplerOptions& order,
                       int64_t steps_per_epoch) {
  return {{kData, formatted("{:016x}", fingerprint)},
          {kBatch, formatted("{}", order.batch_size * order.batches_per_step)},
          {kEpochSteps, formatted("{}", steps_per_epoch)},
          {kDataSeed, order.shuffle ? formatted("{}", order.seed) : "unused"}};
}

Settings base_settings(const models::Model& model) {
  Settings settings{{kBaseWeights, formatted("{:016x}", model.base_fingerprint())},
                    {kBaseConfig, computing_fields(Json::parse(model.config_json())).dump()}};
  if (const auto& format = model.decoder().parameters().quant_format)
    settings[kBaseWeights] += " as " + models::to_json_string(*format);
  return settings;
}

ResumePoint check_checkpoint(const store::Path& folder, const RunSignature& identity,
                             const models::Model& model, const TrainOptions& options,
                             const Notify& warn) {
  const Fields state = read_state(folder);
  Settings changes = changes_from(state.object("fixed"), identity.strict);
  const bool has_other_tokens = changes.contains(kData);
  const bool has_other_weights = changes.contains(kBaseWeights);
  const std::string data = take(changes, {kData, kBatch, kDataSeed, kEpochSteps});
  const std::string base = take(changes, {kBaseWeights, kBaseConfig});
  const auto refusal = [&](const std::string& change, std::string_view fix) {
    reject("{} cannot be resumed, because {}. {}", folder.string(), change, fix);
  };
  if (!base.empty() && !(has_other_weights && was_loaded_from(model, folder))) {
    refusal(base,
            "Name the base model that the run began with, as it was then, or pass the checkpoint "
            "as the model.");
  }
  if (!changes.empty()) {
    refusal(changes.begin()->second,
            "Use the earlier setting, or pass the checkpoint as the model to start a new run from "
            "its weights.");
  }
  if (!data.empty() && !options.ignore_data_skip) {
    refusal(
        data,
        has_other_tokens
            ? "Use the earlier data and its options, or set `--ignore_data_skip` to go on "
              "with these tokens from the checkpoint's weights, optimizer and step. A run "
              "that began under earlier defaults may get its tokens back with "
              "`--max_length 1024`, `--special_tokens_in_text allow`, `--allow_dropped_content`, "
              "`--ignore_columns` for columns that it did not read, or `--tokenizer_name_or_path` "
              "naming the checkpoint."
            : "Use the earlier setting, or set `--ignore_data_skip` to go on with this one "
              "from the checkpoint's weights, optimizer and step.");
  }
  if (!data.empty()) {
    warn(formatted(
        "Resuming under ignore_data_skip, although {}. Some examples may be repeated or left out.",
        data));
  }
  for (const auto& [name, change] : changes_from(state.object("flexible"), identity.advisory))
    warn(formatted("Resuming with a change: {}.", change));
  return {folder, state.size("step"), data.empty()};
}

}  // namespace burnish::train
