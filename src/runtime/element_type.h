#pragma once

#include <cstdint>

namespace tilesieve {

enum class ElementType : std::uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

}  // namespace tilesieve
