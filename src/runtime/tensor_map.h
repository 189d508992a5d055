// TMA descriptors.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "common/tensor_map.h"
#include "runtime/element_type.h"

namespace tilesieve::runtime {

struct TensorMapAxis {
  std::int64_t extent;
  std::int64_t stride_bytes;  // a multiple of 16; ignored for the first axis, which is contiguous
  int box;                    // elements that one copy moves: at most 256, and 128 bytes on the first axis
};

// A tiled map with the 128-byte swizzle over up to five axes, innermost first. Reads out of bounds give
// zeros. `base` is aligned to 16 bytes. Needs a ContextGuard.
TensorMap make_tensor_map(ElementType element, const void* base, std::initializer_list<TensorMapAxis> axes);

}  // namespace tilesieve::runtime
