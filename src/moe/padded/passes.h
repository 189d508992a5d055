// Runs a pass of kernels/moe/padded_passes.h on the call's device.
#pragma once

#include "moe/padded/call.h"

namespace tilesieve::moe::padded {

template <class Pass>
void run(const Pass& pass, const Call& call);

}  // namespace tilesieve::moe::padded
