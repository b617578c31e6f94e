#pragma once

#include "burnish/comm/mesh.h"
#include "burnish/objectives/objective.h"
#include "burnish/store/files.h"

/// What a run checks and measures across its ranks.
namespace burnish::train {

/// Refuses ranks whose data or settings differ, which would train without a sign of anything wrong.
void require_same_signature(const comm::Mesh& mesh, const objectives::RunSignature& identity);
/// Refuses a folder that is not the same one on every rank's machine.
void require_shared_folder(const comm::Mesh& mesh, const store::Path& folder);

}  // namespace burnish::train
