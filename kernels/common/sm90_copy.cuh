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

// What is used once leaves L2 first, and so spares what other blocks are about to read.
using Reuse = cute::TMA::CacheHintSm90;
inline constexpr Reuse kReadAgain = Reuse::EVICT_NORMAL;
inline constexpr Reuse kUsedOnce = Reuse::EVICT_FIRST;

// The tiles of one tensor, a slab at a time. Another kind of map may overload these four.
TS_DEVICE auto slab_loader(const TensorMap& map, TileOrigin at) {
  return [=, &map](void* to, int column, Barrier& arrived, Reuse reuse) {
    cute::SM90_TMA_LOAD_4D::copy(&map, arrived.address(), static_cast<uint64_t>(reuse), to, column, at.token,
                                 at.head, at.batch);
  };
}

inline constexpr uint16_t kBothBlocks = 0b11;

TS_DEVICE auto slab_multicaster(const TensorMap& map, TileOrigin at) {
  return [=, &map](void* to, int column, Barrier& arrived) {
    using namespace cuda::ptx;
    const int coordinates[] = {column, at.token, at.head, at.batch};
    cp_async_bulk_tensor(space_cluster, space_global, to, &map, coordinates, arrived.address(),
                         uint16_t{kBothBlocks});
  };
}

TS_DEVICE auto slab_prefetcher(const TensorMap& map, TileOrigin at) {
  return [=, &map](int column) {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, column, at.token, at.head, at.batch);
  };
}

TS_DEVICE auto slab_sender(const TensorMap& map, TileOrigin at) {
  return [=, &map](const void* from, int column) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], "
        "[%5], %6;" ::"l"(&map),
        "r"(column), "r"(at.token), "r"(at.head), "r"(at.batch), "r"(cute::cast_smem_ptr_to_uint(from)),
        "l"(static_cast<uint64_t>(kUsedOnce))
        : "memory");
  };
}

// One thread calls each of the loads.

// Tokens and channels past the end arrive as zeros, and count towards the barrier's bytes.
template <class Tile, class Map>
TS_DEVICE void load_tile(Tile& tile, const Map& map, TileOrigin at, Barrier& arrived,
                         Reuse reuse = kReadAgain) {
  const auto load = slab_loader(map, at);
#pragma unroll
  for (int slab = 0; slab < Tile::kSlabs; ++slab) load(tile.slabs[slab], slab * kSlabColumns, arrived, reuse);
}

// The same for a tile that all kBlocks of a cluster need. They take the slabs in
// turn, and each fetches its own for both.
template <int kBlocks, class Tile, class Map>
TS_DEVICE void load_shared_tile(Tile& tile, const Map& map, TileOrigin at, Barrier& arrived) {
  if constexpr (kBlocks == 1) {
    load_tile(tile, map, at, arrived);
  } else {
    const auto load = slab_multicaster(map, at);
#pragma unroll
    for (int pair = 0; pair < Tile::kSlabs; pair += kBlocks) {
      const int slab = pair + blockIdx.x % kBlocks;
      if (pair + 1 < Tile::kSlabs || slab == pair) load(tile.slabs[slab], slab * kSlabColumns, arrived);
    }
  }
}

template <class Tile, class Map>
TS_DEVICE void prefetch_tile_to_l2(const Tile& /*shape*/, const Map& map, TileOrigin at) {
  const auto prefetch = slab_prefetcher(map, at);
#pragma unroll
  for (int slab = 0; slab < Tile::kSlabs; ++slab) prefetch(slab * kSlabColumns);
}

template <class T>
TS_DEVICE void load_bytes(T& destination, const void* source, Barrier& arrived) {
  static_assert(sizeof(T) % 16 == 0 && alignof(T) >= 16, "bulk copies move aligned 16-byte pieces");
  using namespace cuda::ptx;
  cp_async_bulk(space_cluster, space_global, &destination, source, uint32_t{sizeof(T)}, arrived.address());
}

template <class T>
TS_DEVICE void load_bytes(T& destination, const void* source, Barrier& arrived, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], "
      "%4;" ::"r"(shared_address(&destination)),
      "l"(source), "n"(int{sizeof(T)}), "r"(shared_address(&arrived)), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

TS_DEVICE void prefetch_bytes_to_l2(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

TS_DEVICE void prefetch_bytes_to_l2(const void* source, uint32_t bytes, Reuse reuse) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source), "r"(bytes),
               "l"(static_cast<uint64_t>(reuse)));
}

// The line's 128 bytes become undefined.
TS_DEVICE void discard_line_from_l2(void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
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

// Tokens and channels past the end are dropped.
template <class Element, int kColumns, class Map>
TS_DEVICE void send_rows(const Fragment<Element, kColumns>& rows, SharedTile<kWarpRows, kColumns>& through,
                         const Map& map, TileOrigin at) {
  rows.store(through);
  send([&] {
    const auto store = slab_sender(map, at);
#pragma unroll
    for (int slab = 0; slab < through.kSlabs; ++slab) store(through.slabs[slab], slab * kSlabColumns);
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
