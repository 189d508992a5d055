// Refuses a bad description, naming the argument at fault.
#pragma once

#include "tilesieve/mask.h"

namespace tilesieve::masks {

// Where a mask is about to be prepared.
struct Destination {
  DLDevice device;
  Stream stream;
};

// Like check, and every tensor must be on the destination. Under the debug switch, reads a GPU's values too.
Requirements check(const Description& description, const Destination& destination);

void check_window(const Window& window);

}  // namespace tilesieve::masks
