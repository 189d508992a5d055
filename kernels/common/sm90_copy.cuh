// The copy engine. Tensor maps have the axes (channel, token, head, batch), and boxes one slab wide.
#pragma once

#include "common/sm90_sync.cuh"
#include "common/sm90_tile.cuh"
#include "common/tensor_map.h"

namespace tilesieve {

struct TileOrigin {
  int token;
  int head;
  int batch;
};

// Tokens past the end arrive as zeros, and count towards the barrier's bytes.
template <class Tile>
TS_DEVICE void load_tile(Tile& tile, const TensorMap& map, TileOrigin at, Barrier& arrived) {
  using namespace cuda::ptx;
#pragma unroll
  for (int slab = 0; slab < Tile::kSlabs; ++slab) {
    const int coordinates[] = {slab * Tile::kSlabColumns, at.token, at.head, at.batch};
    cp_async_bulk_tensor(space_cluster, space_global, tile.slabs[slab], &map, coordinates, arrived.address());
  }
}

template <class T>
TS_DEVICE void load_bytes(T& destination, const void* source, Barrier& arrived) {
  static_assert(sizeof(T) % 16 == 0 && alignof(T) >= 16, "bulk copies move aligned 16-byte pieces");
  using namespace cuda::ptx;
  cp_async_bulk(space_cluster, space_global, &destination, source, uint32_t{sizeof(T)}, arrived.address());
}

// Shared memory through which one warp sends its results, so that stores need no barrier among warps.
template <int kBytes>
class alignas(1024) Outbox {
 public:
  // Tokens past the end are dropped.
  template <class Element, int kColumns>
  TS_DEVICE void store(const Fragment<Element, kColumns>& rows, const TensorMap& map, TileOrigin at) {
    using Tile = SharedTile<kWarpRows, kColumns>;
    Tile& tile = open<Tile>();
    rows.store(tile);
    send([&] {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const int coordinates[] = {slab * Tile::kSlabColumns, at.token, at.head, at.batch};
        cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, coordinates,
                                        tile.slabs[slab]);
      }
    });
  }

  // Adds atomically to sums that are kept in register order: float4 [kColumns / 8][lane].
  template <int kColumns>
  TS_DEVICE void add(const Accumulator<kColumns>& terms, float* sums) {
    auto& quads = open<float4[kColumns / 8][kWarpSize]>();
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float* quad = terms.values + 4 * i;
      quads[i][lane_index()] = {quad[0], quad[1], quad[2], quad[3]};
    }
    send([&] {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
                   "r"(cute::cast_smem_ptr_to_uint(quads)), "n"(int{sizeof(quads)})
                   : "memory");
    });
  }

  // Waits until the copy engine has read what was sent. A warp must do so before it exits.
  TS_DEVICE void drain() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
    __syncwarp();
  }

 private:
  template <class Contents>
  TS_DEVICE Contents& open() {
    static_assert(sizeof(Contents) <= kBytes, "the outbox is too small");
    drain();
    return reinterpret_cast<Contents&>(bytes_);
  }

  template <class Issue>
  TS_DEVICE void send(Issue issue) {
    fence_for_async_readers();
    __syncwarp();
    if (elected()) {
      issue();
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();  // else a loop that ends here counts as divergent, and loses its uniform registers
  }

  unsigned char bytes_[kBytes];
};

}  // namespace tilesieve
