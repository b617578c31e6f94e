#pragma once

#include "burnish/weights/tensor_merge.h"

namespace burnish::weights {

/// Task arithmetic (Ilharco et al., 2023), TIES (Yadav et al., 2023), DARE (Yu et al., 2024) and
/// DELLA (Deep et al., 2024). Each model's delta from the base is sparsified, and the deltas are
/// summed, with sign election in the TIES variants and DELLA.
BlockMerger merge_task_vectors(const TensorMerge& merge);

}  // namespace burnish::weights
