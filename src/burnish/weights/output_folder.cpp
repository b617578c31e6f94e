#include "burnish/weights/output_folder.h"

#include <fstream>
#include <future>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/models/io/model_folder.h"
#include "burnish/models/model.h"

namespace burnish::weights {

namespace fs = std::filesystem;

OutputFolder::OutputFolder(const store::Path& folder, std::span<const store::Path> inputs,
                           bool overwrite) {
  lock_.emplace(folder);
  folder_ = fs::weakly_canonical(fs::absolute(folder));
  if (!folder_.has_filename()) folder_ = folder_.parent_path();
  staging_ = store::partial_path(folder_ / "result");
  for (const store::Path& file : inputs) {
    for (const store::Path& path : {fs::absolute(file), fs::weakly_canonical(file)}) {
      const store::Path inner =
          (fs::weakly_canonical(path.parent_path()) / path.filename()).lexically_relative(folder_);
      require(*inner.begin() == ".." && !fs::equivalent(path.parent_path(), folder_),
              "{} holds {}, which is an input. Choose another output folder.", folder.string(),
              inner.string());
    }
  }
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename().string();
    require(name != models::kAdapterConfig && !name.starts_with(models::kCheckpointPrefix),
            "{} has {}, so it is the result of training. Choose another output folder.",
            folder.string(), name);
    require(
        overwrite || entry.path() == staging_ || name == store::FolderLock::kFile,
        "{} is not empty: it has {}. Choose another output folder, or set overwrite_output_dir.",
        folder.string(), name);
  }
}

const store::Path& OutputFolder::begin(int64_t bytes) {
  if (!lock_) lock_.emplace(folder_);
  begun_ = true;
  fs::remove_all(staging_);
  fs::create_directories(staging_);
  const uintmax_t free = fs::space(staging_).available;
  require(std::cmp_less_equal(bytes, free),
          "The result takes {}, but the disk of {} has {} free. Free some space, or "
          "choose another folder.",
          format_bytes(static_cast<double>(bytes)), folder_.string(),
          format_bytes(static_cast<double>(free)));
  return staging_;
}

const store::Path& OutputFolder::write(const store::FolderContents& contents,
                                       const Progress& progress) {
  int64_t total = 0;
  for (const auto& [name, tensors] : contents.tensor_files) {
    for (const store::TensorSource& tensor : tensors) total += tensor.bytes();
  }
  store::write_files(begin(total), contents.files);
  int64_t done = 0;
  for (const auto& [name, tensors] : contents.tensor_files) {
    store::AtomicFile file(staging_ / name);
    std::future<void> writing;  // Overlaps writing one chunk with computing the next.
    for (const store::FileChunk& chunk : store::safetensors_chunks(tensors)) {
      progress(std::min(static_cast<double>(done) / static_cast<double>(total), 1.0));
      const Tensor data = chunk.make();
      if (writing.valid()) writing.get();
      writing = std::async(std::launch::async, [&file, data] {
        file.write(store::as_bytes(data));
        file.start_flush();
      });
      done += chunk.bytes;
    }
    if (writing.valid()) writing.get();
    file.commit();
  }
  return staging_;
}

std::vector<store::Path> OutputFolder::replaced() const {
  store::Files files;
  for (const auto& entry : fs::recursive_directory_iterator(staging_)) {
    if (!entry.is_regular_file()) continue;
    std::string& bytes = files[entry.path().lexically_relative(staging_).string()];
    if (entry.path().extension() == ".safetensors" || entry.path().extension() == ".gguf") continue;
    std::ifstream stream(entry.path(), std::ios::binary);
    bytes.assign(std::istreambuf_iterator<char>(stream), {});
  }
  const auto [same_kind, others] = models::replaced_files(folder_, files, false, false);
  std::vector<store::Path> paths;
  for (const auto* names : {&same_kind, &others}) {
    for (const std::string& name : *names) paths.push_back(folder_ / name);
  }
  return paths;
}

void OutputFolder::commit() {
  models::move_into_place(staging_, folder_, false);
  begun_ = false;
  lock_.reset();
}

void OutputFolder::discard() {
  std::error_code ignored;
  if (std::exchange(begun_, false)) fs::remove_all(staging_, ignored);
  lock_.reset();
}

}  // namespace burnish::weights
