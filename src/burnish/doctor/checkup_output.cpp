// Formats a checkup as JSON and as text.

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/doctor/checkup.h"

namespace burnish::doctor {
namespace {

constexpr std::array kLevels{"problem", "warning", "note"};

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json json_of(const ops::KernelReport& report) {
  return {{"set", report.kernels},
          {"passed", report.fused},
          {"fallbacks", report.fallbacks},
          {"failed", report.failed}};
}

Json json_of(const hardware::GpuInfo& gpu) {
  const hardware::GpuSample& now = gpu.sample;
  return {{"index", gpu.index},
          {"name", gpu.name},
          {"bus", gpu.pci_bus_id},
          {"memory_bytes", or_null(gpu.memory_bytes)},
          {"used_memory_bytes", or_null(gpu.used_bytes)},
          {"under_load", now.is_loaded()},
          {"watts", or_null(now.watts)},
          {"watt_limit", or_null(gpu.power_limit)},
          {"default_watt_limit", or_null(gpu.default_power_limit)},
          {"degrees", or_null(now.celsius)},
          {"slowdown_degrees", or_null(gpu.slowdown_celsius)},
          {"megahertz", or_null(now.clock_mhz)},
          {"max_megahertz", or_null(gpu.max_clock_mhz)},
          {"pcie_generation", or_null(now.pcie_generation)},
          {"max_pcie_generation", or_null(gpu.max_pcie_generation)},
          {"pcie_width", or_null(now.pcie_width)},
          {"max_pcie_width", or_null(gpu.max_pcie_width)},
          {"matmul_flops", or_null(gpu.matmul_flops)},
          {"memory_bytes_per_second", or_null(gpu.memory_bandwidth)}};
}

void add_host(const hardware::HostInfo& host, const CpuBackend& backend, Json& all) {
  all["cpu"] = {{"name", host.cpu},
                {"instruction_sets", host.instruction_sets},
                {"cores", host.cores},
                {"logical_cpus", host.logical_cpus},
                {"quota", or_null(host.quota.cpus)},
                {"threads", backend.threads},
                {"numa_nodes", host.numa_nodes},
                {"peak_flops", backend.peak_flops},
                {"matmul_flops", backend.throughput.matmul_flops}};
  all["memory"] = {{"bytes", host.memory_bytes},
                   {"available_bytes", host.available_bytes},
                   {"swapped_bytes", host.swapped_bytes},
                   {"quota_bytes", or_null(host.quota.memory_bytes)},
                   {"bytes_per_second", backend.throughput.memory_bandwidth}};
  all["disk"] = {{"folder", host.folder.string()}, {"free_bytes", or_null(host.free_disk_bytes)}};
  all["kernels"]["cpu"] = json_of(backend.kernels);
}

std::string text_of(const ops::KernelReport& report) {
  std::string text =
      formatted("{}; {} passed their self-check", report.kernels, report.fused.size());
  if (!report.fallbacks.empty())
    text += "; reference implementations for " + joined(report.fallbacks);
  return text;
}

template <class T>
std::string format_optional(const std::optional<T>& value) {
  return value ? formatted("{:.0f}", static_cast<double>(*value)) : "?";
}

std::string text_of(const hardware::GpuInfo& gpu) {
  const std::string name = gpu.label();
  if (!gpu.error.empty()) return labeled_line(name, gpu.error);
  const hardware::GpuSample& now = gpu.sample;
  std::string text = labeled_line(
      name, formatted("{}, {}, at {}", gpu.name,
                      gpu.memory_bytes ? format_bytes(*gpu.memory_bytes) : "shared memory",
                      gpu.pci_bus_id));
  text += labeled_line(
      "", formatted("{}: {} of {} W, {} °C, {} of {} MHz, PCIe {} x{} of {} x{}",
                    now.is_loaded() ? "under load" : "not under load", format_optional(now.watts),
                    format_optional(gpu.power_limit), format_optional(now.celsius),
                    format_optional(now.clock_mhz), format_optional(gpu.max_clock_mhz),
                    format_optional(now.pcie_generation), format_optional(now.pcie_width),
                    format_optional(gpu.max_pcie_generation), format_optional(gpu.max_pcie_width)));
  if (!gpu.matmul_flops || !gpu.memory_bandwidth) return text;
  return text + labeled_line("", formatted("measured: {} in bf16, and {}/s from memory",
                                           format_flops(*gpu.matmul_flops),
                                           format_bytes(*gpu.memory_bandwidth)));
}

std::string text_of(const hardware::HostInfo& host, const CpuBackend& backend) {
  std::string text = labeled_line(
      "CPU", formatted("{}; {} cores, {} logical; {} NUMA node{}",
                       host.cpu.empty() ? "unnamed" : host.cpu, host.cores, host.logical_cpus,
                       std::max(host.numa_nodes, 1), host.numa_nodes > 1 ? "s" : ""));
  if (!host.instruction_sets.empty()) text += labeled_line("", joined(host.instruction_sets));
  text += labeled_line(
      "", formatted("{} threads{}", backend.threads,
                    host.quota.cpus ? formatted(", under a quota of {:g} CPUs", *host.quota.cpus)
                                    : ", with no quota"));
  text += labeled_line("", formatted("measured: a peak of {}, and {} in bf16 GEMMs",
                                     format_flops(backend.peak_flops),
                                     format_flops(backend.throughput.matmul_flops)));
  const bool is_limited = host.quota.memory_bytes.value_or(INT64_MAX) < host.memory_bytes;
  text += labeled_line("memory",
                       formatted("{}, {} free{}; measured: {}/s", format_bytes(host.memory_bytes),
                                 format_bytes(host.available_bytes),
                                 is_limited ? ", under a quota of " +
                                                  format_bytes(host.quota.memory_bytes.value_or(0))
                                            : "",
                                 format_bytes(backend.throughput.memory_bandwidth)));
  if (host.free_disk_bytes) {
    text += labeled_line("disk", formatted("{} free at {}", format_bytes(*host.free_disk_bytes),
                                           host.folder.string()));
  }
  return text;
}

}  // namespace

Json Checkup::json() const {
  Json all = Json::object();
  if (host && cpu_backend) {
    add_host(*host, *cpu_backend, all);
    for (const auto& [device, report] : device_kernels) all["kernels"][device] = json_of(report);
    all["torch"] = torch;
    all["driver"] = driver.empty() ? Json() : Json(driver);
    all["gpus"] = Json::array();
    for (const hardware::GpuInfo& gpu : gpus) all["gpus"].push_back(json_of(gpu));
  }
  for (const char* list : {"devices", "links", "findings"}) all[list] = Json::array();
  for (const auto& [name, alias, cpus, numa] : topology.devices) {
    all["devices"].push_back(
        {{"name", name}, {"alias", alias}, {"cpu_affinity", cpus}, {"numa_affinity", numa}});
  }
  for (const auto& [a, b, kind] : topology.links())
    all["links"].push_back({{"a", a}, {"b", b}, {"kind", kind}});
  if (collectives) {
    all["collectives"] = {{"ranks", collectives->ranks},
                          {"all_reduce_bytes_per_second", collectives->all_reduce},
                          {"all_gather_bytes_per_second", collectives->all_gather},
                          {"all_to_all_bytes_per_second", collectives->all_to_all},
                          {"latency_seconds", collectives->latency}};
  }
  for (const auto& [level, code, subject, what, cost, fix] : findings) {
    all["findings"].push_back({{"level", kLevels.at(level)},
                               {"code", code},
                               {"subject", subject},
                               {"what", what},
                               {"cost", cost},
                               {"fix", fix}});
  }
  return all;
}

std::string Checkup::text() const {
  std::string text;
  if (host && cpu_backend) {
    text += text_of(*host, *cpu_backend) + labeled_line("torch", torch);
    text += labeled_line("kernels", "cpu: " + text_of(cpu_backend->kernels));
    for (const auto& [device, report] : device_kernels)
      text += labeled_line("", formatted("{}: {}", device, text_of(report)));
    text += gpus.empty() ? labeled_line("GPUs", "none found: " + no_gpus)
                         : labeled_line("driver", driver);
    for (const hardware::GpuInfo& gpu : gpus) text += text_of(gpu);
  }
  if (!topology.devices.empty()) text += "links\n" + topology.table();
  if (collectives) {
    text += labeled_line(
        "ranks",
        formatted("measured over {}: all-reduce {}/s, all-gather {}/s, all-to-all {}/s, latency {}",
                  collectives->ranks, format_bytes(collectives->all_reduce),
                  format_bytes(collectives->all_gather), format_bytes(collectives->all_to_all),
                  format_duration(collectives->latency)));
  }
  if (findings.empty()) return text + "\nNo problems found.\n";
  for (const auto& [level, code, subject, what, cost, fix] : findings) {
    text += '\n';
    text += labeled_line(kLevels.at(level), formatted("{}: {}.", subject, what));
    text += labeled_line("  cost", cost);
    text += labeled_line("  fix", fix);
  }
  return text;
}

}  // namespace burnish::doctor
