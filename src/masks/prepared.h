// Checks a prepared mask that a caller hands back, and gives it the form that kernels read.
#pragma once

#include "masks/mask.h"
#include "tilesieve/mask.h"

namespace tilesieve::masks {

// Holds `storage` to what Mask says of it.
void check_storage(const Mask& mask);

// The mask's blocks, if it has any, as so many batch entries and query heads read them.
BlockFlags checked_blocks(const Mask& mask, int64_t batch, int64_t heads);

// The same for all of a mask whose storage is known to fit.
MaskParams checked_params(const Mask& mask, int64_t batch, int64_t heads);

}  // namespace tilesieve::masks
