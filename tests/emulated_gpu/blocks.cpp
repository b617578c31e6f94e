// Each thread of a block is a fiber with a stack of its own. ucontext only starts the fibers: its
// switch makes a system call, so _longjmp does the switching.

#include "blocks.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <vector>

#include "memory.h"

namespace burnish::emulated {

dim3 threadIdx;
dim3 blockIdx;
dim3 gridDim;

namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMaxThreads = 1024;

enum class State : unsigned char { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  std::vector<char> stack;
  jmp_buf place;
  State state;
  float offered;
  float received;
  int gap;
};

std::array<Fiber, kMaxThreads> fibers;
jmp_buf scheduler;
const std::function<void()>* body = nullptr;
bool reversed = false;

void check_or_abort(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "Block %u of a kernel: %s\n", blockIdx.x, message);
  std::abort();
}

unsigned in_order(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

void pause_at(State state) {
  Fiber& fiber = fibers.at(threadIdx.x);
  fiber.state = state;
  if (_setjmp(fiber.place) == 0) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    (*body)();
    pause_at(State::kDone);
  }
}

void start(Fiber& fiber) {
  fiber.stack.resize(size_t{32} << 10);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_size = fiber.stack.size()};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler) != 0) return;
  Fiber& fiber = fibers.at(threadIdx.x);
  if (fiber.stack.empty()) start(fiber);
  _longjmp(fiber.place, 1);
}

size_t count_in(std::span<const Fiber> threads, State state) {
  return std::ranges::count(threads, state, &Fiber::state);
}

/// Runs a warp up to a barrier or its end.
void run_warp(unsigned first) {
  const auto warp = std::span(fibers).subspan(first, kWarp);
  for (;;) {
    for (unsigned lane = 0; lane < kWarp; ++lane) resume(first + in_order(lane, kWarp));
    const size_t shuffling = count_in(warp, State::kAtShuffle);
    if (shuffling == 0) return;
    check_or_abort(shuffling == kWarp, "only part of a warp reached a shuffle");
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      warp[lane].received = warp[lane ^ warp[lane].gap].offered;
    }
  }
}

void run_block(unsigned threads) {
  for (;;) {
    const unsigned warps = threads / kWarp;
    for (unsigned warp = 0; warp < warps; ++warp) run_warp(in_order(warp, warps) * kWarp);
    const size_t waiting = count_in(std::span(fibers).first(threads), State::kAtBarrier);
    if (waiting == 0) return;
    check_or_abort(waiting == threads, "only part of the block reached a barrier");
  }
}

}  // namespace

bool run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  if (grid.x == 0 || block.x == 0 || block.x > kMaxThreads || block.x % kWarp != 0) return false;
  const OnDevice on_device;
  body = &kernel;
  gridDim = grid;
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx.x = in_order(i, grid.x);
    run_block(block.x);
  }
  return true;
}

void barrier() { pause_at(State::kAtBarrier); }

float shuffle_xor(unsigned mask, float value, int gap) {
  check_or_abort(mask == 0xffffffff && gap >= 0 && gap < int{kWarp},
                 "a shuffle must span one whole warp");
  Fiber& fiber = fibers.at(threadIdx.x);
  fiber.offered = value;
  fiber.gap = gap;
  pause_at(State::kAtShuffle);
  return fiber.received;
}

void run_backwards(bool backwards) { reversed = backwards; }

}  // namespace burnish::emulated
