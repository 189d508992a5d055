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

// One thread calls each of the loads.

// Tokens past the end arrive as zeros, and count towards the barrier's bytes.
template <class Tile>
TS_DEVICE void load_tile(Tile& tile, const TensorMap& map, TileOrigin at, Barrier& arrived) {
  using namespace cuda::ptx;
#pragma unroll
  for (int slab = 0; slab < Tile::kSlabs; ++slab) {
    const int coordinates[] = {slab * kSlabColumns, at.token, at.head, at.batch};
    cp_async_bulk_tensor(space_cluster, space_global, tile.slabs[slab], &map, coordinates, arrived.address());
  }
}

template <class T>
TS_DEVICE void load_bytes(T& destination, const void* source, Barrier& arrived) {
  static_assert(sizeof(T) % 16 == 0 && alignof(T) >= 16, "bulk copies move aligned 16-byte pieces");
  using namespace cuda::ptx;
  cp_async_bulk(space_cluster, space_global, &destination, source, uint32_t{sizeof(T)}, arrived.address());
}

template <int kColumns>
TS_DEVICE void prefetch_tile_to_l2(const TensorMap& map, TileOrigin at) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kSlabColumns) {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, column, at.token, at.head, at.batch);
  }
}

// Each warp sends its own results from shared memory of its own, so sending needs no barrier among warps.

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

// Tokens past the end are dropped.
template <class Element, int kColumns>
TS_DEVICE void send_rows(const Fragment<Element, kColumns>& rows, SharedTile<kWarpRows, kColumns>& through,
                         const TensorMap& map, TileOrigin at) {
  rows.store(through);
  send([&] {
#pragma unroll
    for (int slab = 0; slab < kColumns / kSlabColumns; ++slab) {
      const int coordinates[] = {slab * kSlabColumns, at.token, at.head, at.batch};
      cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, coordinates,
                                      through.slabs[slab]);
    }
  });
}

// Adds floats atomically.
template <class Floats>
TS_DEVICE void send_terms(const Floats& terms, Floats* sums) {
  send([&] {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
                 "r"(cute::cast_smem_ptr_to_uint(&terms)), "n"(int{sizeof(Floats)})
                 : "memory");
  });
}

// Waits until all sends but the latest kPending have left shared memory. A warp must do so before it exits.
template <int kPending = 0>
TS_DEVICE void await_departure() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
  __syncwarp();
}

// Waits until all sends have taken effect in global memory.
TS_DEVICE void await_delivery() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
  __syncwarp();
}

}  // namespace tilesieve
