// Cuts a workspace into arrays.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace tilesieve::runtime {

// Without a workspace it only counts, so the code that lays scratch out also measures it.
class Carver {
 public:
  explicit Carver(void* base = nullptr) : base_(reinterpret_cast<std::uintptr_t>(base)) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t start = ceil_div(base_ + used_, kAlignment) * kAlignment;
    used_ = start - base_ + static_cast<std::size_t>(count) * sizeof(T);
    return reinterpret_cast<T*>(start);  // NOLINT(performance-no-int-to-ptr)
  }

  // Enough wherever the workspace starts.
  std::size_t bytes() const { return used_ + kAlignment; }

 private:
  static constexpr std::uintptr_t kAlignment = 128;  // a GPU's cache line, and two of a CPU's

  std::uintptr_t base_;
  std::size_t used_ = 0;
};

}  // namespace tilesieve::runtime
