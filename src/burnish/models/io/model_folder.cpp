#include "burnish/models/io/model_folder.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "burnish/store/folder_lock.h"

namespace burnish::models {
namespace {

namespace fs = std::filesystem;

/// Configs and safetensors weights, shards included.
std::set<std::string> model_files_in(const store::Path& folder) {
  std::set<std::string> names;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    const bool stem = name.starts_with("model.") || name.starts_with("model-") ||
                      name.starts_with("adapter_model.");
    const bool weights =
        name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    if ((stem && weights) || name == kAdapterConfig || name == kModelConfig) names.insert(name);
  }
  return names;
}

std::set<std::string> stale_files(const store::Path& folder,
                                  const std::set<std::string>& new_files) {
  std::set<std::string> names = model_files_in(folder);
  names.insert("burnish_eval.json");  // from an earlier export
  if (new_files.contains("tokenizer_config.json")) {
    // transformers lets these override the tokenizer's config, and other tools read the rest.
    names.insert({"chat_template.jinja", "chat_template.json", "special_tokens_map.json",
                  "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"});
    std::error_code ignored;
    for (const auto& entry :
         fs::directory_iterator(folder / "additional_chat_templates", ignored)) {
      if (entry.path().extension() == ".jinja")
        names.insert(entry.path().lexically_relative(folder).string());
    }
  }
  std::erase_if(names, [&](const std::string& name) { return new_files.contains(name); });
  return names;
}

bool has_bytes(const store::Path& file, const std::string& bytes) {
  std::error_code error;
  if (fs::file_size(file, error) != bytes.size()) return false;
  std::ifstream stream(file, std::ios::binary);
  return std::equal(bytes.begin(), bytes.end(), std::istreambuf_iterator<char>(stream));
}

}  // namespace

ReplacedFiles replaced_files(const store::Path& folder, const store::Files& files, bool is_adapter,
                             bool keeps_base) {
  ReplacedFiles replaced;
  std::set<std::string> new_files;
  for (const std::string& name : model_files_in(folder)) {
    if (name.starts_with("adapter_") != is_adapter) continue;
    replaced.same_kind.push_back(name);
    new_files.insert(name);
  }
  const auto exists_in_folder = [&](const std::string& name) {
    std::error_code ignored;
    return fs::exists(fs::symlink_status(folder / name, ignored));
  };
  for (const auto& [name, bytes] : files) {
    if (new_files.insert(name).second && exists_in_folder(name) && !has_bytes(folder / name, bytes))
      replaced.others.push_back(name);
  }
  if (!keeps_base)
    std::ranges::copy_if(stale_files(folder, new_files), std::back_inserter(replaced.others),
                         exists_in_folder);
  return replaced;
}

store::Path find_model_file(const store::Path& folder) {
  if (const auto names = model_files_in(folder); !names.empty()) return folder / *names.rbegin();
  return fs::exists(folder / "pytorch_model.bin") ? folder / "pytorch_model.bin" : store::Path();
}

void move_into_place(const store::Path& staging, const store::Path& folder, bool keeps_base) {
  std::set<std::string> new_files;
  for (const auto& entry : fs::recursive_directory_iterator(staging)) {
    if (entry.is_regular_file())
      new_files.insert(entry.path().lexically_relative(staging).string());
  }
  // Shards are moved one by one, and the index must never list a mix of old and new ones.
  const std::string index = "model.safetensors.index.json";
  if (new_files.contains(index)) fs::remove(folder / index);
  for (const bool weights : {false, true}) {
    for (const std::string& name : new_files) {
      if (name != index && name.ends_with(".safetensors") == weights)
        store::move_file(staging / name, folder / name);
    }
  }
  if (new_files.contains(index)) store::move_file(staging / index, folder / index);
  if (!keeps_base) {
    for (const std::string& name : stale_files(folder, new_files)) fs::remove(folder / name);
  }
  fs::remove_all(staging);
}

void save_atomically(const store::Path& folder, store::FolderContents contents, bool keeps_base,
                     const comm::Mesh& mesh) {
  std::optional<store::FolderLock> lock;
  mesh.world.run_on_rank_zero("saving the model", [&] { lock.emplace(folder); });
  const store::Path staging = store::partial_path(folder / "result");
  store::DistributedWriter writer(std::move(contents), mesh, mesh.results);
  try {
    writer.write_now(staging);
  } catch (...) {
    std::error_code ignored;
    if (mesh.is_rank_zero()) fs::remove_all(staging, ignored);
    throw;
  }
  mesh.world.run_on_rank_zero("putting the model in place",
                              [&] { move_into_place(staging, folder, keeps_base); });
}

}  // namespace burnish::models
