#pragma once

#include "burnish/comm/mesh.h"
#include "burnish/objectives/objective.h"
#include "burnish/store/files.h"

/// Checks that the ranks of a job agree, before it trains.
namespace burnish::train {

/// Rejects ranks whose data or settings differ, which would otherwise train wrongly in silence.
void require_same_signature(const comm::Mesh& mesh, const objectives::RunSignature& signature);
/// Rejects a folder that is not shared by all ranks' machines.
void require_shared_folder(const comm::Mesh& mesh, const store::Path& folder);

}  // namespace burnish::train
