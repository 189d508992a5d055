#include "runtime/shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "runtime/check.h"

namespace tilesieve::runtime {

SharedLibrary::SharedLibrary(const std::string& path, std::string what)
    : handle_(dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)), what_(std::move(what)) {
  if (handle_ == nullptr) fail<std::runtime_error>("cannot load ", what_, ": ", dlerror());
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail<std::runtime_error>("Tilesieve needs ", what_, ", but found ", dlerror());
  return address;
}

}  // namespace tilesieve::runtime
