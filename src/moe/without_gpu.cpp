// Refuses GPU calls in a tree that has no GPU back end. It goes when gpu.cpp is there.
#if !__has_include("moe/gpu.cpp")

#include "moe/gpu.h"

namespace tilesieve::moe::gpu {
namespace {

[[noreturn]] void refuse() { throw Unsupported("this build has no GPU back end for the experts"); }

}  // namespace

std::size_t workspace_bytes(const Layer&) { refuse(); }
void forward(const Layer&, BFloat16Bits*, Workspace, Stream, Extent) { refuse(); }
std::size_t workspace_bytes(const PaddedProduct&) { refuse(); }
void multiply(const PaddedProduct&, Workspace, Stream) { refuse(); }
std::size_t workspace_bytes(const Routes&) { refuse(); }
void route(DLDevice, const Routes&, const PaddedPlan&, Workspace, Stream) { refuse(); }
void combine(DLDevice, const Combination&, Stream) { refuse(); }

}  // namespace tilesieve::moe::gpu

#endif
