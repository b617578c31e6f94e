#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace burnish::hardware {

/// How a machine's GPUs and NICs are connected, in the terms of `nvidia-smi topo -m`.
struct Topology {
  struct Device {
    std::string name;   // such as GPU0 or NIC0
    std::string alias;  // a NIC's device name
    std::string cpus;   // CPU affinity, such as "0-15,32-47"; empty if unknown
    std::string numa;

    [[nodiscard]] bool is_gpu() const { return name.starts_with("GPU"); }
  };
  struct Link {
    std::string a;
    std::string b;
    std::string kind;
  };

  std::vector<Device> devices;
  std::vector<std::vector<std::string>> paths;  // for each pair, such as NV12, PIX or SYS

  /// Parses that command's output. `source` names it in errors.
  static Topology parse(std::string_view text, const std::string& source);

  /// Each pair that has a GPU in it, once.
  [[nodiscard]] std::vector<Link> links() const;
  [[nodiscard]] std::vector<size_t> gpus() const;
  /// The slowest GPU pair's expected bytes per second, each way. 0 if there is no pair.
  [[nodiscard]] double min_bandwidth() const;
  [[nodiscard]] std::string table() const;
};

/// The bonded NVLinks of a path: 0 if it goes over PCIe.
int nvlinks_in(const std::string& path);
/// Orders paths from the fastest to the slowest.
int distance_of(const std::string& path);

}  // namespace burnish::hardware
