#pragma once

#include <string>
#include <vector>

#include "burnish/store/distributed_writer.h"

/// What makes a folder a model or an adapter, and how one result replaces another there.
namespace burnish::models {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
/// How the name of a run's checkpoint begins.
constexpr std::string_view kCheckpointPrefix = "checkpoint-";

/// A file that shows a model or adapter in the folder, or an empty path if there is none.
store::Path find_model_file(const store::Path& folder);

/// The files of a folder that a new result would change or remove, by their paths within it.
struct ReplacedFiles {
  std::vector<std::string> same_kind;  // the config and weights, of a model or else of an adapter
  std::vector<std::string> others;
};
/// `files` go beside the result's weights. One that is there already, byte for byte, is not listed.
ReplacedFiles replaced_files(const store::Path& folder, const store::Files& files, bool is_adapter,
                             bool keeps_base);

/// Moves a finished result's files in, the weights last. It removes what loaders would mix in from
/// an earlier result, unless `keeps_base` says that this may be the new adapter's base.
void move_into_place(const store::Path& aside, const store::Path& folder, bool keeps_base);

/// Writes everything aside first, so that a failure leaves an earlier result whole.
void sync_replicas(const store::Path& folder, store::FolderContents contents, bool keeps_base,
                   const comm::Mesh& mesh = *comm::Mesh::single_process());

}  // namespace burnish::models
