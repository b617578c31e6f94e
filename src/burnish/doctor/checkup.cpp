#include "burnish/doctor/checkup.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "burnish/core/error.h"
#include "burnish/kernels/cpu/threads.h"
#include "burnish/kernels/cuda/kernels.h"

namespace burnish::doctor {
namespace {

CpuBackend measure_cpu_backend() {
  limit_threads();
  const kernels::cpu::Kernels& best = *kernels::cpu::available().front();
  const kernels::cpu::Kernels* chosen = ops::cpu_kernels();
  return {kernels::cpu::thread_count(), best.table.name,
          ops::kernel_report(at::kCPU, at::kBFloat16),
          kernels::cpu::matmul_peak(chosen != nullptr ? *chosen : best, kernels::Dtype::kBf16),
          hardware::measure_throughput(at::kCPU, at::kBFloat16, 1)};
}

/// A torch device, with its GpuInfo if NVML knows it.
struct TestedDevice {
  at::Device device;
  hardware::GpuInfo* gpu = nullptr;
};

/// Runs `work`, and turns its failure into a finding.
void run_check(const TestedDevice& tested, Findings& findings, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    findings.push_back({Finding::kProblem, "test_failed", tested.device.str(),
                        formatted("a test on it failed: {}", text.substr(0, text.find('\n'))),
                        "A run would fail too.",
                        "Stop whatever else uses it, and check that this torch was built for it."});
  }
}

void sample_under_load(const hardware::Nvml& nvml, const std::vector<TestedDevice>& all,
                       const CheckupOptions& options, Findings& findings) {
  using Clock = std::chrono::steady_clock;
  std::atomic<bool> should_continue = true;
  std::vector<std::future<void>> loads;
  loads.reserve(all.size());
  for (const TestedDevice& tested : all) {
    loads.push_back(std::async(std::launch::async, [&] {
      hardware::keep_busy(tested.device, at::kBFloat16, [&] { return should_continue.load(); });
    }));
  }
  const auto until = Clock::now() + std::chrono::duration<double>(options.load_seconds);
  while (!all.empty() && Clock::now() < until && !(options.should_stop && options.should_stop())) {
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    for (const TestedDevice& tested : all) {
      if (tested.gpu != nullptr) tested.gpu->sample.keep_worst(nvml.sample(tested.gpu->index));
    }
  }
  should_continue = false;
  for (size_t i = 0; i < all.size(); ++i) run_check(all[i], findings, [&] { loads[i].get(); });
}

void test_devices(const hardware::Nvml& nvml, const CheckupOptions& options, Checkup& checkup) {
  std::vector<TestedDevice> idle;
  for (const at::Device device : options.devices) {
    TestedDevice tested{device};
    const size_t before = checkup.findings.size();
    if (const auto index = nvml.index_of(device)) tested.gpu = &checkup.gpus.at(*index);
    // A GPU that runs another job is already under load, and must not be disturbed.
    if (tested.gpu != nullptr && tested.gpu->sample.is_loaded()) continue;
    run_check(tested, checkup.findings, [&] {
      const auto& kernels = checkup.device_kernels[device.str()] =
          ops::kernel_report(device, at::kBFloat16);
      diagnose(device.str(), kernels, checkup.findings);
    });
    if (checkup.findings.size() == before || checkup.findings.back().code != "test_failed")
      idle.push_back(tested);
  }
  if (options.load_seconds == 0) return;
  sample_under_load(nvml, idle, options, checkup.findings);
  for (const TestedDevice& tested : idle) {
    if (tested.gpu == nullptr) continue;
    run_check(tested, checkup.findings, [&] {
      const hardware::Throughput throughput =
          hardware::measure_throughput(tested.device, at::kBFloat16, 0.5);
      tested.gpu->matmul_flops = throughput.matmul_flops;
      tested.gpu->memory_bandwidth = throughput.memory_bandwidth;
    });
  }
}

void diagnose_software(const hardware::Nvml& nvml, const CheckupOptions& options,
                       Findings& findings) {
  if (nvml.is_broken()) {
    findings.push_back({Finding::kProblem, "driver_broken", "driver", nvml.unavailable_reason(),
                        "No GPU can be used, so runs fall back to the CPU.",
                        "After an update of the driver, restart the machine. In a container, check "
                        "that it was started with --gpus."});
  }
  if (nvml.count() > 0 && options.devices.empty() && options.wants_gpus) {
    findings.push_back({Finding::kProblem, "torch_sees_no_gpu", "torch",
                        "it can use none of the GPUs",
                        "Runs fall back to the CPU, which is hundreds of times slower.",
                        "Check CUDA_VISIBLE_DEVICES. Install a torch for the CUDA version that "
                        "nvidia-smi shows, or an earlier one, and then install Burnish again."});
  }
  if (!options.devices.empty() && options.devices[0].is_cuda() &&
      kernels::cuda::table() == nullptr) {
    findings.push_back(
        {Finding::kWarning, "no_cuda_kernels", "Burnish", "it was built without nvcc",
         "Reference implementations replace the fused kernels, and take more time and memory.",
         "Put nvcc on the PATH, and install Burnish again."});
  }
}

void sort_by_severity(Findings& findings) {
  std::ranges::stable_sort(findings, {}, &Finding::level);
}

}  // namespace

Checkup Checkup::of_this_machine(const CheckupOptions& options) {
  const hardware::Nvml nvml;
  const hardware::HostInfo host = hardware::HostInfo::read(options.folder);
  const CpuBackend backend = measure_cpu_backend();
  Checkup checkup{.host = host, .cpu_backend = backend, .no_gpus = nvml.unavailable_reason()};
  if (nvml.count() > 0) checkup.driver = nvml.driver();
  for (int index = 0; index < nvml.count(); ++index) checkup.gpus.push_back(nvml.info(index));
  checkup.topology = nvml.topology();
  Findings& findings = checkup.findings;
  test_devices(nvml, options, checkup);
  diagnose_software(nvml, options, findings);
  for (const hardware::GpuInfo& gpu : checkup.gpus) diagnose(gpu, findings);
  diagnose(checkup.gpus, findings);
  diagnose(checkup.topology, findings);
  diagnose(host, backend, std::max(checkup.gpus.size(), options.devices.size()), findings);
  sort_by_severity(findings);
  return checkup;
}

Checkup Checkup::of_topology(std::string_view text, const std::string& source) {
  Checkup checkup{.topology = hardware::Topology::parse(text, source)};
  diagnose(checkup.topology, checkup.findings);
  sort_by_severity(checkup.findings);
  return checkup;
}

void Checkup::add(const hardware::CollectiveBandwidth& measured, bool on_these_gpus) {
  collectives = measured;
  diagnose(measured, on_these_gpus ? topology.min_bandwidth() : 0, findings);
  sort_by_severity(findings);
}

}  // namespace burnish::doctor
