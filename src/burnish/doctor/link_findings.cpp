#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/doctor/findings.h"

namespace burnish::doctor {
namespace {

using Link = hardware::Topology::Link;

std::string format_pairs(const std::vector<Link>& links) {
  constexpr size_t kNamed = 4;
  std::vector<std::string> names;
  for (const Link& link : std::span(links).first(std::min(kNamed, links.size())))
    names.push_back(formatted("{} and {} ({})", link.a, link.b, link.kind));
  if (links.size() > kNamed) names.push_back(formatted("and {} more", links.size() - kNamed));
  return joined(names);
}

/// Twelve or more links suggest an NVSwitch, behind which all GPUs should have the same number.
void diagnose_nvswitch(const hardware::Topology& topology, const std::vector<Link>& bonded,
                       Findings& findings) {
  std::map<std::string, int> best;
  int max_links = 0;
  for (const Link& link : bonded) {
    for (const std::string& end : {link.a, link.b})
      best[end] = std::max(best[end], hardware::nvlinks_in(link.kind));
    max_links = std::max(max_links, hardware::nvlinks_in(link.kind));
  }
  // NVLink bridges connect only some pairs of GPUs.
  if (max_links < 12 || best.size() < 3 || bonded.size() < best.size() * (best.size() - 1) / 2)
    return;
  std::vector<std::string> weak;
  for (const size_t gpu : topology.gpus()) {
    const std::string& name = topology.devices[gpu].name;
    if (best[name] < max_links) weak.push_back(formatted("{} has {}", name, best[name]));
  }
  if (weak.empty()) return;
  findings.push_back(
      {Finding::kWarning, "nvlink_down", "links",
       formatted("other GPUs have {} NVLinks, but {}", max_links, joined(weak)),
       "A collective runs at the speed of its slowest pair.",
       "Look for inactive links with `nvidia-smi nvlink -s`, and have them repaired."});
}

void diagnose_gpu_links(const hardware::Topology& topology, Findings& findings) {
  std::vector<Link> bonded;
  std::vector<Link> over_pcie;
  for (const Link& link : topology.links()) {
    if (link.a.starts_with("GPU") && link.b.starts_with("GPU"))
      (hardware::nvlinks_in(link.kind) > 0 ? bonded : over_pcie).push_back(link);
  }
  if (!over_pcie.empty()) {
    findings.push_back(
        {Finding::kNote, bonded.empty() ? "no_nvlink" : "partial_nvlink", "links",
         bonded.empty() ? "the GPUs have no NVLink"
                        : "NVLink does not connect " + format_pairs(over_pcie),
         "Data parallelism tolerates PCIe. ZeRO 2 and 3 and tensor parallelism communicate in "
         "every layer, and can spend more time on communication than on compute.",
         bonded.empty()
             ? "Use zero_stage 0 or 1 with large batches, or pipeline parallelism. `burnish "
               "plan` compares them."
             : "Keep tensor_parallel_size and zero_shard_size within the NVLink-connected GPUs, "
               "and list those consecutively in CUDA_VISIBLE_DEVICES."});
  }
  std::vector<Link> far = over_pcie;
  std::erase_if(far, [](const Link& link) { return link.kind != "SYS" && link.kind != "SOC"; });
  if (!far.empty()) {
    findings.push_back({Finding::kNote, "across_sockets", "links",
                        "traffic crosses CPU sockets between " + format_pairs(far),
                        "It gives about half of PCIe's bandwidth, and all such pairs share it.",
                        "For a job on some of the GPUs, choose those of one NUMA node."});
  }
  diagnose_nvswitch(topology, bonded, findings);
}

void diagnose_nics(const hardware::Topology& topology, Findings& findings) {
  std::vector<std::string> remote;
  for (const size_t gpu : topology.gpus()) {
    std::optional<int> nearest;
    for (size_t other = 0; other < topology.devices.size(); ++other) {
      const int distance = hardware::distance_of(topology.paths[gpu][other]);
      if (!topology.devices[other].is_gpu())
        nearest = std::min(distance, nearest.value_or(distance));
    }
    if (nearest > hardware::distance_of("PXB")) remote.push_back(topology.devices[gpu].name);
  }
  if (remote.empty()) return;
  findings.push_back({Finding::kNote, "far_network", "links",
                      "no NIC shares a PCIe switch with " + joined(remote),
                      "Their traffic to other machines goes through the CPU, and is slower.",
                      "Across machines, use data or pipeline parallelism, and keep the other axes "
                      "within each."});
}

}  // namespace

void diagnose(const hardware::Topology& topology, Findings& findings) {
  diagnose_gpu_links(topology, findings);
  diagnose_nics(topology, findings);
}

void diagnose(const hardware::CollectiveBandwidth& collectives, double expected,
              Findings& findings) {
  if (collectives.all_reduce >= 0.25 * expected) return;
  findings.push_back(
      {Finding::kWarning, "slow_collectives", "links",
       formatted("an all-reduce moves {}/s, on links that can carry {}/s",
                 format_bytes(collectives.all_reduce), format_bytes(expected)),
       formatted("An all-reduce of a billion fp32 gradients takes {}.",
                 format_duration(8e9 / collectives.all_reduce)),
       "Unset NCCL_P2P_DISABLE, and see with NCCL_DEBUG=INFO which path it takes. PCIe's ACS or an "
       "IOMMU can force traffic through the CPU."});
}

}  // namespace burnish::doctor
