#include "runtime/rehearsal.h"

#include <algorithm>
#include <utility>

#include "runtime/check.h"

namespace tilesieve::runtime {
namespace {

Rehearsal*& current() {
  static thread_local Rehearsal* innermost = nullptr;
  return innermost;
}

// The SMs, and the megabytes of L2.
std::pair<int, int> capacity_of(int compute_capability) {
  if (compute_capability >= 120) return {170, 96};   // RTX 5090
  if (compute_capability >= 100) return {148, 126};  // B200
  if (compute_capability == 90) return {132, 50};    // H100
  if (compute_capability == 89) return {128, 72};    // RTX 4090
  if (compute_capability == 80) return {108, 40};    // A100
  return {84, 6};                                    // A40
}

Device imagined(int compute_capability) {
  require<Unsupported>(compute_capability >= kOldestComputeCapability, "Tilesieve needs sm_",
                       kOldestComputeCapability, " or newer");
  const auto [sm_count, l2_megabytes] = capacity_of(compute_capability);
  return {.ordinal = -1,
          .compute_capability = compute_capability,
          .sm_count = sm_count,
          .l2_bytes = l2_megabytes << 20,
          .max_shared_bytes = max_shared_bytes(compute_capability),
          .name = concat("GPU of sm_", compute_capability),
          .context = nullptr};
}

}  // namespace

Rehearsal::Rehearsal(int compute_capability)
    : device_(imagined(compute_capability)), outer_(std::exchange(current(), this)) {}

Rehearsal::~Rehearsal() { current() = outer_; }

void Rehearsal::note(KernelSpec spec) {
  if (std::ranges::find(kernels_, spec) == kernels_.end()) kernels_.push_back(std::move(spec));
}

Rehearsal* rehearsal() { return current(); }

}  // namespace tilesieve::runtime
