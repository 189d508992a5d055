#include "runtime/driver.h"

#include "runtime/check.h"

namespace tilesieve::runtime {

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void driver_failed(CUresult result, std::string_view action) {
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  fail<std::runtime_error>("cannot ", action, ": ", reason != nullptr ? reason : "unknown error",
                           " (CUDA error ", static_cast<int>(result), ")");
}

}  // namespace tilesieve::runtime
