// How Hopper's copy engine finds the boxes of a [batch, grid, heads, size] tensor, in place.
#pragma once

#include "common/tensor_map.h"
#include "masks/boxes.h"

namespace tilesieve {

// A tensor map has only five axes. Four are the channels and one subgrid's axes, so a box can run into
// neither the next head nor another dilation group. The fifth has so fine a stride that some coordinate along
// it leads to any batch entry, head and subgrid.
struct PlaneMap {
  TensorMap map;
  int batch_planes;
  int head_planes;
  int group_planes[kGridAxes];
};

struct GridMap {
  PlaneMap grid;
  PlaneMap extra;  // of keys: a grid with one axis
  Boxes boxes;
  Divisor dilations[kGridAxes];
  int tile_shift;  // a tile has 2^tile_shift slots

  struct Place {
    const TensorMap* map;
    Point<kGridAxes> point;
    int plane;
  };

  // `slot` is BoxTiling::origin of a tile, plus a slot of it.
  TS_PORTABLE Place locate(int slot, int head, int batch) const {
    const int tile = slot >> tile_shift;
    if (tile >= boxes.count) {
      return {&extra.map,
              {slot - (boxes.count << tile_shift), 0, 0},
              batch * extra.batch_planes + head * extra.head_planes};
    }
    int plane = batch * grid.batch_planes + head * grid.head_planes;
    int subgrid = tile / boxes.per_subgrid;
#pragma unroll
    for (int a = 0; a < kGridAxes; ++a) {
      plane += subgrid % dilations[a] * grid.group_planes[a];
      subgrid = subgrid / dilations[a];
    }
    return {&grid.map, boxes.position(boxes.origin<kGridAxes>(tile), slot), plane};
  }
};

}  // namespace tilesieve
