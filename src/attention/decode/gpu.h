// Decoding on a GPU, for a call with some rows.
#pragma once

#include "attention/decode/call.h"

namespace tilesieve::attention::decode {

// Whether the forward pass of attention is better left to these kernels.
bool suits(const Problem& problem);

std::size_t gpu_workspace(const Call& call);
void run_on_gpu(const Call& call, const Results& results, Workspace workspace, Stream stream);

}  // namespace tilesieve::attention::decode
