#include "burnish/train/checkpoint/checkpoint.h"

#include <algorithm>
#include <array>
#include <future>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/train/checkpoint/output_dir.h"
#include "burnish/train/checkpoint/tensors.h"

namespace burnish::train {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormatVersion = 2;
constexpr const char* kOwnChecksum = "state_crc32";
constexpr std::string_view kMend = "Resume from an earlier checkpoint.";

int64_t checksum_of(Json state) {
  state.erase(kOwnChecksum);
  return store::Checksum().add(state.dump()).crc32;
}

Json describe(const CheckpointSources& parts, const TrainerState& progress) {
  Json sums = Json::object();
  Json counts = Json::object();
  for (const auto& [name, sum, count] : progress.unlogged.entries) {
    if (!std::isfinite(sum)) continue;  // JSON has no such number
    sums[name] = sum;
    counts[name] = static_cast<int64_t>(count);
  }
  Json state{{"format_version", kFormatVersion},
             {"step", progress.step},
             {"num_tokens", progress.tokens},
             {"loss_sum", progress.loss_sum},
             {"unlogged_steps", counts.value("loss", 0)},
             {"unlogged_sums", sums},
             {"unlogged_counts", counts},
             {"quantization", kCheckpointQuantizations.at(
                                  static_cast<size_t>(parts.options.checkpoint_quantization))},
             {"fixed", parts.signature.strict},
             {"flexible", parts.signature.advisory}};
  if (const auto& scale = progress.loss_scale)
    state["loss_scale"] = {{"value", scale->value}, {"clean_updates", scale->steps_since_overflow}};
  if (progress.best && parts.options.best_metric) {
    // Relative to the run's folder, which can then be moved.
    const auto& [step, value, folder] = *progress.best;
    state["best"] = {{"step", step},
                     {"value", value},
                     {"metric", parts.options.best_metric->metric},
                     {"greater_is_better", parts.options.best_metric->greater_is_better},
                     {"data", parts.eval_fingerprint},
                     {"stale_evaluations", progress.stale_evaluations},
                     {"folder", fs::proximate(folder, parts.options.output_dir).string()}};
  }
  return state;
}

std::optional<BestCheckpoint> read_best(const Fields& saved, const store::Path& checkpoint,
                                        const CheckpointSources& parts, const Notifier& notices) {
  const std::optional<BestMetric>& criterion = parts.options.best_metric;
  if (!criterion || !saved.has("step")) return std::nullopt;
  if (saved.get<std::string>("metric") != criterion->metric ||
      saved.get<bool>("greater_is_better") != criterion->greater_is_better ||
      saved.get<std::string>("data") != parts.eval_fingerprint) {
    notices.warn(
        "The best checkpoint is now chosen by another metric or other rows, so only later ones can "
        "be it.");
    return std::nullopt;
  }
  BestCheckpoint best{saved.size("step"), saved.get<double>("value"),
                      fs::weakly_canonical(checkpoint / ".." / saved.get<std::string>("folder"))};
  const store::Path own = checkpoint_path({}, best.step);
  if (store::Path(saved.get<std::string>("folder")).filename() == own && is_saved(best)) {
    if (best.folder != fs::weakly_canonical(checkpoint / ".." / own))
      notices.note(
          formatted("The best checkpoint so far is an earlier run's, {}.", best.folder.string()));
    return best;
  }
  notices.warn(
      formatted("{} no longer holds the best checkpoint so far, so only later ones can be it.",
                best.folder.string()));
  return std::nullopt;
}

store::FolderContents gather(const CheckpointSources& parts, const TrainerState& progress,
                             bool only_model, std::set<std::string>& checked,
                             std::set<std::string>& unchecked) {
  const TrainOptions& options = parts.options;
  // Rounded weights will do to train on from, but not as the result of the run.
  const bool may_be_final =
      options.load_best_model_at_end && progress.best && progress.best->step == progress.step;
  const TensorQuantization rounding{
      may_be_final ? CheckpointQuantization::kNone : options.checkpoint_quantization,
      options.checkpoint_quantization};
  store::FolderContents contents =
      model_contents(parts.model, rounding, parts.files, options.max_shard_bytes);
  const store::Files of_model = contents.files;
  if (!only_model) {
    add_optimizer_contents(contents, parts.model, parts.optimizer, rounding);
    parts.objective.save(contents);
  }
  // Users may mend a config or a tokenizer, and no resumed run reads them.
  for (const auto& [name, bytes] : contents.files) {
    (!of_model.contains(name) || name.ends_with(".index.json") ? checked : unchecked).insert(name);
  }
  for (const auto& [name, tensors] : contents.tensor_files) checked.insert(name);
  return contents;
}

bool is_from_later_release(const Fields& state) {
  return state.size("format_version") > kFormatVersion;
}

}  // namespace

CheckpointSnapshot::CheckpointSnapshot(const CheckpointSources& parts, const TrainerState& progress,
                                       bool only_model)
    : state_(describe(parts, progress).dump(-1, ' ', false, Json::error_handler_t::replace)),
      mesh_(parts.model.decoder().mesh()),
      writer_(gather(parts, progress, only_model, checked_, unchecked_), mesh_, mesh_.checkpoints) {
}

void CheckpointSnapshot::write(const store::Path& folder, const std::function<void()>& make_way) {
  const store::Path partial = store::partial_path(folder);
  try {
    const auto sums = writer_.write(partial);
    mesh_.checkpoints.run_on_rank_zero("finishing a checkpoint", [&] {
      Json state = Json::parse(state_);
      for (const std::string& name : checked_) {
        state["files"][name] = sums.at(name).bytes;
        state["crc32"][name] = sums.at(name).crc32;
      }
      state["other_files"] = unchecked_;
      state[kOwnChecksum] = checksum_of(state);
      store::write_files(partial, {{kStateFile, state.dump(2) + "\n"}});
      make_way();
      store::commit_folder(folder);
    });
  } catch (...) {
    std::error_code ignored;
    if (mesh_.is_rank_zero()) fs::remove_all(partial, ignored);
    throw;
  }
}

void verify_checkpoint(const store::Path& folder, bool only_model) {
  const Fields state = Fields::read(folder / kStateFile);
  // Version 1 has sizes alone. A later one that has this field must work it out in the same way.
  const int64_t version = state.size("format_version");
  const bool has_checksums = version == kFormatVersion || state.has(kOwnChecksum);
  require(!has_checksums || state.get<int64_t>(kOwnChecksum) == checksum_of(state.json()),
          "{}, which claims format version {}, has changed since it was written. {}",
          state.source(), version, kMend);
  if (is_from_later_release(state)) return;
  const Fields sizes = state.object("files");
  require(only_model || sizes.has("optimizer.safetensors") ||
              sizes.has("optimizer.safetensors.index.json"),
          "{} has no optimizer state, because it was saved with save_only_model. "
          "To train on from its weights, pass it as the model.",
          folder.string());
  std::map<std::string, std::future<store::Checksum>> sums;
  for (const std::string& name : sizes.keys()) {
    if (fs::path(name).filename() != name)
      sizes.fail(name, "is not a file of the same folder. Resume from an earlier checkpoint");
    if (only_model && name.starts_with("optimizer")) continue;
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(folder / name, error));
    require(!error, "{} is missing. {}", (folder / name).string(), kMend);
    require(size == sizes.get<int64_t>(name), "{} has {} bytes, but {} were written. {}",
            (folder / name).string(), size, sizes.get<int64_t>(name), kMend);
    if (has_checksums) sums[name] = std::async(store::Checksum::of_file, folder / name);
  }
  for (auto& [name, sum] : sums) {
    require(std::cmp_equal(sum.get().crc32, state.object("crc32").get<int64_t>(name)),
            "{} is damaged: its checksum is not the one that was written. {}",
            (folder / name).string(), kMend);
  }
}

bool is_saved(const BestCheckpoint& best) {
  try {
    const Fields state = Fields::read(best.folder / kStateFile);
    return state.size("step") == best.step &&
           state.object("best").find<double>("value") == best.value;
  } catch (const InputError&) {
    return false;
  }
}

Fields read_state(const store::Path& folder) {
  Fields state = Fields::read(folder / kStateFile);
  if (is_from_later_release(state))
    state.fail("format_version", "is from a later release. Upgrade Burnish");
  return state;
}

TrainerState load_checkpoint(const store::Path& folder, bool has_same_data,
                             const CheckpointSources& parts, const Notifier& notices) {
  const Fields state = read_state(folder);
  TrainerState progress{state.size("step"), state.get<int64_t>("num_tokens"),
                        state.get<double>("loss_sum")};
  const Fields sums = state.object("unlogged_sums");
  for (const std::string& name : sums.keys()) {
    const double count =
        state.object("unlogged_counts").get(name, state.get<double>("unlogged_steps"));
    progress.unlogged.entries.push_back({name, sums.get<double>(name), count});
  }
  if (const Fields scale = state.object("loss_scale"); scale.has("value"))
    progress.loss_scale = {scale.positive("value"), scale.get<int64_t>("clean_updates")};
  progress.best = read_best(state.object("best"), folder, parts, notices);
  if (progress.best) state.object("best").update("stale_evaluations", progress.stale_evaluations);

  const size_t quantization = state.choice("quantization", kCheckpointQuantizations);
  parts.objective.restore(folder, has_same_data);
  parts.model.restore(folder);
  restore_optimizer(folder, static_cast<CheckpointQuantization>(quantization), parts.model,
                    parts.optimizer);
  notices.note(formatted("Resuming from {}, after step {}.", folder.string(), progress.step));
  if (quantization > 0) {
    notices.note(
        formatted("It was quantised to {}, so this run will be near the first, and not the same.",
                  kCheckpointQuantizations.at(quantization)));
  }
  return progress;
}

}  // namespace burnish::train
