#include <gtest/gtest.h>

#include <fstream>
#include <random>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/doctor/findings.h"
#include "burnish/hardware/nvml_api.h"
#include "burnish/train/monitor/step_monitor.h"
#include "scratch_folder.h"

namespace burnish {
namespace {

std::vector<std::string> codes_of(const doctor::Findings& findings) {
  std::vector<std::string> codes;
  for (const doctor::Finding& finding : findings) codes.push_back(finding.code);
  return codes;
}

TEST(Doctor, ReadsAContainerOnTwoSocketsAndFindsWhatSlowsIt) {
  const testing::ScratchFolder root;
  std::string cpus;
  for (int cpu = 0; cpu < 16; ++cpu) {
    cpus += formatted(
        "processor\t: {}\nmodel name\t: Made-up 9000\nphysical id\t: {}\ncore id\t\t: "
        "{}\nflags\t\t: sse avx2 fma\n\n",
        cpu, cpu / 8, cpu % 4);
  }
  for (const auto& [name, text] : std::map<std::string, std::string>{
           {"proc/cpuinfo", cpus},
           {"proc/meminfo",
            "MemTotal:   1000 kB\nMemAvailable: 100 kB\nSwapTotal: 9 kB\nSwapFree: 5 kB\n"},
           {"proc/self/cgroup", "0::/\n"},
           {"sys/fs/cgroup/cpu.max", "200000 100000"},
           {"sys/devices/system/node/node0/x", ""},
           {"sys/devices/system/node/node1/x", ""},
           {"sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]\n"}}) {
    std::filesystem::create_directories((root.path / name).parent_path());
    std::ofstream(root.path / name) << text;
  }
  hardware::HostInfo host = hardware::HostInfo::read(root.path / "not/yet", root.path);
  EXPECT_EQ(host.cpu, "Made-up 9000");
  EXPECT_EQ(std::tuple(host.cores, host.logical_cpus, host.swapped_bytes), std::tuple(8, 16, 4096));
  EXPECT_GT(host.free_disk_bytes.value_or(0), 0);
  host.free_disk_bytes = 1 << 30;
  doctor::Findings findings;
  diagnose(host, {16, "avx2", {"avx2", {}, {}, {{"rope", "it is off"}}}, 100, {.matmul_flops = 80}},
           0, findings);
  EXPECT_EQ(codes_of(findings),
            (std::vector<std::string>{"too_many_threads", "no_bf16", "numa", "no_huge_pages",
                                      "memory_in_use", "little_disk", "kernel_failed"}));
}

TEST(Doctor, KeepsTheWorstSampleUnderLoad) {
  hardware::GpuSample all{
      .watts = 20, .celsius = 35, .clock_mhz = 210, .utilization = 0, .pcie_generation = 1};
  all.keep_worst(
      {.watts = 440, .celsius = 70, .clock_mhz = 2700, .utilization = 100, .pcie_generation = 4});
  all.keep_worst({.watts = 400,
                  .celsius = 88,
                  .clock_mhz = 2000,
                  .utilization = 99,
                  .throttle_reasons = hardware::nvml::kSoftwareThermal});
  all.keep_worst(
      {.watts = 30, .celsius = 60, .clock_mhz = 210, .utilization = 0, .pcie_generation = 1});
  EXPECT_EQ(all.watts, 440);
  EXPECT_EQ(all.celsius, 88);
  EXPECT_EQ(all.clock_mhz, 2000);
  EXPECT_EQ(all.pcie_generation, 4);
  EXPECT_TRUE(all.is_loaded() && all.is_thermal_throttled());
}

TEST(Doctor, FindsASlowGpuAndSlowCollectives) {
  const std::vector<hardware::GpuInfo> gpus{{.index = 0, .name = "A", .matmul_flops = 600e12},
                                            {.index = 1, .name = "A", .matmul_flops = 450e12},
                                            {.index = 2, .name = "B", .matmul_flops = 100e12}};
  doctor::Findings findings;
  diagnose(gpus, findings);
  diagnose(hardware::CollectiveBandwidth{.all_reduce = 300e9}, 450e9, findings);
  diagnose(hardware::CollectiveBandwidth{.all_reduce = 10e9}, 450e9, findings);
  ASSERT_EQ(codes_of(findings), (std::vector<std::string>{"slow_gpu", "slow_collectives"}));
  EXPECT_EQ(findings[0].subject, "GPU1");
  EXPECT_NE(findings[0].cost.find("25%"), std::string::npos);
}

TEST(Topology, CorruptTextIsParsedOrRejected) {
  const std::string whole =
      "\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\x1b[0m\nGPU0\t X \tNV4\tPHB\t0-7\nGPU1\tNV4\t X "
      "\tSYS\t8-15\n"
      "NIC0\tPHB\tSYS\t X \n\n  NIC0: mlx5_0\n";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int read = 0;
  for (int attempt = 0; attempt < 3000; ++attempt) {
    std::string text = whole;
    for (int change = 0; change < attempt % 4; ++change)
      text.replace(random() % text.size(), random() % 6,
                   whole.substr(random() % whole.size(), random() % 6));
    try {
      const auto topology = hardware::Topology::parse(text, "text");
      doctor::Findings findings;
      diagnose(topology, findings);
      EXPECT_EQ(std::ranges::count(topology.table(), '\n'), std::ssize(topology.paths) + 1);
      ++read;
    } catch (const InputError& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("text"));
    }
  }
  EXPECT_GT(read, 750);
}

TEST(StepMonitor, WarnsOnceAboutAThrottledGpu) {
  const std::vector<bool> is_hot{false, true, false, true, true, true, true};
  size_t samples = 0;
  std::vector<std::pair<size_t, std::string>> warnings;
  train::StepMonitor monitor(
      *comm::Mesh::single_process(),
      [&](const std::string& text) { warnings.emplace_back(samples, text); },
      [&] {
        return hardware::GpuInfo{
            .index = 3,
            .sample = {
                .celsius = 91,
                .throttle_reasons = is_hot.at(samples++) ? hardware::nvml::kHardwareThermal : 0}};
      });
  for (int step = 0; step < 40; ++step) monitor.after_step(5, {}, {});
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_EQ(warnings[0].first, 5);
  EXPECT_NE(warnings[0].second.find("GPU3"), std::string::npos);
  EXPECT_NE(warnings[0].second.find("throttled for heat, at 91 °C"), std::string::npos);
}

TEST(StepMonitor, WarnsOnceAboutASlowRankButNotOneWithMoreWork) {
  const auto warnings = [](const std::function<std::vector<train::RankTiming>(int)>& timings,
                           int64_t stages = 1) {
    train::StragglerDetector stragglers;
    std::vector<std::string> all;
    for (int step = 0; step < 50; ++step)
      std::ranges::copy(stragglers.add(timings(step), stages), std::back_inserter(all));
    return all;
  };
  const train::RankTiming quick{.seconds = 2, .communication = 1, .work = 10};
  const train::RankTiming slow{.seconds = 2, .work = 10};
  const auto found = warnings([&](int) { return std::vector{quick, quick, slow, quick}; });
  ASSERT_EQ(found.size(), 1);
  EXPECT_TRUE(found[0].starts_with(
      "Rank 2 has been a straggler for 10 steps, and the others have spent 50%"));
  EXPECT_TRUE(warnings([&](int) {
                return std::vector{train::RankTiming{.seconds = 2, .work = 20}, quick};
              }).empty());
  EXPECT_TRUE(
      warnings([&](int step) { return std::vector{quick, step % 5 > 0 ? slow : quick}; }).empty());
  EXPECT_TRUE(warnings([&](int) { return std::vector{quick, quick, slow, slow}; }, 2).empty());
}

TEST(Units, ShowThreeDigits) {
  EXPECT_EQ(format_bytes(999.6e6), "1 GB");
  EXPECT_EQ(format_bytes(12'345), "12.3 kB");
  EXPECT_EQ(format_count(671.03e9), "671B");
  EXPECT_EQ(format_flops(2.25e15), "2250 TFLOP/s");
  EXPECT_EQ(format_duration(0.0352), "35.2 ms");
  EXPECT_EQ(format_duration(3.7 * 86400), "3.7 days");
}

}  // namespace
}  // namespace burnish
