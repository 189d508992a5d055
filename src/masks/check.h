// Refuses a bad description, naming the argument at fault.
#pragma once

#include "masks/mask.h"
#include "tilesieve/mask.h"

namespace tilesieve::masks {

// Where a mask is about to be prepared.
struct Destination {
  DLDevice device;
  Stream stream;
};

// Like check, and every tensor must be on the destination. Under the debug switch, reads a GPU's values too.
Requirements check(const Description& description, const Destination& destination);

// Holds `storage` to what Mask says of it.
void check_storage(const Mask& mask);

// The mask's blocks, if it has any, as so many batch entries and query heads read them.
BlockFlags checked_blocks(const Mask& mask, int64_t batch, int64_t heads);

// The same for all of a mask whose storage is known to fit.
MaskParams checked_params(const Mask& mask, int64_t batch, int64_t heads);

}  // namespace tilesieve::masks
