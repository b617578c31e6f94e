#pragma once

// A torch device named "pretend" that needs no hardware, so that the GPU path runs in every test
// run. Burnish's CUDA kernels run on it from their own source, and ATen's ops through the CPU. It
// refuses an op that mixes devices, and counts each time that the host would have to wait.

#include <cstdint>

#define BURNISH_EXPORT extern "C" __attribute__((visibility("default")))

/// With `as_gpu` false, it is a vendor's device with no kernels. Call it before anything else.
BURNISH_EXPORT void emulated_install(bool as_gpu);

/// Spoils a kernel: "norm" and "attention" give wrong values, as "wide heads" does for those of
/// over 128, and "rope" cannot start. With "cumsum", a row's last sum is rounded up, as a parallel
/// scan's may be. With "stream", no event is reached. An empty name mends all. The self-check then
/// runs afresh.
BURNISH_EXPORT void emulated_break(const char* name);

BURNISH_EXPORT void emulated_run_backwards(bool backwards);

/// How often something has happened:
///   "waits"     reads from the device, and copies to it that block
///   "drains"    waits for an event with no other event behind it, after which a GPU would idle
///   "flash"     calls of flash attention's forward pass
///   "queries"   of whether an event has been reached
///   "launch N"  kernels of Burnish's that were launched while device N was the current one
BURNISH_EXPORT int64_t emulated_count(const char* name);
