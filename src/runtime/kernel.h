// GPU kernels: named by a variant, compiled on first use, launched with one struct of parameters.
#pragma once

#include <string>
#include <tuple>
#include <type_traits>

#include "runtime/device.h"
#include "runtime/memo.h"
#include "runtime/settings.h"

struct CUfunc_st;

namespace tilesieve::runtime {

struct KernelSpec {
  std::string name;    // a readable label, fit for a file name: "attention_forward.bf16.d128.causal"
  std::string source;  // a few lines that include a kernel's header and define its configuration
  std::string entry;   // the kernel as a C++ expression: "tilesieve::sm90_forward<Config>"

  bool operator==(const KernelSpec&) const = default;
};

struct Grid {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};

struct Launch {
  Grid grid;  // in blocks; an empty grid launches nothing
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  unsigned cluster = 1;           // blocks along x
  bool overlap_previous = false;  // programmatic dependent launch; an ordinary launch before sm_90
};

// Stays loaded for the life of the process.
class Kernel {
 public:
  Kernel(const KernelSpec& spec, const Device& device);

  // For a Rehearsal: notes the spec, and returns a kernel whose launches do nothing.
  static const Kernel& rehearsed(KernelSpec spec);

  template <class Params>
  void launch(const Launch& launch, Stream stream, const Params& params) const {
    static_assert(std::is_trivially_copyable_v<Params>, "kernel parameters are copied as bytes");
    launch_bytes(launch, stream, &params);
  }

  // How many clusters of such a launch run at once, whatever its grid.
  int resident_clusters(Launch launch) const;

 private:
  Kernel() = default;

  void launch_bytes(const Launch& launch, Stream stream, const void* params) const;

  std::string name_;
  const Device* device_ = nullptr;
  CUfunc_st* function_ = nullptr;
};

// A Variant is a small struct with `<=>` and `KernelSpec spec() const`. Only the first call builds the spec.
template <class Variant>
const Kernel& kernel_for(const Variant& variant, const Device& device) {
  if (device.is_imagined()) return Kernel::rehearsed(variant.spec());
  static Memo<std::tuple<int, bool, Variant>, Kernel> kernels;
  return kernels.get({device.ordinal, debug_enabled(), variant},
                     [&] { return Kernel(variant.spec(), device); });
}

}  // namespace tilesieve::runtime
