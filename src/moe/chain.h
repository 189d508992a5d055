// Launches the experts' kernels on one stream, each overlapping the one before.
#pragma once

#include "moe/gpu_plan.h"

namespace tilesieve::moe::gpu {

// The columns of a token that one block takes. An SM moves only so many bytes, so a few tokens are spread
// wider.
int span_for(int tokens, int columns);

class Chain {
 public:
  Chain(DLDevice device, Stream stream) : device_(runtime::device(device.device_id)), stream_(stream) {}

  template <class Variant, class Params>
  void launch(const Variant& variant, int64_t blocks, int block_rows, int threads, std::size_t shared_bytes,
              const Params& params) const {
    runtime::kernel_for(variant, device_)
        .launch({.grid = {static_cast<unsigned>(blocks), static_cast<unsigned>(block_rows)},
                 .threads = static_cast<unsigned>(threads),
                 .shared_bytes = static_cast<unsigned>(shared_bytes),
                 .overlap_previous = true},
                stream_, params);
  }

  template <class Params>
  void pass(const PassVariant& variant, int64_t blocks, const Params& params, int routed_experts = 0,
            int threads = kPassThreads) const {
    launch(variant, blocks, 1, threads, 2 * sizeof(int) * routed_experts, params);
  }

  template <class Params>
  void rank(const PassVariant& variant, const Params& params) const {
    const Ranking& ranking = params.ranking;
    if (ranking.histograms != nullptr) pass(kCountRoutes, ranking.chunks, ranking, ranking.routes.experts);
    pass(variant, ranking.chunks, params, ranking.routes.experts);
  }

  void product(const Tiling& tiling, const ProductParams& params) const;
  void combine(const Combination& combination, bool plan_is_ready) const;

  // ProductOutput::row_groups.
  TensorMap map_rows(const Tiling& tiling, BFloat16Bits* first, int64_t rows, int64_t columns) const;

  int sm_count() const { return device_.sm_count; }

 private:
  const runtime::Device& device_;
  Stream stream_;
};

}  // namespace tilesieve::moe::gpu
