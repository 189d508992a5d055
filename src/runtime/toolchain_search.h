// Looks for the compiler and the sources on disk.
#pragma once

#include "runtime/settings.h"
#include "tilesieve/settings.h"

namespace tilesieve::runtime {

// Fills in the empty paths that can be found.
ToolchainPaths with_defaults(ToolchainPaths paths);

// Throws std::runtime_error, with the remedy, if a path is empty or a folder is not the right one.
Toolchain toolchain_at(const ToolchainPaths& paths);

}  // namespace tilesieve::runtime
