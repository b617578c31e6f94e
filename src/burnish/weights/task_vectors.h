#pragma once

#include "burnish/weights/tensor_merge.h"

namespace burnish::weights {

/// Task arithmetic (Ilharco et al., 2023), TIES (Yadav et al., 2023), DARE (Yu et al., 2024) and
/// DELLA (Deep et al., 2024). Each model's change to the base is thinned, and the changes are
/// summed, perhaps only those whose sign wins.
BlockMerger merge_task_vectors(const TensorMerge& blend);

}  // namespace burnish::weights
