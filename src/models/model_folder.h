#pragma once

#include <string>

#include "burnish/store/joint_writer.h"

/// What makes a folder a model or an adapter, and how one result replaces another there.
namespace burnish::models {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";

/// A file that shows a model or adapter in the folder, or an empty path if there is none.
store::Path sign_of_model(const store::Path& folder);

/// Writes everything aside first, so that a failure leaves an earlier result whole. Then it moves
/// the files in, the weights last, and removes what loaders would mix in from the earlier result,
/// unless `keeps_base` says that this may be the new adapter's base.
void publish(const store::Path& folder, store::Contents contents, bool keeps_base,
             const comm::Mesh& mesh = *comm::Mesh::solo());

}  // namespace burnish::models
