// Decoding on mma.sync, for any GPU from sm_80 up. Blocks are persistent and small, mostly one warp: each has
// a ring of stages to itself, so none waits for another, and while one turns to a new segment the rest of its
// SM keeps the memory busy.
#pragma once

#include "attention/block_maxima.cuh"
#include "attention/decode/sm80_feed.cuh"
#include "attention/softmax.cuh"
#include "common/overlap.cuh"
#include "common/sm80_mma.cuh"
#include "masks/block.cuh"

namespace tilesieve::attention::decode {

// A warp's attention over one segment. Config gives Element, kShape, kMasked, kScoreForm and
// kRecordsMaxima.
template <class Config>
class Attender {
 public:
  using Element = typename Config::Element;
  using Feed = decode::Feed<Config>;
  static constexpr BlockShape kShape = Config::kShape;

  TS_DEVICE Attender(const Params& params, const Strand& strand) : params_(params), strand_(strand) {}

  // The first rounds only fill the ring. Later ones refill the stage that they have multiplied.
  TS_DEVICE void run(const typename Feed::Route& route, Range steps) {
    Feed feed(params_, seat_, strand_, route, steps);
    feed.start_loading_queries();
    Staged staged[kShape.stages] = {};  // oldest first
    int stage = 0;
#pragma unroll 1
    for (int step = steps.begin - kShape.stages; step < steps.end; ++step) {
      if (step >= steps.begin) {
        await_copies_but<kShape.stages - 1>();
        __syncthreads();
        multiply(feed, stage, staged[0]);
        __syncthreads();
      }
#pragma unroll
      for (int i = 1; i < kShape.stages; ++i) staged[i - 1] = staged[i];
      if (step + kShape.stages < steps.end) staged[kShape.stages - 1] = feed.start_loading_step(stage);
      end_copy_group();
      stage = stage + 1 < kShape.stages ? stage + 1 : 0;
    }
  }

  // The sink counts once, in the segment that opens a bundle.
  TS_DEVICE void finish(const Segment& segment, int crew, int member) {
    const Packing& packing = params_.work.packing;
    const Sinks& sinks = params_.sinks;
    const int first_column = seat_.slice() * kShape.slice_columns + Output::first_column();
#pragma unroll
    for (int own_row = 0; own_row < 2; ++own_row) {
      const int row_in_strand = seat_.first_row() + Output::row_in_warp(own_row);
      const int row = strand_.first_row + row_in_strand;
      const int head = packing.head(strand_, row);
      const float sink = segment.opens && sinks.data ? sinks.data[head * sinks.stride] * kLog2E : -kInfinity;
      const OnlineSoftmax::Row result = softmax_.finish(own_row, sink);
      if (row >= packing.rows) continue;

      const auto store = [&]<class T>(T* values, int size, float& lse) {
        if (first_column == 0) lse = result.lse;
#pragma unroll
        for (int own_column = 0; own_column < Output::kOwnColumns; ++own_column) {
          const int column = first_column + Output::column_offset(own_column);
          if (column < size) values[column] = T(output_[0](own_row, own_column) * result.output_scale);
        }
      };
      if (segment.is_whole()) {
        const int query = packing.query(row);
        const HeadRows out = params_.out.head(strand_.batch, head);
        store(reinterpret_cast<Element*>(out.data + query * out.token_stride), out.size,
              params_.lse.at(strand_.batch, head, query));
      } else {
        const Parts& parts = params_.parts;
        const int64_t index = parts.index(params_.crews, crew, segment.opens, member, row_in_strand);
        store(parts.values + index * parts.pitch, kIntMax, parts.lse[index]);
      }
    }
  }

 private:
  using Scores = Accumulator<kShape.step_keys>;
  using Output = Accumulator<kShape.slice_columns>;

  TS_DEVICE void multiply(const Feed& feed, int stage, Staged own) {
    const ScoreScale scale = params_.scores;
    Scores scores[1];
    multiply_rows(scores, feed.queries(), feed.keys(stage));
    scores[0].for_each(
        [&](float& score, int, int) { score = shaped<Config::kScoreForm, Element>(score, scale); });
    if (__any_sync(kAllLanes, own.hidden != 0)) hide(scores[0], feed, own.hidden);
    if constexpr (Config::kRecordsMaxima) record_maxima(scores[0], uniform(own.key));

    float decay[2];
    if (softmax_.rebase(scores[0], scale.outer, decay))
      output_[0].for_each([&](float& value, int row, int) { value *= decay[row]; });
    softmax_.weigh<0, kIntMax>(scores[0], scale.outer);
    add_weighted_rows(output_, scores, feed.values(stage), seat_.slice() * kShape.slice_columns);
  }

  TS_DEVICE static void hide(Scores& scores, const Feed& feed, uint32_t lane_hidden) {
#pragma unroll
    for (int column = 0; column < Scores::kOwnColumns; ++column) {
      const uint32_t hidden =
          __shfl_sync(kAllLanes, lane_hidden, Scores::first_column() + Scores::column_offset(column));
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (hidden >> feed.query_of(Scores::row_in_warp(row)) & 1) scores(row, column) = -kInfinity;
      }
    }
  }

  TS_DEVICE void record_maxima(Scores& scores, int first_key) const {
    if (seat_.slice() != 0) return;
    const Packing& packing = params_.work.packing;
    const auto lse_row = [&](int own_row) {
      const int row = strand_.first_row + seat_.first_row() + Scores::row_in_warp(own_row);
      const int head = strand_.batch * packing.packs * packing.heads + packing.head(strand_, row);
      return row < packing.rows ? head * params_.work.mask.query_length + packing.query(row) : -1;
    };
    raise_block_maxima(params_.maxima, scores, params_.scores, 0, {lse_row(0), lse_row(1)}, first_key);
  }

  const Params& params_;
  const Strand strand_;
  const Seat<kShape> seat_;
  OnlineSoftmax softmax_;
  Output output_[1] = {};
};

// The bundles' costs, laid end to end. Every warp adds them up for itself, which saves a launch.
template <class Route>
struct CostLine {
  const Params& params;

  struct Place {
    int bundle;
    int64_t start;
  };

  TS_DEVICE int64_t total() const {
    int64_t sum = 0;
#pragma unroll 4
    for (int bundle = lane_index(); bundle < params.crews.bundles; bundle += kWarpSize) sum += cost(bundle);
    return __shfl_sync(kAllLanes, masks::sum_through_lane(sum), kWarpSize - 1);
  }

  // The bundle that lies over a point below the total.
  TS_DEVICE Place find(int64_t point) const {
    int64_t start = 0;
#pragma unroll 1
    for (int first = 0; first < params.crews.bundles; first += kWarpSize) {
      const int64_t own = first + lane_index() < params.crews.bundles ? cost(first + lane_index()) : 0;
      const int64_t end = start + masks::sum_through_lane(own);
      const int before = __popc(__ballot_sync(kAllLanes, end <= point));
      if (before < kWarpSize) return {first + before, __shfl_sync(kAllLanes, end - own, before)};
      start = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    return {params.crews.bundles, start};
  }

  TS_DEVICE int cost(int bundle) const { return cost_of(Route(params.work, params.crews, bundle).steps()); }
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), 1)
    sm80_attend(const __grid_constant__ Params params) {
  using Route = typename Feed<Config>::Route;
  const Crews& crews = params.crews;
  const int crew = static_cast<int>(blockIdx.x) / crews.size;
  const int member = static_cast<int>(blockIdx.x) % crews.size;
  admit_next_kernel();

  const CostLine<Route> line = {params};
  const Share share(crews, crew, line.total());
  if (share.begin() >= share.end()) return;
  auto [bundle, start] = line.find(share.begin());
#pragma unroll 1
  for (; bundle < crews.bundles && start < share.end(); ++bundle) {
    const Route route(params.work, crews, bundle);
    const Segment segment = share.segment(start, route.steps());
    Attender<Config> attender(params, params.work.packing.strand(crews.strand(bundle, member)));
    if (!segment.steps.empty()) attender.run(route, segment.steps);
    attender.finish(segment, crew, member);
    if (segment.opens && member == 0 && threadIdx.x == 0)
      params.parts.crews[bundle] = share.crews_of(start, route.steps());
    start += cost_of(route.steps());
  }
}

}  // namespace tilesieve::attention::decode
