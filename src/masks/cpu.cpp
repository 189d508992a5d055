#include "masks/cpu.h"

#include <utility>
#include <vector>

namespace tilesieve::masks {
namespace {

TileRuns list_key_tiles(const Planes& planes, int plane, Range rows) {
  const KeyTileSummary* summaries = planes.summaries(plane);
  RunsBuilder builder;
  for (int tile = 0; tile < planes.key_tiles(); ++tile) {
    if (!summaries[tile].cores().hides(rows)) builder.add(tile, 1);
  }
  return builder.runs();
}

template <class Order>
void rank_tiles(const Order& order) {
  std::vector<std::pair<int, int>> queue(order.count);  // class, then position
  for (int position = 0; position < order.count; ++position) {
    queue[position] = {order.class_of(order.candidate(position)), position};
  }
  std::ranges::sort(queue);
  for (int rank = 0; rank < order.count; ++rank) order.ranks[rank] = order.candidate(queue[rank].second);
}

}  // namespace

void Cpu::run(const SumLengths& step) {
  for (int entry = 0; entry < step.batch; ++entry) {
    int* offsets = step.offsets_of(entry);
    offsets[0] = 0;
    for (int index = 0; index < step.count; ++index) {
      offsets[index + 1] = at_most(int64_t{offsets[index]} + step.length(entry, index), step.tokens);
    }
  }
}

void Cpu::run(const MarkStarts& step) {
  for_each_tile(step.batch, step.bitmap.chunks(), [&](int entry, int chunk) {
    uint32_t digest = 0;
    for (int word = chunk * 32; word < (chunk + 1) * 32; ++word) {
      uint32_t starts = 0;
      for (int bit = 0; bit < 32; ++bit) starts |= uint32_t{step.is_start(entry, word * 32 + bit)} << bit;
      step.bitmap.words(entry)[word] = starts;
      digest |= uint32_t{starts != 0} << (word % 32);
    }
    step.bitmap.digests(entry)[chunk] = digest;
  });
}

void Cpu::run(const Schedule& step) {
  const Planes& planes = step.planes;
  for (int plan = 0; plan < kIntervalPlans; ++plan) {
    for_each_tile(planes.count, planes.query_tiles(plan), [&](int plane, int tile) {
      planes.key_runs(plane, plan)[tile] = list_key_tiles(planes, plane, planes.rows(plan, tile));
    });
  }
  for_each_tile(planes.count, 1, [&](int plane, int /*tile*/) {
    for (int plan = 0; plan < kIntervalPlans; ++plan) rank_tiles(planes.query_order(plane, plan));
    rank_tiles(planes.key_order(plane));
  });
}

void Cpu::run(const CountTiles& step) {
  for_each_tile(1, step.blocks(), [&](int /*plane*/, int tile) { step.write(tile, step.count(tile, 0, 1)); });
}

void Cpu::run(const Expand& step) {
  for_each_tile(step.batch * step.heads, step.planes.query_length, [&](int plane, int query) {
    step.write(int64_t{plane} * step.planes.query_length + query, 0, 1);
  });
}

}  // namespace tilesieve::masks
