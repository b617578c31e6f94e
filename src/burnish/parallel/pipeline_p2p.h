#pragma once

#include <vector>

#include "burnish/parallel/pipeline_schedule.h"

namespace burnish::parallel {

struct PipelineAction {
  enum Kind : uint8_t { kRecvInput, kCompute, kSendOutput };
  Kind kind;
  PipelineTask task;
};

/// A stage's 1F1B schedule, with the points at which it posts each send and receive.
///
/// On a GPU, a send or receive is a kernel that spins until the peer posts its half. Meanwhile the
/// host may synchronize the whole device, as loading a kernel or freeing memory does, and then
/// posts nothing more. So all stages post in one global order, taken from a simulated run, in which
/// no cycle of waits can form even if every send and receive blocks.
std::vector<PipelineAction> pipeline_actions(const comm::ParallelDims& dims, int64_t stage,
                                             int64_t micro_batches, bool training);

}  // namespace burnish::parallel
