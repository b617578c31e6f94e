#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "burnish/store/checksum.h"
#include "fuzz.h"

namespace burnish::testing {
namespace {

constexpr std::string_view kInner = " inner";
constexpr std::string_view kSectionsEnd = "BURNISH\n";
constexpr size_t kSectionsTail = 16;
constexpr const char* kManifest = "burnish_state.json";

template <class T>
T number_at(const std::string& bytes, size_t offset) {
  T number{};
  std::memcpy(&number, &bytes.at(offset), sizeof number);
  return number;
}

template <class T>
std::string bytes_for(T number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
  return {bytes.begin(), bytes.end()};
}

uint32_t crc_of(const std::string& bytes) { return store::Checksum().add(bytes).crc32; }

std::string with_index(const std::string& body, std::string text) {
  if (Json index = Json::parse(text, nullptr, false); index.is_object()) {
    index["crc32"] = crc_of(body);
    text = index.dump();
  }
  return body + text + bytes_for(static_cast<uint32_t>(text.size())) + bytes_for(crc_of(text)) +
         std::string(kSectionsEnd);
}

void update_manifest(store::Files& files) {
  Json state = Json::parse(files.at(kManifest), nullptr, false);
  if (!state.is_object()) return;
  for (const auto& [name, bytes] : files) {
    if (state["files"].contains(name)) state["files"][name] = bytes.size();
    if (state["crc32"].contains(name)) state["crc32"][name] = crc_of(bytes);
  }
  if (state.erase("state_crc32") > 0) state["state_crc32"] = crc_of(state.dump());
  files[kManifest] = state.dump();
}

}  // namespace

store::Files files_in(const store::Path& folder) {
  store::Files files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.is_regular_file()) files[entry.path().filename()] = text_of(entry.path());
  }
  return files;
}

store::Files unpacked(const store::Files& files) {
  store::Files parts = files;
  for (const auto& [name, bytes] : files) {
    const std::string inner = name + std::string(kInner);
    if (name.ends_with(".safetensors")) {
      const auto length = number_at<uint64_t>(bytes, 0);
      parts[inner] = bytes.substr(sizeof length, length);
      parts[name] = bytes.substr(sizeof length + length);
    } else if (bytes.ends_with(kSectionsEnd)) {
      const auto length = number_at<uint32_t>(bytes, bytes.size() - kSectionsTail);
      parts[name] = bytes.substr(0, bytes.size() - kSectionsTail - length);
      parts[inner] = bytes.substr(parts[name].size(), length);
    }
  }
  return parts;
}

store::Files repacked(store::Files files) {
  for (auto& [name, bytes] : files) {
    const auto inner = files.extract(name + std::string(kInner));
    if (inner.empty()) continue;
    if (name.ends_with(".safetensors")) {
      bytes.insert(0, bytes_for(uint64_t{inner.mapped().size()}) + inner.mapped());
    } else {
      bytes = with_index(bytes, inner.mapped());
    }
  }
  if (files.contains(kManifest)) update_manifest(files);
  return files;
}

}  // namespace burnish::testing
