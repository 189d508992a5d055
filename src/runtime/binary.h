#pragma once

#include <string>

namespace tilesieve::runtime {

// One kernel, compiled for one architecture.
struct Binary {
  std::string symbol;  // the entry's mangled name
  std::string log;     // warnings, and ptxas's account of registers and spills
  std::string cubin;
};

}  // namespace tilesieve::runtime
