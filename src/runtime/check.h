// Argument checks whose messages cost nothing until they fail.
#pragma once

#include <sstream>
#include <string>

#include "runtime/tensor.h"
#include "tilesieve/core.h"

namespace tilesieve::runtime {

// Joins anything printable, including DLDataType, DLDevice, ElementType and shape(tensor).
template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

template <class Error = InvalidArgument, class... Pieces>
[[noreturn, gnu::cold]] void fail(const Pieces&... pieces) {
  throw Error(concat(pieces...));
}

// The message should name the argument, what it was and what is allowed.
template <class Error = InvalidArgument, class... Pieces>
void require(bool condition, const Pieces&... pieces) {
  if (!condition) [[unlikely]] {
    fail<Error>(pieces...);
  }
}

}  // namespace tilesieve::runtime
