// Feeds each reader mutated copies of valid files, which it must accept or reject with InputError.
// A crash or a hang leaves the input in the folder that the test prints. docs/contributing.md says
// how to run for longer.

#include "fuzz.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <fstream>
#include <iostream>
#include <set>

#include "burnish/core/error.h"
#include "scratch_folder.h"

namespace {

/// A coverage map of the engine's basic blocks, by hashed address, and the number of blocks
/// covered.
std::array<bool, size_t{1} << 22> coverage;
int64_t blocks_covered = 0;

}  // namespace

/// With BURNISH_SANITIZE, the compiler has each of the engine's basic blocks call this.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::no_sanitize("address", "undefined")]] void __sanitizer_cov_trace_pc() {
  bool* marks = reinterpret_cast<bool*>(&coverage);  // std::array's operators would be calls
  bool& mark =
      marks[reinterpret_cast<uintptr_t>(__builtin_return_address(0)) / 4 % sizeof coverage];
  if (!mark) ++blocks_covered;
  mark = true;
}

namespace burnish::testing {
namespace {

constexpr int64_t kQuickCases = 400;
constexpr unsigned kHangSeconds = 120;

class Fuzzer {
 public:
  Fuzzer(const FuzzTarget& target, uint64_t seed)
      : target_(target), mutator_(seed, target.sources) {
    std::cout << "Fuzzing " << target.name << " in " << folder_.path.string() << '\n' << std::flush;
    for (const store::Files& files : target.seeds()) {
      mutator_.record_fields(corpus_.emplace_back(unpacked(files)));
      EXPECT_EQ(rejection(repacked(corpus_.back())), "") << "Seed " << corpus_.size();
    }
  }

  void try_one() {
    store::Files mutated = corpus_[mutator_.below(corpus_.size())];
    mutator_.mutate(mutated);
    store::Files files = repacked(mutated);
    if (mutator_.below(10) == 0) {
      const auto file = static_cast<int64_t>(mutator_.below(files.size()));
      mutator_.mutate_bytes(std::next(files.begin(), file)->second);
    }
    const int64_t before = blocks_covered;
    const bool is_accepted = rejection(files).empty();
    ++(is_accepted ? accepted : rejected);
    if (is_accepted && blocks_covered > before) corpus_.push_back(std::move(mutated));
  }

  int64_t accepted = 0;
  int64_t rejected = 0;

 private:
  /// The error message, or empty if the files are accepted.
  std::string rejection(const store::Files& files) {
    const store::Path input = folder_.path / "input";
    std::filesystem::remove_all(input);
    std::filesystem::create_directory(input);
    for (const auto& [name, bytes] : files) std::ofstream(input / name, std::ios::binary) << bytes;
    std::string message;
    alarm(kHangSeconds);
    try {
      target_.read(input);
    } catch (const InputError& error) {
      message = error.what();
    } catch (const std::exception& error) {
      message = error.what();
      report(message, input);
    }
    alarm(0);
    return message;
  }

  /// Keeps the files, once for each kind of message.
  void report(const std::string& message, const store::Path& input) {
    std::string kind = message.substr(0, 60);
    std::erase_if(kind, [](unsigned char c) { return std::isalpha(c) == 0; });
    if (!reported_.insert(kind).second) return;
    const std::string kept = formatted("{}-{}", folder_.path.string(), reported_.size());
    std::filesystem::rename(input, kept);
    ADD_FAILURE() << kept << " is not rejected as bad input: " << message.substr(0, 300);
  }

  const FuzzTarget& target_;
  Mutator mutator_;
  ScratchFolder folder_;
  std::vector<store::Files> corpus_;
  std::set<std::string> reported_;
};

class Fuzz : public ::testing::TestWithParam<FuzzTarget> {};

TEST_P(Fuzz, AcceptsOrRejectsMutatedFiles) {
  using Clock = std::chrono::steady_clock;
  const char* seconds = std::getenv("BURNISH_FUZZ_SECONDS");
  const auto end = Clock::now() + std::chrono::seconds(seconds != nullptr ? std::stoi(seconds) : 0);
  Fuzzer fuzzer(GetParam(), GTEST_FLAG_GET(random_seed));
  for (int64_t done = 0; done < kQuickCases || Clock::now() < end; ++done) fuzzer.try_one();
  std::cout << fuzzer.accepted << " accepted, " << fuzzer.rejected << " rejected\n";
  // Otherwise the mutations never pass the first check, or never have an effect.
  EXPECT_GT(fuzzer.accepted, 0);
  EXPECT_GT(fuzzer.rejected, 0);
}

INSTANTIATE_TEST_SUITE_P(Readers, Fuzz, ::testing::ValuesIn(fuzz_targets()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace burnish::testing
