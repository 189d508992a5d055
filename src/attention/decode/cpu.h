// Decoding on the CPU, for a call with some rows. Its results do not depend on the number of threads.
#pragma once

#include "attention/decode/call.h"

namespace tilesieve::attention::decode {

std::size_t cpu_workspace(const Call& call);
void run_on_cpu(const Call& call, const Results& results, Workspace workspace);

}  // namespace tilesieve::attention::decode
