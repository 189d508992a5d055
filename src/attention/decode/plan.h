// What the host decides of a decoding call on a GPU. It knows the shapes, and none of the values.
#pragma once

#include <optional>

#include "attention/decode/call.h"
#include "attention/decode/variants.h"

namespace tilesieve::attention::decode {

struct Plan {
  BlockShape shape;
  Work work;
  Crews crews;  // with no lists yet
};

// For a call with some rows. Absent if the heads are too wide.
std::optional<Plan> make_plan(const Call& call, const runtime::Device& device);

}  // namespace tilesieve::attention::decode
