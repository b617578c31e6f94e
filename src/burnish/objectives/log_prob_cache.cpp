// The file has three tensors. "log_probs" is F32. "entries" is F64 [n, 3]: a key's high and low
// halves, and its number of values. "check" is F64 [3]: the version, and the halves of a hash of
// the other two.

#include "burnish/objectives/log_prob_cache.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/store/safetensors.h"

namespace burnish::objectives {
namespace {

constexpr double kCacheVersion = 1;

double high(uint64_t value) { return static_cast<double>(value >> 32); }
double low(uint64_t value) { return static_cast<double>(value & 0xffffffff); }

Tensor check_of(const Tensor& entries, const Tensor& values) {
  const uint64_t hash = Hash()
                            .add_bytes(entries.const_data_ptr(), entries.nbytes())
                            .add_bytes(values.const_data_ptr(), values.nbytes())
                            .value();
  return ops::to_tensor(std::vector{kCacheVersion, high(hash), low(hash)}, at::kCPU);
}

}  // namespace

void LogProbCache::write(const store::Path& file) const {
  std::vector<double> index;
  std::vector<float> all;
  for (const auto& [key, values] : entries_) {
    // Non-finite values are not stored. The step that needs them fails, and names its rows.
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) continue;
    index.insert(index.end(), {high(key), low(key), static_cast<double>(values.size())});
    all.insert(all.end(), values.begin(), values.end());
  }
  const Tensor entries = ops::to_tensor(index, at::kCPU).view({-1, 3});
  const Tensor values = ops::to_tensor(all, at::kCPU);
  std::filesystem::create_directories(file.parent_path());
  store::write_safetensors(
      file, {store::source_of("check", check_of(entries, values)),
             store::source_of("entries", entries), store::source_of("log_probs", values)});
}

void LogProbCache::read(const store::Path& file) {
  Tensors parts;
  try {
    const store::StoredTensors stored = store::open_safetensors(file);
    for (const auto& [name, dtype] :
         {std::pair{"check", "F64"}, {"entries", "F64"}, {"log_probs", "F32"}}) {
      const auto found = stored.find(name);
      if (found == stored.end() || found->second.dtype != dtype || found->second.shape.empty())
        return;
      parts.push_back(found->second.read_rows(0, found->second.shape[0]));
    }
  } catch (const InputError&) {
    return;  // everything in it can be recomputed
  }
  if (!parts[0].equal(check_of(parts[1], parts[2]))) return;
  std::span rest(parts[2].const_data_ptr<float>(), parts[2].numel());
  const double* entry = parts[1].const_data_ptr<double>();
  for (int64_t left = parts[1].numel() / 3; left > 0; --left, entry += 3) {
    const bool fits = entry[2] >= 0 && entry[2] <= static_cast<double>(rest.size());
    if (!fits) return;
    const auto count = static_cast<size_t>(entry[2]);
    add(static_cast<uint64_t>(entry[0]) << 32 | static_cast<uint64_t>(entry[1]), rest.first(count));
    rest = rest.subspan(count);
  }
}

}  // namespace burnish::objectives
