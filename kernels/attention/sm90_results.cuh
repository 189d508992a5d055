// Results that go from a warp's registers straight to global memory, for kernels with no shared memory to
// spare.
#pragma once

#include "attention/block_maxima.cuh"
#include "attention/sm90_sides.cuh"
#include "attention/softmax.cuh"

namespace tilesieve {

// Word i of a quad's lane j becomes word j of its lane i.
TS_DEVICE uint4 transpose_in_quad(uint4 words) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    const uint32_t theirs = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? theirs : low;
    high = upper ? high : theirs;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

// Where a warp's 16 rows of an item go.
template <class Own>
class WarpResults {
 public:
  TS_DEVICE WarpResults(const auto& params, const WorkItem& item, int first_row)
      : batch_(item.batch), head_(Own::own_head(item)), stream_(item.stream) {
    const auto tiling = Own::own_tiling(typename Own::Mask(params.mask, item.batch, item.head));
#pragma unroll
    for (int row = 0; row < 2; ++row)
      tokens_[row] = tiling.token(item.tile, first_row + unhoisted_lane_index() / 4 + 8 * row);
  }

  template <class Element, int kColumns>
  TS_DEVICE void store(Accumulator<kColumns>& sums, const ResultRows& to, int first_column = 0) const {
    constexpr int kQuadColumns = 4 * kChunkColumns;
    const int own_column = first_column + unhoisted_lane_index() % 4 * kChunkColumns;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool extra = kIsOnGrid<typename Own::Mask::Params> && tokens_[row] >= to.tokens;
      const AlignedRows& rows = extra ? to.extra : to.main;
      const int token = extra ? tokens_[row] - to.tokens : tokens_[row];
      auto* first =
          reinterpret_cast<Element*>(rows.head(batch_, head_) + token * rows.token_stride) + own_column;
      const int columns = token < 0 ? 0 : to.size - own_column;
#pragma unroll
      for (int column = 0; column < kColumns; column += kQuadColumns) {
        const auto pair = [&](int chunk) {
          return pack_pair<Element>(sums(row, column / 4 + 2 * chunk), sums(row, column / 4 + 2 * chunk + 1));
        };
        const uint4 chunk = transpose_in_quad({pair(0), pair(1), pair(2), pair(3)});
        if (column < columns) __stcs(reinterpret_cast<uint4*>(first + column), chunk);
      }
    }
    __syncwarp();  // else a loop that ends here counts as divergent, and loses its uniform registers
  }

  template <int kColumns>
  TS_DEVICE void store_part(Accumulator<kColumns>& sums, const ResultRows& to, int first_column = 0) const {
    const int own_column = first_column + sums.first_column();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float* first = to.parts + (int64_t{stream_} * to.tokens + tokens_[row]) * to.size + own_column;
      const int columns = tokens_[row] < 0 ? 0 : to.size - own_column;
#pragma unroll
      for (int column = 0; column < sums.kOwnColumns; column += 2) {
        const int offset = sums.column_offset(column);
        if (offset < columns)
          *reinterpret_cast<float2*>(first + offset) = {sums(row, column), sums(row, column + 1)};
      }
    }
    __syncwarp();
  }

  template <class Element, int kColumns>
  TS_DEVICE void store_gradient(Accumulator<kColumns>& sums, const ResultRows& to,
                                int first_column = 0) const {
    if constexpr (Own::kMaySplitSums) {
      if (to.parts != nullptr) return store_part(sums, to, first_column);
    }
    store<Element>(sums, to, first_column);
  }

 private:
  int batch_;
  int head_;
  int stream_;
  int tokens_[2];
};

// Under a mask over sequences.
template <class Mask, int kColumns>
TS_DEVICE void record_maxima(Accumulator<kColumns>& scores, const auto& params, const WorkItem& item,
                             int first_row, Visit visit) {
  const Mask mask(params.mask, item.batch, item.head);
  const auto token = [&](int row) {
    return mask.queries().token(item.tile, first_row + scores.row_in_warp(row));
  };
  raise_block_maxima(params.maxima, scores, params.scores, int64_t{item.stream} * mask.queries().size(),
                     {token(0), token(1)}, mask.keys().origin(visit.tile()));
  __syncwarp();
}

// Writes the LSE of a warp's rows, gives what their output is to be multiplied by, and starts the softmax
// afresh.
template <class Mask>
TS_DEVICE void close_rows(OnlineSoftmax& softmax, const auto& params, const WorkItem item, int first_row,
                          float (&output_scale)[2]) {
  const auto queries = Mask(params.mask, item.batch, item.head).queries();
  const Sinks& sinks = params.sinks;
  const float sink = sinks.data ? sinks.data[item.head * sinks.stride] * kLog2E : -kInfinity;
  float* lse = params.lse + int64_t{item.stream} * query_count(params.mask);
  const OnlineSoftmax::Row rows[] = {softmax.finish(0, sink), softmax.finish(1, sink)};
  // Of the four lanes that share two rows, the first two write one each.
  const uint32_t lane = unhoisted_lane_index();
  const int token = queries.token(item.tile, first_row + lane / 4 + lane % 2 * 8);
  if (token >= 0 && lane % 4 < 2) lse[token] = lane % 2 == 0 ? rows[0].lse : rows[1].lse;
  output_scale[0] = rows[0].output_scale;
  output_scale[1] = rows[1].output_scale;
  softmax = {};
}

}  // namespace tilesieve
