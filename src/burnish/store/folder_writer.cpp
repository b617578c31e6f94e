#include "burnish/store/folder_writer.h"

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"

namespace burnish::store {

void FolderContents::add_tensors(const std::string& stem, std::vector<TensorSource> tensors,
                                 bool may_shard) {
  // Larger dtypes first, so that every tensor is aligned for readers that mmap the file.
  std::ranges::stable_sort(tensors, std::greater{}, [](const TensorSource& tensor) {
    return c10::elementSize(tensor.dtype);
  });
  std::vector<std::vector<TensorSource>> shards(1);
  int64_t in_shard = 0;
  int64_t total = 0;
  for (const TensorSource& tensor : tensors) total += tensor.bytes();
  for (TensorSource& tensor : tensors) {
    const bool is_full = tensor.bytes() > shard_bytes - in_shard ||
                         (num_writers > 1 && in_shard >= total / num_writers);
    if (may_shard && in_shard > 0 && is_full) {
      shards.emplace_back();
      in_shard = 0;
    }
    in_shard += tensor.bytes();
    shards.back().push_back(std::move(tensor));
  }
  if (shards.size() == 1) {
    tensor_files[stem + ".safetensors"] = std::move(shards[0]);
    return;
  }
  nlohmann::json index{{"metadata", {{"total_size", total}}},
                       {"weight_map", nlohmann::json::object()}};
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const auto name = formatted("{}-{:05}-of-{:05}.safetensors", stem, shard + 1, shards.size());
    for (const TensorSource& tensor : shards[shard]) index["weight_map"][tensor.name] = name;
    tensor_files[name] = std::move(shards[shard]);
  }
  files[stem + ".safetensors.index.json"] = index.dump(2) + "\n";
}

FolderWriter::FolderWriter(FolderContents contents) : contents_(std::move(contents)) {
  for (const auto& [name, tensors] : contents_.tensor_files) {
    for (FileChunk& chunk : safetensors_chunks(tensors))
      slots_.push_back({std::move(chunk), &name});
  }
  first_copied_ = slots_.size();
}

std::map<std::string, Checksum> FolderWriter::write(const Path& folder) {
  std::map<std::string, Checksum> sums;
  try {
    sums = write_tensor_files(folder);
  } catch (...) {
    stop_reading();
    throw;
  }
  write_files(folder, contents_.files);
  for (const auto& [name, bytes] : contents_.files) sums[name].add(bytes);
  return sums;
}

void FolderWriter::stop_reading() {
  const std::scoped_lock lock(mutex_);
  written_ = begun_ = slots_.size();
  changed_.notify_all();
}

std::map<std::string, Checksum> FolderWriter::write_tensor_files(const Path& folder) {
  std::filesystem::create_directories(folder);
  std::map<std::string, Checksum> sums;
  std::map<std::string, AtomicFile> files;
  for (Slot& slot : slots_) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !copying_ || begun_ != first_copied_; });
    ++begun_;
    Tensor chunk = std::move(slot.copy);
    lock.unlock();
    if (!chunk.defined()) chunk = slot.chunk.make();
    sums[*slot.file].add(as_bytes(chunk));
    files.try_emplace(*slot.file, folder / *slot.file).first->second.write(as_bytes(chunk));
    lock.lock();
    ++written_;
    changed_.notify_all();
  }
  // fsync is the slow part, and no longer needs the tensors.
  for (auto& [name, file] : files) file.commit();
  return sums;
}

void FolderWriter::release_sources(int64_t spare_bytes) {
  std::unique_lock lock(mutex_);
  while (first_copied_ > begun_ && slots_[first_copied_ - 1].chunk.bytes <= spare_bytes) {
    Slot& slot = slots_[--first_copied_];
    spare_bytes -= slot.chunk.bytes;
    copying_ = true;
    lock.unlock();
    try {
      slot.copy = slot.chunk.make().clone();
    } catch (const std::exception&) {
      spare_bytes = -1;  // The writer retries this chunk, and reports the error.
    }
    lock.lock();
    if (spare_bytes < 0) ++first_copied_;
    copying_ = false;
    changed_.notify_all();
  }
  changed_.wait(lock, [&] { return written_ >= first_copied_; });
}

}  // namespace burnish::store
