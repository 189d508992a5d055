// Whether a GPU uses Blackwell's sparse FP4 instructions. Their kernels must first pass a test on that kind
// of GPU, of which the cache folder keeps a record.
#pragma once

#include <filesystem>
#include <optional>

#include "moe/tile_shape.h"
#include "runtime/device.h"

namespace tilesieve::moe::native {

// What multiplies weights in the native order here, if anything does.
std::optional<Multiplier> multiplier(const runtime::Device& device);

bool has_instruction(const runtime::Device& device);

// A record holds for one name of GPU, and for the kernels' sources and compiler as they were.
bool has_passed(const runtime::Device& device);

// Writes or removes the record, and returns its place.
std::filesystem::path record(const runtime::Device& device, bool passed);

}  // namespace tilesieve::moe::native
