// Cuts a workspace into arrays.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/cpu/kernels.h"
#include "common/portable.h"
#include "tilesieve/core.h"

namespace tilesieve::attention::cpu {

// An arena without memory only counts, so the code that lays scratch out also measures it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(Workspace workspace)
      : base_(static_cast<std::byte*>(workspace.data) +
              (0 - reinterpret_cast<std::uintptr_t>(workspace.data)) % kCacheLine) {}

  // The size of a workspace, however it is aligned, that holds what has been taken.
  std::size_t workspace_bytes() const { return used_ + kCacheLine; }

  template <class T>
  T* array(std::int64_t count) {
    T* const data = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    used_ += ceil_div(static_cast<std::size_t>(count) * sizeof(T), kCacheLine) * kCacheLine;
    return data;
  }

  // One value for each query of a strip in each row.
  template <class T>
  Matrix<T> strip(std::int64_t rows) {
    return {array<T>(rows * kStrip), kStrip};
  }

  // One token in each row. The odd pitch spreads a column over the cache's sets.
  template <class T>
  Matrix<T> tokens(std::int64_t rows, int channels) {
    const std::int64_t pitch = std::int64_t{ceil_div(channels, kStrip)} * kStrip + kCacheLine / sizeof(T);
    return {array<T>(rows * pitch), pitch};
  }

 private:
  static constexpr std::size_t kCacheLine = 64;

  std::byte* base_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace tilesieve::attention::cpu
