// How a compile-time choice reads in a kernel's name and in its source.
#pragma once

#include <array>
#include <string_view>

#include "runtime/element_type.h"

namespace tilesieve::runtime {

struct Spelling {
  std::string_view label;
  std::string_view code;
};

inline Spelling spell(ElementType element) {
  constexpr std::array<Spelling, 3> kElements = {
      {{"fp16", "tilesieve::Float16"}, {"bf16", "tilesieve::BFloat16"}, {"fp32", "float"}}};
  return kElements.at(static_cast<std::size_t>(element));
}

}  // namespace tilesieve::runtime
