// The copy engine's tiles as boxes of a grid. A TileOrigin's token is then what GridMap::locate takes.
#pragma once

#include "attention/grid_map.h"
#include "common/sm90_copy.cuh"

namespace tilesieve {

TS_DEVICE auto slab_loader(const GridMap& map, TileOrigin origin) {
  return [place = map.locate(unhoisted(origin.token), origin.head, origin.batch)](
             void* to, int column, Barrier& arrived, Reuse reuse) {
    const auto [x, y, z] = place.point.at;
    cute::SM90_TMA_LOAD_5D::copy(place.map, arrived.address(), static_cast<uint64_t>(reuse), to, column, x, y,
                                 z, place.plane);
  };
}

TS_DEVICE auto slab_multicaster(const GridMap& map, TileOrigin origin) {
  return [place = map.locate(unhoisted(origin.token), origin.head, origin.batch)](void* to, int column,
                                                                                  Barrier& arrived) {
    using namespace cuda::ptx;
    const auto [x, y, z] = place.point.at;
    const int coordinates[] = {column, x, y, z, place.plane};
    cp_async_bulk_tensor(space_cluster, space_global, to, place.map, coordinates, arrived.address(),
                         uint16_t{kBothBlocks});
  };
}

TS_DEVICE auto slab_prefetcher(const GridMap& map, TileOrigin origin) {
  return [place = map.locate(unhoisted(origin.token), origin.head, origin.batch)](int column) {
    const auto [x, y, z] = place.point.at;
    cute::SM90_TMA_LOAD_5D::PREFETCH::copy(place.map, column, x, y, z, place.plane);
  };
}

TS_DEVICE auto slab_sender(const GridMap& map, TileOrigin origin) {
  return [place = map.locate(unhoisted(origin.token), origin.head, origin.batch)](const void* from,
                                                                                  int column) {
    const auto [x, y, z] = place.point.at;
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4, %5}], "
        "[%6], %7;" ::"l"(place.map),
        "r"(column), "r"(x), "r"(y), "r"(z), "r"(place.plane), "r"(shared_address(from)),
        "l"(static_cast<uint64_t>(kUsedOnce))
        : "memory");
  };
}

}  // namespace tilesieve
