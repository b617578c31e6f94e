#include <gtest/gtest.h>

#include <fstream>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/store/safetensors.h"
#include "file_text.h"
#include "scratch_folder.h"

namespace burnish::store {
namespace {

using testing::text_of;

TensorSource source(const std::string& name, const Tensor& tensor) {
  return {name, tensor.scalar_type(), tensor.sizes().vec(),
          [tensor](int64_t first, int64_t count) { return tensor.narrow(0, first, count); }};
}

TEST(Safetensors, ReadBackInChunks) {
  const testing::ScratchFolder folder;
  const Tensor big = ops::empty({700, 1501}, at::kBFloat16).normal_().t();
  write_safetensors(folder.path / "w.safetensors", {source("a", big[0]), source("b", big)});
  const Tensor read = ops::zeros(big.sizes(), big.options());
  int chunks = 0;
  open_weights(folder.path, "w").at("b").read([&](int64_t first, const Tensor& rows) {
    read.narrow(0, first, rows.size(0)).copy_(rows);
    ++chunks;
  });
  EXPECT_GT(chunks, 1);
  EXPECT_TRUE(read.equal(big));
}

TEST(Safetensors, CorruptFilesAreRejectedOrReadWithinBounds) {
  const testing::ScratchFolder folder;
  const Path file = folder.path / "w.safetensors";
  write_safetensors(
      file, {source("a", ops::zeros({3, 5}, at::kFloat)), source("b", ops::zeros({9}, at::kHalf))});
  const std::string intact = text_of(file);
  for (size_t size = 0; size < intact.size(); ++size) {
    std::ofstream(file, std::ios::binary) << intact.substr(0, size);
    EXPECT_THROW(open_safetensors(file), InputError) << "cut to " << size;
  }
  int rejected = 0;
  for (uint64_t seed = 0; seed < 1500; ++seed) {
    std::string corrupt = intact;
    const std::string_view letters = "0123456789-e.,[]{}\"\xff";
    corrupt[Hash().add(seed).value() % intact.size()] = letters[seed % letters.size()];
    std::ofstream(file, std::ios::binary) << corrupt;
    StoredTensors tensors;
    try {
      tensors = open_safetensors(file);
    } catch (const InputError&) {
      ++rejected;
    }
    for (const auto& entry : tensors) {
      if (!entry.second.is_floating_point()) continue;
      EXPECT_NO_THROW(entry.second.read([](int64_t, const Tensor&) {}));
    }
  }
  EXPECT_GT(rejected, 500);
}

TEST(AtomicFiles, LeaveTheOldFileAndNoTraceUnlessCommitted) {
  const testing::ScratchFolder folder;
  write_files(folder.path, {{"f", "old"}});
  AtomicFile(folder.path / "f").write("new");
  EXPECT_EQ(text_of(folder.path / "f"), "old");
  EXPECT_FALSE(std::filesystem::exists(partial_path(folder.path / "f")));
}

}  // namespace
}  // namespace burnish::store
