// Brings a strand's queries, and then its keys and values a step at a time, into shared memory.
#pragma once

#include "attention/decode/params.h"
#include "common/sm80_async.cuh"
#include "common/sm80_rows.cuh"
#include "common/warp.cuh"

namespace tilesieve::attention::decode {

// Lane i names row i by its address, which may lie in any page; null loads zeros. kSharers warps that name
// the same rows each load some.
template <int kPieceBytes, int kRows, int kSharers, class Rows>
TS_DEVICE void start_gathering(Rows rows, const HeadRows& format, const char* lane_row, int sharer) {
  constexpr int kElementBytes = sizeof(typename Rows::Element);
  constexpr int kPieceColumns = kPieceBytes / kElementBytes;
  constexpr int kRowLanes = lesser(kLineBytes / kPieceBytes, kWarpSize);
  constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
  constexpr int kRoundsUnrolled = kPieceBytes == 16 ? kRows : 1;
  const int64_t channel_stride = kPieceColumns > 1 ? kElementBytes : format.channel_stride;
  const int lane = unhoisted(threadIdx.x) & (kWarpSize - 1);
  const int lane_column = lane % kRowLanes * kPieceColumns;
#pragma unroll kRoundsUnrolled
  for (int round = 0; round < ceil_div(kRows, kSharers * kRowsAtOnce); ++round) {
    const int first_row = (round * kSharers + sharer) * kRowsAtOnce;
    if (kRows % (kSharers * kRowsAtOnce) != 0 && first_row >= kRows) break;
    const int row = first_row + lane / kRowLanes;
    const uint64_t address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(lane_row), row);
    const char* from = reinterpret_cast<const char*>(address) + lane_column * channel_stride;
    const auto place = rows.at(row, lane_column);
#pragma unroll 16
    for (int column = 0; column < Rows::kColumns; column += kRowLanes * kPieceColumns) {
      start_copy<kPieceBytes>(place.moved(0, column), from + column * channel_stride,
                              address != 0 && lane_column + column < format.size);
    }
  }
}

// A warp's part of its block's work on a strand.
template <BlockShape kShape>
struct Seat {
  int warp = kShape.warps() > 1 ? warp_index() : 0;

  TS_DEVICE int slice() const { return warp % kShape.slices; }
  TS_DEVICE int first_row() const { return warp / kShape.slices * 16; }
};

// What a lane knows of its key in a stage.
struct Staged {
  int key;
  uint32_t hidden;  // from which of the warp's queries
};

// Each lane looks after one key of a step, and looks up its page and its bounds a step ahead.
template <class Config>
class Feed {
 public:
  using Element = typename Config::Element;
  static constexpr BlockShape kShape = Config::kShape;
  using Route = decode::Route<kShape.step_keys, Config::kMasked>;

  TS_DEVICE Feed(const Params& params, Seat<kShape> seat, const Strand& strand, const Route& route,
                 Range steps)
      : params_(params),
        seat_(seat),
        strand_(strand),
        route_(route),
        sequence_(params.work.sequence(strand.batch)),
        step_(steps.begin),
        end_(steps.end),
        tile_(route.tile(steps.begin)) {
    look_ahead();
  }

  // This warp's.
  TS_DEVICE SharedRows<Element, kShape.head_columns> queries() const {
    return {memory() + seat_.first_row() * kHeadBytes};
  }
  TS_DEVICE static SharedRows<Element, kShape.head_columns> keys(int stage) {
    return {memory() + uint32_t{kShape.query_bytes()} + stage * uint32_t{kShape.stage_bytes()}};
  }
  TS_DEVICE static SharedRows<Element, kShape.value_columns()> values(int stage) {
    return {keys(stage).start + (kShape.shared_kv ? 0 : kShape.step_keys * kHeadBytes)};
  }

  // Of this warp's row, counted from its first query.
  TS_DEVICE int query_of(int row_in_warp) const {
    return packing().query(first_row() + row_in_warp) - packing().query(first_row());
  }

  TS_DEVICE void start_loading_queries() const {
    const int row = first_row() + lane_index() % 16;
    const HeadRows q = params_.q.head(strand_.batch, packing().head(strand_, row));
    const char* address = row < packing().rows ? q.data + packing().query(row) * q.token_stride : nullptr;
    start_gathering<kShape.piece_bytes, 16, kShape.slices>(queries(), q, address, seat_.slice());
  }

  // A key that no row of the strand sees is loaded as zeros, since a weight of 0 would not cancel a NaN.
  TS_DEVICE Staged start_loading_step(int stage) {
    const Work& work = params_.work;
    const Lookup own = next_;
    const Range near = sequence_.queries_seeing(own.key, packing().queries(strand_));
    const bool wanted =
        work.cache.has(own.page) && !near.empty() && !(Config::kMasked && own.bounds.hides(near));
    const int first_query = packing().query(first_row());
    uint32_t visible = wanted ? near.bits(first_query) : 0;
    if constexpr (Config::kMasked)
      visible &= ~work.mask_of(strand_).hidden_queries(own.bounds, 0, first_query);

    look_ahead();  // before the copies, behind which its loads would queue

    const auto gather = [&](auto rows, const StridedRows& cache) {
      const HeadRows page = cache.head(own.page, strand_.first_head / params_.heads_per_kv_head);
      const char* address = wanted ? page.data + own.key % work.cache.page_size * page.token_stride : nullptr;
      start_gathering<kShape.piece_bytes, kShape.step_keys, kShape.warps()>(rows, page, address, seat_.warp);
    };
    gather(keys(stage), params_.k);
    if constexpr (!kShape.shared_kv) gather(values(stage), params_.v);
    return {own.key, ~visible & low_bits(lesser(query_of(15) + 1, sequence_.queries - first_query))};
  }

 private:
  static constexpr uint32_t kHeadBytes = kShape.head_columns * sizeof(Element);

  struct Lookup {
    int key = 0;
    int page = -1;
    KeyBounds bounds = {};
  };

  TS_DEVICE static uint32_t memory() {
    extern __shared__ __align__(128) char dynamic_memory[];
    return shared_address(dynamic_memory);
  }

  TS_DEVICE const Packing& packing() const { return params_.work.packing; }
  TS_DEVICE int first_row() const { return strand_.first_row + seat_.first_row(); }

  // Nothing here waits for a load that it makes.
  TS_DEVICE void look_ahead() {
    next_ = {.key = Route::first_key(tile_, step_) + lane_index() % kShape.step_keys};
    if (step_ < end_ && route_.keys().contains({next_.key, next_.key + 1})) {
      next_.page = params_.work.cache.page(strand_.batch, next_.key);
      if constexpr (Config::kMasked) next_.bounds = params_.work.mask_of(strand_).key(0, next_.key);
    }
    if (++step_ < end_) tile_ = route_.tile(step_);
  }

  const Params& params_;
  const Seat<kShape> seat_;
  const Strand strand_;
  const Route route_;
  const Sequence sequence_;
  int step_;  // the next to be looked up
  const int end_;
  int tile_;  // that step's
  Lookup next_;
};

}  // namespace tilesieve::attention::decode
