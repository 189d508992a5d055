#include "norm/cpu.h"

namespace tilesieve::norm::cpu {
std::size_t workspace_bytes(Pass, const Extent&) { return 0; }
void run(const Problem&, Workspace) { throw Unsupported("not written yet"); }
}  // namespace tilesieve::norm::cpu
