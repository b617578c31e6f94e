#pragma once

#include <vector>

#include "burnish/parallel/pipeline_schedule.h"

namespace burnish::parallel {

struct PipelineAction {
  enum Kind : uint8_t { kRecvInput, kCompute, kSendOutput };
  Kind kind;
  PipelineTask task;
};

/// A stage's `schedule`, with the points at which it posts each receive and send.
///
/// On a GPU, either is a kernel that spins until the peer posts its half. The host may meanwhile
/// wait for the whole device, as loading a kernel or freeing memory does, and then posts nothing
/// more. So all stages post in one order, that of a simulated run, in which no cycle of waits can
/// form even if every send and receive blocks.
std::vector<PipelineAction> pipeline_actions(const comm::ParallelDims& layout, int64_t stage,
                                             int64_t batches, bool trains);

}  // namespace burnish::parallel
