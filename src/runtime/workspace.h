// The check that every operator makes of its scratch memory.
#pragma once

#include <cstddef>

#include "runtime/check.h"

namespace tilesieve::runtime {

inline void check_workspace(Workspace workspace, std::size_t needed_bytes) {
  constexpr std::size_t kAlignment = 16;
  require(workspace.bytes >= needed_bytes, "workspace has ", workspace.bytes, " bytes, but this call needs ",
          needed_bytes);
  require(needed_bytes == 0 || (workspace.data != nullptr && is_aligned(workspace.data, kAlignment)),
          "workspace starts at ", workspace.data, ", but must be memory aligned to ", kAlignment, " bytes");
}

}  // namespace tilesieve::runtime
