#include "burnish/train/checkpoint/compatibility.h"

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"

namespace burnish::train {
namespace {

using objectives::Settings;

/// Describes the first difference. Empty if the two differ only in spelling, as 1e4 and 10000 do.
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

/// A description of each change, by key. A setting that the checkpoint lacks counts as unchanged.
Settings changes_from(const Fields& saved, const Settings& settings) {
  Settings changes;
  for (const auto& [name, value] : settings) {
    const auto before = saved.get<std::string>(name, value);
    if (before == value) continue;
    if (name != setting::kBaseConfig) {
      changes[name] = formatted("{} was {}, and is now {}", setting_label(name), before, value);
    } else if (const std::string field = changed_field(
                   nlohmann::json::parse(before, nullptr, false), nlohmann::json::parse(value));
               !field.empty()) {
      changes[name] = formatted("in {}{}", setting_label(name), field);
    }
  }
  return changes;
}

/// Removes the changes with these keys, and returns the first, or an empty string.
std::string extract_first(Settings& changes, std::initializer_list<const char*> names) {
  std::string first;
  for (const char* name : names) {
    if (const auto found = changes.extract(name); found && first.empty()) first = found.mapped();
  }
  return first;
}

}  // namespace

ResumePoint check_checkpoint(const store::Path& folder, const RunSignature& signature,
                             const TrainableModel& model, const TrainOptions& options,
                             const Notify& warn) {
  const Fields state = read_state(folder);
  Settings changes = changes_from(state.object("fixed"), signature.strict);
  // A random model's fingerprint hashes its config's raw text, transformers_version included.
  // If both sides record kRandomInit, that and kBaseConfig cover all that affects the weights.
  // Likewise for the reference model, with kReferenceWeights.
  const auto both_record = [&](const char* key) {
    return signature.strict.contains(key) && state.object("fixed").has(key);
  };
  if (both_record(setting::kRandomInit)) changes.erase(setting::kBaseWeights);
  if (both_record(setting::kReferenceWeights)) changes.erase(setting::kReference);
  const bool has_other_tokens = changes.contains(setting::kData);
  const bool has_other_weights = changes.contains(setting::kBaseWeights);
  const std::string data = extract_first(changes, {setting::kData, setting::kGlobalBatchSize,
                                                   setting::kDataSeed, setting::kStepsPerEpoch});
  const std::string base =
      extract_first(changes, {setting::kBaseWeights, setting::kRandomInit, setting::kBaseConfig});
  const auto reject_resume = [&](const std::string& change, std::string_view fix) {
    reject("{} cannot be resumed, because {}. {}", folder.string(), change, fix);
  };
  // Scripts for transformers often pass the checkpoint as the model too.
  if (!base.empty() && !(has_other_weights && model.was_loaded_from(folder))) {
    reject_resume(
        base,
        "Name the base model that the run began with, as it was then, or pass the checkpoint "
        "as the model.");
  }
  if (!changes.empty()) {
    reject_resume(
        changes.begin()->second,
        "Use the earlier setting, or pass the checkpoint as the model to start a new run from "
        "its weights.");
  }
  if (!data.empty() && !options.ignore_data_skip) {
    reject_resume(
        data,
        has_other_tokens
            ? "Use the earlier data and its options, or set `--ignore_data_skip` to continue "
              "with these tokens from the checkpoint's weights, optimizer and step. A run "
              "that began under earlier defaults may get its tokens back with "
              "`--max_length 1024`, `--special_tokens_in_text allow`, `--allow_dropped_content`, "
              "`--ignore_columns` for columns that it did not read, or `--tokenizer_name_or_path` "
              "naming the checkpoint."
            : "Use the earlier setting, or set `--ignore_data_skip` to continue with this one "
              "from the checkpoint's weights, optimizer and step.");
  }
  if (!data.empty()) {
    warn(formatted(
        "Resuming under ignore_data_skip, although {}. Some examples may be repeated or left out.",
        data));
  }
  for (const auto& [name, change] : changes_from(state.object("flexible"), signature.advisory))
    warn(formatted("Resuming with a change: {}.", change));
  return {folder, state.size("step"), data.empty()};
}

}  // namespace burnish::train
