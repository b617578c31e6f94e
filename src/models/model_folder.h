#pragma once

#include <string>
#include <vector>

#include "burnish/store/joint_writer.h"

/// What makes a folder a model or an adapter, and how one result replaces another there.
namespace burnish::models {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
/// How the name of a run's checkpoint begins.
constexpr std::string_view kCheckpointPrefix = "checkpoint-";

/// A file that shows a model or adapter in the folder, or an empty path if there is none.
store::Path sign_of_model(const store::Path& folder);

/// The files of a folder that a new result would change or remove, by their paths within it.
struct Replaced {
  std::vector<std::string> same_kind;  // the config and weights, of a model or else of an adapter
  std::vector<std::string> others;
};
/// `files` go beside the result's weights. One that is there already, byte for byte, is not listed.
Replaced replaced_files(const store::Path& folder, const store::Files& files, bool is_adapter,
                        bool keeps_base);

/// Moves a finished result's files in, the weights last. It removes what loaders would mix in from
/// an earlier result, unless `keeps_base` says that this may be the new adapter's base.
void move_into_place(const store::Path& aside, const store::Path& folder, bool keeps_base);

/// Writes everything aside first, so that a failure leaves an earlier result whole.
void publish(const store::Path& folder, store::Contents contents, bool keeps_base,
             const comm::Mesh& mesh = *comm::Mesh::solo());

}  // namespace burnish::models
