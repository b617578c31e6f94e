#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/doctor/findings.h"

namespace burnish::doctor {
namespace {

void diagnose_cpu(const hardware::HostInfo& host, const CpuBackend& backend, Findings& findings) {
  if (const auto& cpus = host.quota.cpus; cpus && backend.threads > std::ceil(*cpus)) {
    findings.push_back({Finding::kProblem, "too_many_threads", "CPU",
                        formatted("{} threads share a quota of {:g} CPUs", backend.threads, *cpus),
                        "Threads wait for each other while they are paused, which can make a step "
                        "many times slower.",
                        "Unset OMP_NUM_THREADS, or raise the container's CPU limit."});
  } else if (cpus && *cpus < host.cores) {
    findings.push_back(
        {Finding::kNote, "cpu_quota", "CPU",
         formatted("the container may use {:g} of the {} cores", *cpus, host.cores),
         formatted("Work on the CPU gets {:.0f}% of the machine.", 100 * *cpus / host.cores),
         "Raise the container's CPU limit, as with docker's --cpus."});
  }
  if (backend.kernels.kernels != backend.best_kernels) {
    findings.push_back({Finding::kWarning, "slower_kernels", "CPU",
                        formatted("the {} kernels are in use, though it can run {}",
                                  backend.kernels.kernels, backend.best_kernels),
                        "Steps may take twice as long, or more.", "Unset BURNISH_KERNELS."});
  }
  if (backend.throughput.matmul_flops < 0.4 * backend.peak_flops) {
    findings.push_back({Finding::kWarning, "slow_matmul", "CPU",
                        formatted("GEMMs reach {:.0f}% of its peak",
                                  100 * backend.throughput.matmul_flops / backend.peak_flops),
                        "About three quarters is usual, and most of a step is GEMMs.",
                        "Stop other programs, and check that all memory channels are filled."});
  }
}

void diagnose_cpu_training(const hardware::HostInfo& host, Findings& findings) {
  if (host.has("avx2") && !host.has("avx512_bf16")) {
    findings.push_back({Finding::kNote, "no_bf16", "CPU", "it has no bf16 instructions",
                        "bf16 saves memory but no time. With them, GEMMs run twice as fast.",
                        "For speed, use a CPU with AVX-512 BF16 (Zen 4, Sapphire Rapids or later), "
                        "or a GPU."});
  }
  if (host.numa_nodes > 1) {
    findings.push_back({Finding::kNote, "numa", "memory",
                        formatted("it is split over {} NUMA nodes", host.numa_nodes),
                        "A thread reads another node's memory at about half the speed.",
                        formatted("Start a rank on each node: `torchrun --nproc-per-node {} "
                                  "--no-python sh -c 'numactl -N $LOCAL_RANK -l burnish ...'`.",
                                  host.numa_nodes)});
  }
  if (host.huge_pages == "never") {
    findings.push_back({Finding::kNote, "no_huge_pages", "memory", "transparent huge pages are off",
                        "Steps spend more time on page faults and TLB misses.",
                        "As root, write madvise to /sys/kernel/mm/transparent_hugepage/enabled."});
  }
}

void diagnose_space(const hardware::HostInfo& host, size_t gpus, Findings& findings) {
  if (host.available_bytes > 0 && host.available_bytes < host.memory_bytes / 4) {
    findings.push_back({Finding::kWarning, "memory_in_use", "memory",
                        formatted("only {} of {} is free", format_bytes(host.available_bytes),
                                  format_bytes(host.memory_bytes)),
                        "A run that plans for all of it may swap, or be killed.",
                        "Stop other programs, or give the run a max_memory."});
  }
  if (const auto& free = host.free_disk_bytes; free && *free < 20'000'000'000) {
    findings.push_back({Finding::kWarning, "little_disk", "disk",
                        formatted("{} has {} free", host.folder.string(), format_bytes(*free)),
                        "A checkpoint of full training takes 12 GB for each billion parameters.",
                        "Free some space, or set save_total_limit and checkpoint_quantization."});
  }
  if (const auto& shared = host.shared_memory_bytes;
      gpus > 1 && shared && *shared < 1'000'000'000) {
    findings.push_back({Finding::kWarning, "little_shared_memory", "memory",
                        formatted("/dev/shm holds {}", format_bytes(*shared)),
                        "NCCL passes data through it, and fails when it is full.",
                        "Start the container with --shm-size 8g, or with --ipc host."});
  }
}

}  // namespace

void diagnose(const hardware::HostInfo& host, const CpuBackend& backend, size_t gpus,
              Findings& findings) {
  diagnose_cpu(host, backend, findings);
  if (gpus == 0) diagnose_cpu_training(host, findings);
  diagnose_space(host, gpus, findings);
  diagnose("CPU", backend.kernels, findings);
}

void diagnose(const std::string& device, const ops::KernelReport& kernels, Findings& findings) {
  for (const auto& [op, why] : kernels.failed) {
    findings.push_back(
        {Finding::kProblem, "kernel_failed", device,
         formatted("the {} kernel failed its check: {}", op, why),
         "Its reference implementation runs instead, which is correct but several times slower.",
         "Build Burnish again against this torch. If it still fails, report it."});
  }
}

}  // namespace burnish::doctor
