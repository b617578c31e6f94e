#include "burnish/train/saver.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/models/model_folder.h"
#include "burnish/train/run_folder.h"

namespace burnish::train {

Saver::Saver(const RunParts& parts, int64_t resumed_step, int64_t spare_bytes, Notices notices)
    : parts_(parts),
      mesh_(parts.model.decoder().mesh()),
      resumed_step_(resumed_step),
      spare_bytes_(spare_bytes),
      notices_(std::move(notices)),
      saved_step_(resumed_step) {
  if (!mesh_.is_first()) return;
  remove_unfinished(parts.options.output_dir);
  files_at_start_ = files_in_the_way();
}

void Saver::start(const Progress& progress, Kind kind) {
  finish();
  const TrainOptions& options = parts_.options;
  const bool only_model = kind == kRegular && options.save_only_model;
  const bool waits = kind != kRegular || !options.async_save;
  const bool background = !waits || !mesh_.alone();
  saving_step_ = only_model ? saved_step_ : progress.step;
  snapshot_ = std::make_unique<Snapshot>(parts_, progress, only_model);
  const auto write = [this, &options, kind, background, step = progress.step,
                      best_step = progress.best ? progress.best->step : 0] {
    if (background) comm::work_in_background();
    const store::Path folder = checkpoint_path(options.output_dir, step);
    Messages messages;
    const Notify note = [&](const std::string& text) { messages.emplace_back(text, false); };
    const Notify warn = [&](const std::string& text) { messages.emplace_back(text, true); };
    const bool is_first = !has_saved_;
    try {
      snapshot_->write(folder, [&] {
        if (is_first) set_aside_others(kind == kRescue, warn);
        if (!is_first || !options.replaces_a_run())
          make_way_for_checkpoint(folder, snapshot_->unchecked(), warn);
      });
    } catch (const std::exception& error) {
      throw RunError(formatted("The checkpoint of step {} was not saved. {}", step, error.what()));
    }
    has_saved_ = true;
    if (kind == kRescue || !mesh_.is_first()) return messages;
    try {
      if (is_first && options.replaces_a_run()) remove_checkpoints(options.output_dir, folder);
      if (options.save_total_limit > 0)
        prune_checkpoints(options, best_step, snapshot_->unchecked(), note);
    } catch (const std::filesystem::filesystem_error& error) {
      warn(formatted("An old checkpoint could not be removed: {}", error.what()));
    }
    return messages;
  };
  writing_ = std::async(background ? std::launch::async : std::launch::deferred, write);
  // Ranks send their tensors at once, while all are at the same point.
  if (!mesh_.alone()) snapshot_->release(spare_bytes_);
  if (waits) finish();
}

void Saver::release() {
  if (!writing_.valid() || !mesh_.alone()) return;
  snapshot_->release(spare_bytes_);
  if (!is_writing()) finish();
}

bool Saver::is_writing() const {
  return writing_.valid() &&
         writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void Saver::finish() {
  if (!writing_.valid()) return;
  writing_.wait();
  snapshot_.reset();
  const Messages messages = writing_.get();
  saved_step_ = saving_step_;
  for (const auto& [text, is_warning] : messages)
    (is_warning ? notices_.warn : notices_.note)(text);
}

/// Not a model of the run's own kind, which a callback may have saved there.
std::vector<std::string> Saver::files_in_the_way() const {
  return models::replaced_files(parts_.options.output_dir, parts_.files, parts_.model.has_adapter(),
                                false)
      .others;
}

void Saver::make_way_for_final_model() const {
  if (parts_.options.overwrite_output_dir || !mesh_.is_first()) return;
  for (const std::string& name : files_in_the_way()) {
    // A named template goes with its folder, in which transformers would find it under any name.
    const store::Path path = parts_.options.output_dir / *store::Path(name).begin();
    if (std::ranges::count(files_at_start_, name) > 0 || !std::filesystem::exists(path)) continue;
    notices_.warn(formatted("{} was in the final model's way, and is now {}.", path.string(),
                            set_aside(path)));
  }
}

void Saver::on_final_model() {
  if (std::exchange(has_saved_, true) || !mesh_.is_first()) return;
  set_aside_others(false, notices_.warn);
  if (parts_.options.replaces_a_run()) remove_checkpoints(parts_.options.output_dir);
}

/// Renames the checkpoints of another history that must not be lost, nor be taken for this run's.
void Saver::set_aside_others(bool has_failed, const Notify& notify) const {
  const TrainOptions& options = parts_.options;
  if (options.resumes_in_place()) set_aside_checkpoints(options.output_dir, resumed_step_, notify);
  if (has_failed && options.replaces_a_run()) set_aside_checkpoints(options.output_dir, 0, notify);
}

}  // namespace burnish::train
