// A checkup for programs, and for people.

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/units.h"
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
          {"twins", report.twins},
          {"failed", report.failed}};
}

Json json_of(const Card& card) {
  const Reading& now = card.reading;
  return {{"index", card.index},
          {"name", card.name},
          {"bus", card.bus},
          {"memory_bytes", or_null(card.memory_bytes)},
          {"used_memory_bytes", or_null(card.used_bytes)},
          {"under_load", now.is_loaded()},
          {"watts", or_null(now.watts)},
          {"watt_limit", or_null(card.watt_limit)},
          {"default_watt_limit", or_null(card.default_watt_limit)},
          {"degrees", or_null(now.degrees)},
          {"slowdown_degrees", or_null(card.slowdown_degrees)},
          {"megahertz", or_null(now.megahertz)},
          {"max_megahertz", or_null(card.most_megahertz)},
          {"pcie_generation", or_null(now.generation)},
          {"max_pcie_generation", or_null(card.most_generation)},
          {"pcie_width", or_null(now.width)},
          {"max_pcie_width", or_null(card.most_width)},
          {"matmul_flops", or_null(card.matmul)},
          {"memory_bytes_per_second", or_null(card.memory_bandwidth)}};
}

void add_host(const Host& host, const Engine& engine, Json& all) {
  all["cpu"] = {{"name", host.cpu},
                {"instruction_sets", host.instruction_sets},
                {"cores", host.cores},
                {"logical_cpus", host.logical_cpus},
                {"quota", or_null(host.quota.cpus)},
                {"threads", engine.threads},
                {"numa_nodes", host.numa_nodes},
                {"peak_flops", engine.peak},
                {"matmul_flops", engine.rates.matmul}};
  all["memory"] = {{"bytes", host.memory_bytes},
                   {"available_bytes", host.available_bytes},
                   {"swapped_bytes", host.swapped_bytes},
                   {"quota_bytes", or_null(host.quota.memory_bytes)},
                   {"bytes_per_second", engine.rates.memory}};
  all["disk"] = {{"folder", host.folder.string()}, {"free_bytes", or_null(host.free_disk_bytes)}};
  all["kernels"]["cpu"] = json_of(engine.kernels);
}

std::string text_of(const ops::KernelReport& report) {
  std::string text = formatted("{}; {} passed their check", report.kernels, report.fused.size());
  if (!report.twins.empty()) text += "; plain twins for " + joined(report.twins);
  return text;
}

template <class T>
std::string shown(const std::optional<T>& value) {
  return value ? formatted("{:.0f}", static_cast<double>(*value)) : "?";
}

std::string text_of(const Card& card) {
  const std::string name = formatted("GPU{}", card.index);
  if (!card.fault.empty()) return labelled(name, card.fault);
  const Reading& now = card.reading;
  std::string text =
      labelled(name, formatted("{}, {}, at {}", card.name,
                               card.memory_bytes ? bytes_text(*card.memory_bytes) : "shared memory",
                               card.bus));
  text +=
      labelled("", formatted("{}: {} of {} W, {} °C, {} of {} MHz, PCIe {} x{} of {} x{}",
                             now.is_loaded() ? "under load" : "not under load", shown(now.watts),
                             shown(card.watt_limit), shown(now.degrees), shown(now.megahertz),
                             shown(card.most_megahertz), shown(now.generation), shown(now.width),
                             shown(card.most_generation), shown(card.most_width)));
  if (!card.matmul || !card.memory_bandwidth) return text;
  return text +
         labelled("", formatted("measured: {} in bf16, and {}/s from memory",
                                flops_text(*card.matmul), bytes_text(*card.memory_bandwidth)));
}

std::string text_of(const Host& host, const Engine& engine) {
  std::string text = labelled(
      "CPU", formatted("{}; {} cores, {} logical; {} NUMA node{}",
                       host.cpu.empty() ? "unnamed" : host.cpu, host.cores, host.logical_cpus,
                       std::max(host.numa_nodes, 1), host.numa_nodes > 1 ? "s" : ""));
  if (!host.instruction_sets.empty()) text += labelled("", joined(host.instruction_sets));
  text += labelled(
      "", formatted("{} threads{}", engine.threads,
                    host.quota.cpus ? formatted(", under a quota of {:g} CPUs", *host.quota.cpus)
                                    : ", with no quota"));
  text += labelled("", formatted("measured: a peak of {}, and {} in bf16 matrix products",
                                 flops_text(engine.peak), flops_text(engine.rates.matmul)));
  const bool is_limited = host.quota.memory_bytes.value_or(INT64_MAX) < host.memory_bytes;
  text += labelled(
      "memory",
      formatted(
          "{}, {} free{}; measured: {}/s", bytes_text(host.memory_bytes),
          bytes_text(host.available_bytes),
          is_limited ? ", under a quota of " + bytes_text(host.quota.memory_bytes.value_or(0)) : "",
          bytes_text(engine.rates.memory)));
  if (host.free_disk_bytes) {
    text += labelled("disk", formatted("{} free at {}", bytes_text(*host.free_disk_bytes),
                                       host.folder.string()));
  }
  return text;
}

}  // namespace

Json Checkup::json() const {
  Json all = Json::object();
  if (host && engine) {
    add_host(*host, *engine, all);
    for (const auto& [device, report] : device_kernels) all["kernels"][device] = json_of(report);
    all["torch"] = torch;
    all["driver"] = driver.empty() ? Json() : Json(driver);
    all["gpus"] = Json::array();
    for (const Card& card : cards) all["gpus"].push_back(json_of(card));
  }
  for (const char* list : {"devices", "links", "findings"}) all[list] = Json::array();
  for (const auto& [name, alias, cpus, numa] : topology.places) {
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
  for (const auto& [level, code, subject, what, cost, mend] : findings) {
    all["findings"].push_back({{"level", kLevels.at(level)},
                               {"code", code},
                               {"subject", subject},
                               {"what", what},
                               {"cost", cost},
                               {"mend", mend}});
  }
  return all;
}

std::string Checkup::text() const {
  std::string text;
  if (host && engine) {
    text += text_of(*host, *engine) + labelled("torch", torch);
    text += labelled("kernels", "cpu: " + text_of(engine->kernels));
    for (const auto& [device, report] : device_kernels)
      text += labelled("", formatted("{}: {}", device, text_of(report)));
    text += cards.empty() ? labelled("GPUs", "none found: " + no_gpus) : labelled("driver", driver);
    for (const Card& card : cards) text += text_of(card);
  }
  if (!topology.places.empty()) text += "links\n" + topology.table();
  if (collectives) {
    text += labelled(
        "ranks",
        formatted("measured over {}: all-reduce {}/s, all-gather {}/s, all-to-all {}/s, latency {}",
                  collectives->ranks, bytes_text(collectives->all_reduce),
                  bytes_text(collectives->all_gather), bytes_text(collectives->all_to_all),
                  time_text(collectives->latency)));
  }
  if (findings.empty()) return text + "\nNothing is amiss.\n";
  for (const auto& [level, code, subject, what, cost, mend] : findings) {
    text += '\n';
    text += labelled(kLevels.at(level), formatted("{}: {}.", subject, what));
    text += labelled("  cost", cost);
    text += labelled("  mend", mend);
  }
  return text;
}

}  // namespace burnish::doctor
