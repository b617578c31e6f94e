#pragma once

#include <string>
#include <vector>

#include "burnish/store/distributed_writer.h"

/// The files of a model or adapter folder, and how a new save replaces an old one.
namespace burnish::models {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr std::string_view kCheckpointPrefix = "checkpoint-";

/// A config or weight file in the folder, or an empty path if it holds no model or adapter.
store::Path find_model_file(const store::Path& folder);

/// The files that a save would overwrite or remove, relative to the folder.
struct ReplacedFiles {
  std::vector<std::string>
      same_kind;  // config and weights of the kind being saved: model or adapter
  std::vector<std::string> others;
};
/// `files` are saved beside the weights. One that already exists with the same bytes is not listed.
ReplacedFiles replaced_files(const store::Path& folder, const store::Files& files, bool is_adapter,
                             bool keeps_base);

/// Moves a finished save from `staging` into `folder`, weights last. Removes stale files that
/// loaders would pick up, unless `keeps_base` says that they may be the new adapter's base model.
void move_into_place(const store::Path& staging, const store::Path& folder, bool keeps_base);

/// Writes to a staging folder first, so that a failure leaves the previous save intact.
void save_atomically(const store::Path& folder, store::FolderContents contents, bool keeps_base,
                     const comm::Mesh& mesh = *comm::Mesh::single_process());

}  // namespace burnish::models
