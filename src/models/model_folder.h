#pragma once

#include <functional>
#include <string>

#include "burnish/store/files.h"

/// What makes a folder a model or an adapter, and how one result replaces another there.
namespace burnish::models {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";

/// A file that shows a model or adapter in the folder, or an empty path if there is none.
store::Path sign_of_model(const store::Path& folder);

struct FolderContents {
  store::Files files;
  std::string weights_name;
  std::function<void(const store::Path&)> write_weights;
  bool keeps_base = false;  // a model that is already there may be this adapter's base
};

/// Writes everything aside first, so that a failure leaves an earlier result whole. Then it moves
/// the files in, the weights last, and removes what loaders would mix in from the earlier result.
void publish(const store::Path& folder, const FolderContents& contents);

}  // namespace burnish::models
