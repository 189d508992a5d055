// Turns the public arguments into what the back ends take, or throws InvalidArgument.
#pragma once

#include "attention/decode/call.h"
#include "tilesieve/decode.h"

namespace tilesieve::attention::decode {

Call checked_call(const DecodeInputs& inputs);

// Of the lengths, and of the page numbers that they put to use. A GPU's are read only under the debug switch.
void check_values(const DecodeInputs& inputs, const Call& call, Stream stream);

}  // namespace tilesieve::attention::decode
