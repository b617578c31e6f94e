#pragma once

#include <string>

#include "burnish/store/joint_writer.h"

/// What makes a folder a model or an adapter, and how one result replaces another there.
namespace burnish::models {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
/// How the name of a run's checkpoint begins.
constexpr std::string_view kCheckpointPrefix = "checkpoint-";

/// A file that shows a model or adapter in the folder, or an empty path if there is none.
store::Path sign_of_model(const store::Path& folder);

/// Moves a finished result's files in, the weights last. It removes what loaders would mix in from
/// an earlier result, unless `keeps_base` says that this may be the new adapter's base.
void move_into_place(const store::Path& aside, const store::Path& folder, bool keeps_base);

/// Writes everything aside first, so that a failure leaves an earlier result whole.
void publish(const store::Path& folder, store::Contents contents, bool keeps_base,
             const comm::Mesh& mesh = *comm::Mesh::solo());

}  // namespace burnish::models
