#pragma once

#include <map>
#include <optional>

#include "burnish/train/checkpoint/checkpoint.h"

/// The checkpoints of a run's output folder.
namespace burnish::train {

/// By step, newest first.
std::map<int64_t, store::Path, std::greater<>> checkpoints_in(const store::Path& output_dir);
store::Path checkpoint_path(const store::Path& output_dir, int64_t step);

/// Refuses a folder that cannot be written, or one whose model or checkpoints would be lost.
void check_output_dir(const store::Path& folder, bool overwrite, bool resume);

/// The verified checkpoint that the options ask to resume. It tells of those that it passes over.
std::optional<store::Path> find_resume_checkpoint(const TrainOptions& options,
                                                  const Notifier& notices);

/// Removes what a killed run left half written.
void remove_partial_checkpoints(const store::Path& output_dir);

/// Whether the folder counts towards `save_total_limit`. Another tool's checkpoint, a link and an
/// input of the run do not.
bool may_prune(const TrainOptions& options, int64_t step, const store::Path& folder);

/// Keeps `save_total_limit` checkpoints: the newest, and among them or beside them that of
/// `best_step`. Of the others it removes only what Burnish wrote: the files that their state lists,
/// and those named in `unchecked`.
void prune_checkpoints(const TrainOptions& options, int64_t best_step,
                       const std::set<std::string>& unchecked, const Notify& notify);

/// Renames the checkpoints past a step, so that they are no longer taken for this run's newest.
void move_aside_checkpoints(const store::Path& output_dir, int64_t after_step,
                            const Notify& notify);

/// Comes before a checkpoint takes the name `folder`. Renames what is there, unless Burnish wrote
/// all of it.
void clear_checkpoint_path(const store::Path& folder, const std::set<std::string>& unchecked,
                           const Notify& notify);

/// Moves a file or folder to a free name beside it, and returns that name.
std::string move_aside(const store::Path& path);

/// Removes every checkpoint but `kept`, to overwrite an earlier run.
void remove_checkpoints(const store::Path& output_dir, const store::Path& kept = {});

}  // namespace burnish::train
