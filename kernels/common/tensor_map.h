// A TMA descriptor as the driver encodes it (CUtensorMap), without the driver's header.
#pragma once

#include "common/portable.h"

namespace tilesieve {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace tilesieve
