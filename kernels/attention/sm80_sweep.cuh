// What all warp-level attention kernels share: a block's place, its shared memory, and the loop in which one
// stage of others arrives while each warp multiplies its run of the stage before.
#pragma once

#include "attention/sm80_walks.cuh"
#include "common/sm80_copy.cuh"
#include "common/sm80_mma.cuh"

namespace tilesieve {

struct NoNotes {};

// Config gives Element, Walk and kShape. Notes travel with each of the others.
template <class Config, class Notes>
class Sweeper {
 public:
  using Element = typename Config::Element;
  using Walk = typename Config::Walk;
  static constexpr SweepShape kShape = Config::kShape;
  using Mover = RowMover<Element, kShape.piece_bytes>;

  static constexpr int kTiles = kShape.warp_tiles;
  static constexpr int kOwnRows = kShape.warp_rows();
  static constexpr int kFetchedRows = kShape.fetched_rows();

  struct alignas(16) OwnRow {
    Element values[kShape.own_columns()];
    char padding[16];
  };

  union alignas(16) OtherRow {
    struct {
      Element values[kShape.other_columns()];
      union {
        uint32_t words[Walk::Met::kWords];
        uint16_t tiles[2 * Walk::Met::kWords];
      } hidden;
      [[no_unique_address]] Notes notes;
    };
    char bytes[kShape.other_row_bytes()];
  };
  static_assert(sizeof(OwnRow) == kShape.own_row_bytes() && sizeof(OtherRow) == kShape.other_row_bytes(),
                "the host must know the sizes");

  // kWidth others, as the columns of a warp's scores.
  template <int kWidth>
  struct Chunk {
    using Scores = Accumulator<kWidth>[kTiles];

    const OtherRow* rows;
    const Stage& stage;
    int first_tile;

    // Calls visit(tile, row, column, notes, is_hidden) for this thread's scores. is_hidden means nothing
    // unless the stage is partial.
    template <class Visit>
    TS_DEVICE void for_each(Visit visit) const {
      using Layout = Accumulator<kWidth>;
#pragma unroll
      for (int column = 0; column < Layout::kOwnColumns; ++column) {
        const OtherRow& other = rows[Layout::first_column() + Layout::column_offset(column)];
        const Notes notes = other.notes;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint32_t hidden = other.hidden.tiles[first_tile + tile];
#pragma unroll
          for (int row = 0; row < 2; ++row)
            visit(tile, row, column, notes, (hidden & 1U << Layout::row_in_warp(row)) != 0);
        }
      }
    }

    TS_DEVICE void hide(Scores& scores, float value) const {
      if (!stage.partial) return;
      for_each([&](int tile, int row, int column, Notes, bool hidden) {
        if (hidden) scores[tile](row, column) = value;
      });
    }
  };

  // The first of `heads` query heads decides which tile the block owns.
  TS_DEVICE Sweeper(const WalkParams& params, int heads = 1) : params_(params), warp_(warp_index()) {
    const auto [stream, rank] = params.streams.place(blockIdx.x, params.tiles);
    batch = params.streams.batch(stream);
    head = stream % params.streams.per_batch;
    tile_ = Walk::tile_at(params, batch, head * heads, rank);
  }

  TS_DEVICE Walk walk(int query_head) const { return {params_, batch, query_head, tile_}; }

  TS_DEVICE static char* memory() {
    extern __shared__ __align__(16) char dynamic_memory[];
    return dynamic_memory;
  }

  TS_DEVICE OwnRow* own() const { return reinterpret_cast<OwnRow*>(memory()) + warp_ * kOwnRows; }
  TS_DEVICE static int slice() { return kShape.slices > 1 ? blockIdx.y : 0; }

  // Each lane looks after one of its warp's own slots, and hands what it knows to those who have its scores.
  TS_DEVICE int lane_slot() const { return warp_ * kOwnRows + lane_index() % kOwnRows; }

  template <class T>
  TS_DEVICE static T of_row(T lane_value, int tile, int row) {
    return __shfl_sync(kAllLanes, lane_value, tile * kWarpRows + Accumulator<8>::row_in_warp(row));
  }

  // Rows of Q and dO, or of K and V, side by side.
  template <int kRows, class Row>
  TS_DEVICE void start_loading_pairs(Row* rows, const StridedRows& first, const StridedRows& second,
                                     int of_head, int lane_token) const {
    Mover::template start_loading<kRows, kShape.head_size>(rows, first.head(batch, of_head), lane_token);
    Mover::template start_loading<kRows, kShape.value_size, kShape.head_size>(
        rows, second.head(batch, of_head), lane_token);
  }

  // fetch(rows, stage, lane_token) starts loading kFetchedRows rows, and annotate(notes, other) fills in one
  // row's notes. meanwhile() runs while the first stage is on its way, with whatever was asked for before it.
  // multiply(chunk) runs for each of this warp's chunks.
  template <class Fetch, class Annotate, class Meanwhile, class Multiply>
  TS_DEVICE void run(Walk& walk, Fetch fetch, Annotate annotate, Meanwhile meanwhile,
                     Multiply multiply) const {
    auto* buffers = reinterpret_cast<OtherRow*>(memory() + kShape.own_rows() * sizeof(OwnRow));
    Stage stage = {};
    for (uint32_t number = 0;; ++number) {
      const Stage next = walk.after(stage);
      OtherRow* rows = buffers + number % 2 * params_.stage_rows;
#pragma unroll 1
      for (int first = warp_ * kFetchedRows; first < filled(next.rows);
           first += kShape.warps * kFetchedRows) {
        const auto other = walk.template meet<kFetchedRows>(next, first);
        fetch(rows + first, next, other.token);
        if (lane_index() < kFetchedRows) {
          OtherRow& row = rows[first + lane_index()];
#pragma unroll
          for (int word = 0; word < other.kWords; ++word) row.hidden.words[word] = other.hidden[word];
          annotate(row.notes, other);
        }
        __syncwarp();  // else the loop counts as divergent, and the walk loses its uniform registers
      }
      if (number == 0) {
        meanwhile();
      } else {
        multiply_run(buffers + (number - 1) % 2 * params_.stage_rows, stage, walk.warp_rows(stage), multiply);
        if (next.rows == 0) return;
      }
      await_copies();
      __syncthreads();
      stage = next;
    }
  }

  int batch;
  int head;  // of the own side

 private:
  TS_DEVICE static int filled(int rows) { return ceil_div<uint32_t>(rows, Walk::kGrain) * Walk::kGrain; }

  // A run that would overhang the stage starts earlier instead. What it gains so is hidden.
  template <class Multiply>
  TS_DEVICE void multiply_run(const OtherRow* rows, const Stage& stage, Range run, Multiply multiply) const {
    if (run.empty()) return;
    int left = filled(run.end - run.begin);
    rows += lesser(run.begin, filled(stage.rows) - left);
#pragma unroll 1
    for (; left >= kShape.chunk; left -= kShape.chunk, rows += kShape.chunk)
      multiply(Chunk<kShape.chunk>{rows, stage, warp_ * kTiles});
    if constexpr (Walk::kGrain < kShape.chunk) {
#pragma unroll 1
      for (; left > 0; left -= Walk::kGrain, rows += Walk::kGrain)
        multiply(Chunk<Walk::kGrain>{rows, stage, warp_ * kTiles});
    }
  }

  const WalkParams& params_;
  const int warp_;
  int tile_;
};

}  // namespace tilesieve
