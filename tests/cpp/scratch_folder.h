#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace burnish::testing {

/// A new, empty folder that is removed afterwards.
struct ScratchFolder {
  ScratchFolder() {
    std::string name = ::testing::TempDir() + "burnish-XXXXXX";
    path = mkdtemp(name.data());
  }
  ~ScratchFolder() { std::filesystem::remove_all(path); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  std::filesystem::path path;
};

}  // namespace burnish::testing
