// Cuts a workspace into the CPU back end's matrices.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/cpu/kernels.h"
#include "common/portable.h"
#include "runtime/carver.h"
#include "tilesieve/core.h"

namespace tilesieve::attention::cpu {

class Arena : public runtime::Carver {
 public:
  Arena() = default;
  explicit Arena(Workspace workspace) : Carver(workspace.data) {}

  // One value for each query of a strip in each row.
  template <class T>
  Matrix<T> strip(std::int64_t rows) {
    return {take<T>(rows * kStrip), kStrip};
  }

  // One token in each row. The odd pitch spreads a column over the cache's sets.
  template <class T>
  Matrix<T> tokens(std::int64_t rows, int channels) {
    const std::int64_t pitch = std::int64_t{ceil_div(channels, kStrip)} * kStrip + kCacheLine / sizeof(T);
    return {take<T>(rows * pitch), pitch};
  }

 private:
  static constexpr std::size_t kCacheLine = 64;
};

}  // namespace tilesieve::attention::cpu
