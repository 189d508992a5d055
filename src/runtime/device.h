// Facts about a GPU, its context, and the few stream operations that are not kernels.
#pragma once

#include <cstddef>
#include <string>

#include "tilesieve/core.h"

struct CUctx_st;

namespace tilesieve::runtime {

inline constexpr int kOldestComputeCapability = 80;

struct Device {
  int ordinal;
  int compute_capability;  // 90 for 9.0
  int sm_count;
  int l2_bytes;
  int max_shared_bytes;  // for one block
  std::string name;
  CUctx_st* context;  // the primary one, which frameworks use too

  bool is_imagined() const { return ordinal < 0; }  // by a Rehearsal
};

// What Device::max_shared_bytes would be, for listing kernels with no GPU at hand.
constexpr int max_shared_bytes(int compute_capability) {
  if (compute_capability == 80 || compute_capability == 87) return 163 << 10;
  return (compute_capability >= 90 && compute_capability < 120 ? 227 : 99) << 10;
}

// Throws Unsupported for a GPU older than sm_80.
const Device& device(int ordinal);

// Makes the device's context current on this thread, which may have another or none.
class ContextGuard {
 public:
  explicit ContextGuard(const Device& device);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  CUctx_st* bound_;
  CUctx_st* previous_ = nullptr;
};

// These four need a ContextGuard.
void zero_async(void* pointer, std::size_t bytes, Stream stream);
void fill_async(float* pointer, std::size_t count, float value, Stream stream);
bool is_capturing(Stream stream);
// Waits for the stream, which therefore must not be capturing. For the debug switch's checks.
void copy_to_host(void* destination, const void* source, std::size_t bytes, Stream stream);

}  // namespace tilesieve::runtime
