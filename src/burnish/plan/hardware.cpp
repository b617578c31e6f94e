#include "burnish/plan/hardware.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/hardware/nvml.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::plan {
namespace {

/// As data sheets give it. Rates are dense, with sums in fp32, and links count one way.
struct Sheet {
  std::string_view name;
  double tflops;  // in bf16 or fp16
  double fp32_tflops;
  double fp8_tflops;
  double memory_gib;
  double memory_gbs;
  double nvlink_gbs;
  double pcie_gbs;
};

constexpr std::array<Sheet, 12> kSheets{{{"b200", 2250, 75, 4500, 179, 7700, 900, 63},
                                         {"h200", 989, 67, 1979, 140, 4800, 450, 63},
                                         {"h100", 989, 67, 1979, 79.6, 3350, 450, 63},
                                         {"h100-pcie", 756, 51, 1513, 79.6, 2000, 0, 63},
                                         {"h800", 989, 67, 1979, 79.6, 3350, 200, 63},
                                         {"a100", 312, 19.5, 0, 80, 2039, 300, 31.5},
                                         {"a100-40gb", 312, 19.5, 0, 40, 1555, 300, 31.5},
                                         {"l40s", 362, 91.6, 733, 45, 864, 0, 31.5},
                                         {"rtx5090", 210, 105, 419, 32, 1792, 0, 63},
                                         {"rtx4090", 165, 82.6, 330, 24, 1008, 0, 31.5},
                                         {"rtx3090", 71, 35.6, 0, 24, 936, 0, 31.5},
                                         {"titan-rtx", 130, 16.3, 0, 24, 672, 50, 15.8}}};

// The shares of a sheet's figures that real work reaches.
constexpr double kOfMemory = 0.85;
constexpr double kOfLink = 0.8;
constexpr double kThroughHost = 0.4;  // of PCIe, where each byte crosses it twice
constexpr double kAttentionOfMatmul = 0.5;
constexpr double kLaunchSeconds = 8e-6;
constexpr double kContextBytes = 1.5e9;  // for CUDA and NCCL themselves

/// The fastest cards meet their power limit long before their peak.
double share_of_peak(double tflops) { return tflops > 350 ? 0.68 : tflops > 250 ? 0.8 : 0.9; }

Sheet sheet_named(const Fields& fields, const std::string& key) {
  const auto plain = [](std::string name) {
    std::erase_if(name, [](unsigned char c) { return std::isalnum(c) == 0; });
    for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    return name;
  };
  std::vector<std::string> names;
  for (const Sheet& sheet : kSheets) {
    if (plain(names.emplace_back(sheet.name)) == plain(fields.get<std::string>(key))) return sheet;
  }
  fields.fail(key, formatted("names no card that is known. Use one of {}, or give its figures as "
                             "{{\"tflops\": 989, \"memory_gib\": 80, \"memory_gbs\": 3350}}",
                             joined(names)));
}

Sheet read_sheet(const Fields& options) {
  if (options.is_string("gpu")) return sheet_named(options, "gpu");
  const Fields own = options.object("gpu");
  Sheet sheet = own.has("like") ? sheet_named(own, "like") : Sheet{.name = "GPU", .pcie_gbs = 31.5};
  const auto read = [&](const char* key, double& value) {
    value = own.positive(key, value > 0 ? std::optional(value) : std::nullopt);
  };
  read("tflops", sheet.tflops);
  if (sheet.fp32_tflops == 0) sheet.fp32_tflops = sheet.tflops / 8;
  read("fp32_tflops", sheet.fp32_tflops);
  read("memory_gib", sheet.memory_gib);
  if (sheet.memory_gib * 0x1p30 <= kContextBytes)
    own.fail("memory_gib", "is no more than CUDA itself takes");
  read("memory_gbs", sheet.memory_gbs);
  read("pcie_gbs", sheet.pcie_gbs);
  sheet.fp8_tflops = own.non_negative("fp8_tflops", sheet.fp8_tflops);
  sheet.nvlink_gbs = own.non_negative("nvlink_gbs", sheet.nvlink_gbs);
  own.reject_unknown();
  return sheet;
}

/// `nvlink` and `pcie` are what those would give, in bytes a second.
void read_links(const Fields& options, double nvlink, double pcie, Hardware& hardware) {
  double near = nvlink > 0 ? nvlink : pcie;
  if (options.is_string("gpu_link")) {
    near = options.choice("gpu_link", {"nvlink", "pcie"}) == 0 ? nvlink : pcie;
    if (near == 0) options.fail("gpu_link", "is nvlink, which the card lacks. Give its GB/s");
  } else if (options.has("gpu_link")) {
    near = 1e9 * options.positive("gpu_link");
  }
  hardware.intra_node = {near, 5e-6};
  hardware.inter_node = {options.positive("network_gbit", 400) * 1e9 / 8 * kOfLink, 15e-6};
}

}  // namespace

Hardware Hardware::from_options(const Fields& options, at::ScalarType type) {
  const Sheet sheet = read_sheet(options);
  const double tflops = type == at::kFloat ? sheet.fp32_tflops : sheet.tflops;
  const double matmul = 1e12 * tflops * share_of_peak(tflops);
  Hardware hardware{.name = std::string(sheet.name),
                    .device = at::Device(at::kCUDA),
                    .throughput = {matmul, kAttentionOfMatmul * matmul,
                                   kOfMemory * 1e9 * sheet.memory_gbs, kLaunchSeconds},
                    // Of the GEMMs alone. effort.cpp counts the casts of their operands.
                    .fp8_speedup = std::max(0.8 * sheet.fp8_tflops / sheet.tflops, 1.0),
                    .memory_bytes = sheet.memory_gib * 0x1p30 - kContextBytes,
                    .ranks_per_node = options.size("gpus_per_node", 8),
                    .host_bandwidth = kOfLink * 1e9 * sheet.pcie_gbs};
  read_links(options, kOfLink * 1e9 * sheet.nvlink_gbs, kThroughHost * 1e9 * sheet.pcie_gbs,
             hardware);
  return hardware;
}

Hardware Hardware::measure(at::Device device, at::ScalarType type, int64_t local_ranks,
                           const Fields& options) {
  const ops::MemoryUsage memory = ops::memory_usage(device);
  Hardware hardware{.name = "this machine's " + device.str(),
                    .is_measured = true,
                    .device = device,
                    .throughput = doctor::measure_throughput(device, type),
                    .fp8_speedup = ops::has_fp8_gemm(device, type, {ops::Fp8::kE4m3}) ? 1.6 : 1,
                    .memory_bytes = static_cast<double>(memory.limit_bytes.value_or(0)),
                    .ranks_per_node = local_ranks,
                    .host_bandwidth = kOfLink * 31.5e9};
  const double least = device.is_cuda() ? doctor::Nvml().topology().min_bandwidth() : 0;
  read_links(options, least > 25e9 ? kOfLink * least : 0, kThroughHost * 31.5e9, hardware);
  if (!device.is_cpu()) return hardware;
  const auto ranks = static_cast<double>(local_ranks);
  doctor::Throughput& rates = hardware.throughput;
  // Through the loopback, the system copies each byte several times.
  if (!options.has("gpu_link")) hardware.intra_node = {rates.memory_bandwidth / ranks / 12, 1e-4};
  for (double* shared : {&rates.matmul_flops, &rates.attention_flops, &rates.memory_bandwidth,
                         &hardware.memory_bytes})
    *shared /= ranks;
  return hardware;
}

double Hardware::ring_seconds(double bytes, int64_t count, int64_t stride) const {
  if (count == 1 || bytes == 0) return 0;
  const double moved = bytes * static_cast<double>(count - 1) / static_cast<double>(count);
  const double hops = std::min(count - 1.0, 4 * std::log2(count));
  if (count * stride <= ranks_per_node)
    return moved / intra_node.bandwidth + hops * intra_node.latency;
  // The members on one node use their network cards side by side.
  const auto members = static_cast<double>(std::max<int64_t>(ranks_per_node / stride, 1));
  const double across = members * inter_node.bandwidth;
  return moved / (members > 1 ? std::min(across, intra_node.bandwidth) : across) +
         hops * inter_node.latency;
}

double Hardware::all_to_all_seconds(double bytes, int64_t count, int64_t stride) const {
  if (count * stride <= ranks_per_node) return ring_seconds(bytes, count, stride);
  const auto members = static_cast<double>(std::max<int64_t>(ranks_per_node / stride, 1));
  const double each = bytes / static_cast<double>(count);
  return std::max(each * (members - 1) / intra_node.bandwidth,
                  each * (count - members) / inter_node.bandwidth) +
         std::log2(count) * inter_node.latency;
}

double Hardware::send_seconds(double bytes, int64_t stride) const {
  const Link& wire = 2 * stride <= ranks_per_node ? intra_node : inter_node;
  return bytes / wire.bandwidth + wire.latency;
}

}  // namespace burnish::plan
