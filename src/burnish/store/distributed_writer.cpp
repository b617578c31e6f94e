#include "burnish/store/distributed_writer.h"

#include <future>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"

namespace burnish::store {
namespace {

int64_t free_gathered(const TensorSource& source) {
  int64_t bytes = 0;
  for (const auto& gathered : source.gathered)
    bytes += static_cast<int64_t>(std::exchange(gathered->value, {}).nbytes());
  return bytes;
}

}  // namespace

DistributedWriter::DistributedWriter(FolderContents contents, const comm::Mesh& mesh,
                                     comm::Group writers)
    : mesh_(mesh),
      writers_(std::move(writers)),
      contents_(std::move(contents)),
      local_(local_contents()) {}

FolderContents DistributedWriter::local_contents() {
  if (mesh_.is_single_process()) return contents_;
  FolderContents local{.files = mesh_.is_rank_zero() ? contents_.files : Files()};
  std::vector<int64_t> loads(mesh_.world.size());
  int64_t index = 0;
  for (const auto& [name, tensors] : contents_.tensor_files) {
    const int64_t writer = std::ranges::min_element(loads) - loads.begin();
    for (const TensorSource& source : tensors) {
      transfers_.push_back({writer, loads[writer], &source});
      loads[writer] += source.bytes();
      if (writer == mesh_.world.rank())
        wait_for_gather(local.tensor_files[name].emplace_back(source), index++);
    }
  }
  // Each writer receives its tensors in file order, and all writers advance at the same rate.
  std::ranges::stable_sort(transfers_, {}, &Transfer::after_bytes);
  return local;
}

void DistributedWriter::wait_for_gather(TensorSource& source, int64_t index) {
  source.rows = [this, index, original = source](int64_t first, int64_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return received_ > index || sender_stopped_; });
    if (received_ <= index) throw RunError("A tensor did not arrive from the other ranks.");
    lock.unlock();
    Tensor rows = original.rows(first, count);
    if (first + count < original.shape[0]) return rows;
    lock.lock();
    held_bytes_ -= free_gathered(original);
    changed_.notify_all();
    return rows;
  };
}

void DistributedWriter::release_sources(int64_t spare_bytes) {
  if (mesh_.is_single_process()) return local_.release_sources(spare_bytes);
  const auto locked = [&](const auto& mutate) {
    const std::scoped_lock lock(mutex_);
    mutate();
    changed_.notify_all();
  };
  try {
    for (const auto& [writer, after_bytes, source] : std::exchange(transfers_, {})) {
      const bool is_local = writer == mesh_.world.rank();
      if (is_local) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return held_bytes_ <= spare_bytes || writer_stopped_; });
      }
      for (const auto& gathered : source->gathered) gathered->value = gathered->gather(writer);
      if (!is_local) continue;
      locked([&, &tensor = *source] {
        for (const auto& gathered : tensor.gathered)
          held_bytes_ += static_cast<int64_t>(gathered->value.nbytes());
        if (writer_stopped_) held_bytes_ -= free_gathered(tensor);
        ++received_;
      });
    }
  } catch (...) {
    locked([&] { sender_stopped_ = true; });
    throw;
  }
}

std::map<std::string, Checksum> DistributedWriter::write(const Path& folder) {
  const auto clear = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  };
  if (mesh_.is_single_process()) {
    clear();
    return local_.write(folder);
  }
  const auto stop = [&] {
    const std::scoped_lock lock(mutex_);
    writer_stopped_ = true;
    changed_.notify_all();
  };
  Json local = Json::object();
  std::exception_ptr failure;
  try {
    writers_.run_on_rank_zero("clearing a folder", clear);
    for (const auto& [name, sum] : local_.write(folder)) local[name] = {sum.bytes, sum.crc32};
  } catch (...) {
    failure = std::current_exception();
  }
  stop();
  // If sending failed, this rank is out of sync, and the others will not reach the collective
  // below.
  if (const std::scoped_lock lock(mutex_); failure && sender_stopped_)
    std::rethrow_exception(failure);
  std::map<std::string, Checksum> sums;
  for (const std::string& text : writers_.run_on_all_ranks("writing a folder", [&] {
         if (failure) std::rethrow_exception(failure);
         return local.dump();
       })) {
    const Json rank_sums = Json::parse(text);
    for (const auto& [name, sum] : rank_sums.items()) sums[name] = {sum.at(0), sum.at(1)};
  }
  return sums;
}

void DistributedWriter::write_now(const Path& folder) {
  auto writing =
      std::async(mesh_.is_single_process() ? std::launch::deferred : std::launch::async, [&] {
        if (!mesh_.is_single_process()) comm::mark_background_thread();
        write(folder);
      });
  if (!mesh_.is_single_process()) release_sources(0);
  writing.get();
}

}  // namespace burnish::store
