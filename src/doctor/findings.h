#pragma once

#include <span>

#include "burnish/doctor/cards.h"
#include "burnish/doctor/host.h"
#include "burnish/doctor/probe.h"
#include "burnish/ops/backend.h"

/// Judges what was read and measured.
namespace burnish::doctor {

struct Finding {
  enum Level : uint8_t { kProblem, kWarning, kNote };
  Level level = kNote;
  std::string code;  // for programs
  std::string subject;
  std::string what;
  std::string cost;
  std::string mend;
};
using Findings = std::vector<Finding>;

/// What the engine makes of the CPU.
struct Engine {
  int threads = 0;
  std::string best_kernels;
  ops::KernelReport kernels;
  double peak = 0;  // operations a second, on values in registers
  Rates rates;
};

void judge(const Host& host, const Engine& engine, size_t gpus, Findings& findings);
void judge(const std::string& device, const ops::KernelReport& kernels, Findings& findings);
void judge(const Card& card, Findings& findings);
/// Compares cards of one model with each other.
void judge(std::span<const Card> cards, Findings& findings);
void judge(const Topology& topology, Findings& findings);
/// `expected` is in bytes a second, or 0.
void judge(const Collectives& collectives, double expected, Findings& findings);

/// Why the card is being slowed and what to do, or nothing if it is not.
std::optional<Finding> slowdown_of(const Card& card);

}  // namespace burnish::doctor
