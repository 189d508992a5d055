// The driver and NVRTC are opened on demand, so that the library loads on a machine with neither.
#pragma once

#include <string>

namespace tilesieve::runtime {

// Stays loaded for the life of the process. `what` names the library in errors.
class SharedLibrary {
 public:
  SharedLibrary(const std::string& path, std::string what);

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  void* handle_;
  std::string what_;
};

}  // namespace tilesieve::runtime
