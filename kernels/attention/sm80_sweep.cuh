// What all warp-level attention kernels share: a block's place, its shared memory, and the loop in which one
// stage of others arrives while each warp multiplies its run of the stage before.
#pragma once

#include "attention/sm80_walks.cuh"
#include "common/sm80_copy.cuh"
#include "common/sm80_mma.cuh"

namespace tilesieve {

struct NoNotes {
  TS_DEVICE void describe(const auto& /*params*/, const auto& /*walk*/, const auto& /*other*/) {}
};

// Config gives Element, Walk and kShape. Notes travel with each of the others; what their `describe` writes
// must hold for every stream.
template <class Config, class Notes, class Params = SweepParams>
class Sweeper {
 public:
  using Element = typename Config::Element;
  using Walk = typename Config::Walk;
  static constexpr SweepShape kShape = Config::kShape;
  using Mover = RowMover<Element, kShape.piece_bytes>;

  static constexpr int kTiles = kShape.warp_tiles;
  static constexpr int kOwnRows = kShape.warp_rows();
  static constexpr int kFetchedRows = kShape.fetched_rows();

  struct Forgotten {};
  union alignas(8) Label {
    struct {
      [[no_unique_address]] Notes notes;
      union {
        uint32_t words[Walk::Met::kWords];
        uint16_t tiles[2 * Walk::Met::kWords];
      } hidden;
      [[no_unique_address]] cuda::std::conditional_t<kShape.one_stage, int, Forgotten> token;
    };
    char bytes[kShape.label_bytes()];
  };
  static_assert(sizeof(Label) == kShape.label_bytes(), "the host must know the size");

  // Some tokens' rows. The own ones have no labels.
  struct Rows {
    SharedRows<Element, kShape.head_columns()> heads;
    SharedRows<Element, kShape.value_columns()> values;
    Label* labels;

    TS_DEVICE Rows from(int row) const { return {heads.from_row(row), values.from_row(row), labels + row}; }
  };

  // kWidth others, as the columns of a warp's scores.
  template <int kWidth>
  struct Chunk : Rows {
    using Scores = Accumulator<kWidth>[kTiles];

    const Stage& stage;
    int first_tile;
    int first_row;  // of the stage

    // Calls visit(tile, row, column, notes, is_hidden) for this thread's scores. is_hidden means nothing
    // unless the stage is partial.
    template <class Visit>
    TS_DEVICE void for_each(Visit visit) const {
      using Layout = Accumulator<kWidth>;
      const Label* first = this->labels + unhoisted(Layout::first_column());
#pragma unroll
      for (int column = 0; column < Layout::kOwnColumns; ++column) {
        const Label& label = first[Layout::column_offset(column)];
        const Notes notes = label.notes;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint32_t hidden = label.hidden.tiles[first_tile + tile];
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

  TS_DEVICE explicit Sweeper(const Params& params) : params_(params), warp_(warp_index()) {}

  // Calls work(*this, walk, own_token), with the token in this lane's slot. Of a stream's `heads` query
  // heads, the first decides which tile the block owns, and has this walk.
  template <class Work>
  TS_DEVICE void for_each_stream(Work work, int heads = 1) {
    const Streams& streams = params_.walk.streams;
    auto [stream, rank] = streams.place(blockIdx.x, params_.walk.tiles);
    enter(stream);
    tile_ = Walk::tile_at(params_.walk, batch, head * heads, rank);
    const Walk first_walk = walk(head * heads);
    const int own_token = first_walk.own_token(lane_slot());
    if constexpr (kShape.one_stage) label_only_stage(first_walk);
#pragma unroll 1
    while (true) {
      work(*this, first_walk, own_token);
      stream += streams.count;
      if (!kShape.one_stage || stream >= params_.walk.all_streams) return;
      enter(stream);
    }
  }

  TS_DEVICE Walk walk(int query_head) const { return {params_.walk, batch, query_head, tile_}; }

  TS_DEVICE static char* memory() {
    extern __shared__ __align__(128) char dynamic_memory[];
    return dynamic_memory;
  }

  // This warp's. One of a pair has only the first matrix.
  TS_DEVICE Rows own() const {
    const uint32_t start = shared_address(memory()) + warp_ * (kShape.own_bytes() / kShape.warps);
    return {{start}, {start + kOwnRows * decltype(Rows::heads)::kRowBytes}};
  }

  TS_DEVICE static int slice() { return kShape.slices > 1 ? blockIdx.y : 0; }

  // Each lane looks after one of its warp's own slots, and hands what it knows to those who have its scores.
  TS_DEVICE int lane_slot() const { return first_tile() * kWarpRows + lane_index() % kOwnRows; }

  template <class T>
  TS_DEVICE static T of_row(T lane_value, int tile, int row) {
    return __shfl_sync(kAllLanes, lane_value, tile * kWarpRows + Accumulator<8>::row_in_warp(row));
  }

  // Q and dO, or K and V.
  template <int kRows>
  TS_DEVICE void start_loading(const Rows& rows, const StridedRows& heads, const StridedRows& values,
                               int of_head, int lane_token) const {
    Mover::template start_loading<kRows>(rows.heads, heads.head(batch, of_head), lane_token);
    Mover::template start_loading<kRows>(rows.values, values.head(batch, of_head), lane_token);
  }

  // Writes this block's slice of a result's channels, and spoils the own rows.
  template <int kSlice>
  TS_DEVICE void store(Accumulator<kSlice> (&sums)[kTiles], const StridedRows& to, int lane_token) const {
    Mover::store(sums, own().heads.start, to.head(batch, head).from_channel(slice() * kSlice), lane_token);
  }

  // fetch(rows, stage, lane_token) starts loading kFetchedRows rows. meanwhile() runs while the first stage
  // is on its way, with whatever was asked for before it. multiply(chunk) runs for each of this warp's
  // chunks.
  template <class Fetch, class Meanwhile, class Multiply>
  TS_DEVICE void run(Walk walk, Fetch fetch, Meanwhile meanwhile, Multiply multiply) const {
    __syncthreads();  // an earlier run may still be reading
    if constexpr (kShape.one_stage) {
      const Stage stage = {.rows = only_stage_rows_, .partial = true};
      for_each_share(stage, [&](int first) {
        const Rows rows = others().from(first);
        fetch(rows, stage, rows.labels[lane_index() % kFetchedRows].token);
      });
      meanwhile();
      await_stage();
      multiply_run(others(), stage, only_run_, multiply);
    } else {
      const auto buffer = [&](uint32_t number) {
        return others().from(number % kShape.stages() * params_.walk.stage_rows);
      };
      Stage stage = {};
      for (uint32_t number = 0;; ++number) {
        const Stage next = walk.after(stage);
        if (kShape.one_buffer && number > 0) {
          multiply_run(others(), stage, walk.warp_rows(stage), multiply);
          if (next.rows == 0) return;
          __syncthreads();
        }
        for_each_share(next, [&](int first) {
          const Rows rows = buffer(number).from(first);
          const auto other = walk.template meet<kFetchedRows>(next, first);
          fetch(rows, next, other.token);
          label(rows, walk, other);
        });
        if (number == 0) {
          meanwhile();
        } else if constexpr (!kShape.one_buffer) {
          multiply_run(buffer(number - 1), stage, walk.warp_rows(stage), multiply);
          if (next.rows == 0) return;
        }
        await_stage();
        stage = next;
      }
    }
  }

  int batch;
  int head;  // of the own side

 private:
  TS_DEVICE static int filled(int rows) { return ceil_div<uint32_t>(rows, Walk::kGrain) * Walk::kGrain; }

  TS_DEVICE int first_tile() const { return (kShape.paired ? warp_ % kShape.owners() : warp_) * kTiles; }

  TS_DEVICE static void await_stage() {
    await_copies();
    __syncthreads();
  }

  TS_DEVICE void enter(int stream) {
    batch = params_.walk.streams.batch(stream);
    head = stream % params_.walk.streams.per_batch;
  }

  TS_DEVICE Rows others() const {
    const uint32_t count = kShape.stages() * params_.walk.stage_rows;
    const uint32_t values = kShape.own_bytes() + count * decltype(Rows::heads)::kRowBytes;
    const uint32_t labels = values + count * decltype(Rows::values)::kRowBytes;
    const uint32_t start = shared_address(memory());
    return {{start + kShape.own_bytes()}, {start + values}, reinterpret_cast<Label*>(memory() + labels)};
  }

  // Calls use(first_row) for each kFetchedRows rows that are this warp's to bring in.
  template <class Use>
  TS_DEVICE void for_each_share(const Stage& stage, Use use) const {
#pragma unroll 1
    for (int first = warp_ * kFetchedRows; first < filled(stage.rows); first += kShape.warps * kFetchedRows) {
      use(first);
      __syncwarp();  // else the loop counts as divergent, and the walk loses its uniform registers
    }
  }

  TS_DEVICE void label(const Rows& rows, const Walk& walk, const typename Walk::Met& other) const {
    if (lane_index() >= kFetchedRows) return;
    Label& label = rows.labels[lane_index()];
#pragma unroll
    for (int word = 0; word < other.kWords; ++word) label.hidden.words[word] = other.hidden[word];
    if constexpr (kShape.one_stage) label.token = other.token;
    label.notes.describe(params_, walk, other);
  }

  TS_DEVICE void label_only_stage(const Walk& walk) {
    const Stage stage = walk.after({});
    for_each_share(stage, [&](int first) {
      label(others().from(first), walk, walk.template meet<kFetchedRows>(stage, first));
    });
    only_stage_rows_ = stage.rows;
    only_run_ = walk.warp_rows(stage);
  }

  // A run that would overhang the stage starts earlier instead. What it gains so is hidden.
  template <class Multiply>
  TS_DEVICE void multiply_run(Rows rows, const Stage& stage, Range run, Multiply multiply) const {
    if (run.empty()) return;
    int left = filled(run.end - run.begin);
    const int end = lesser(run.begin + left, filled(stage.rows));
    rows = rows.from(lesser(run.begin, filled(stage.rows) - left));
#pragma unroll 1
    for (; left >= kShape.chunk; left -= kShape.chunk, rows = rows.from(kShape.chunk))
      multiply(Chunk<kShape.chunk>{rows, stage, first_tile(), end - left});
    if constexpr (Walk::kGrain < kShape.chunk) {
#pragma unroll 1
      for (; left > 0; left -= Walk::kGrain, rows = rows.from(Walk::kGrain))
        multiply(Chunk<Walk::kGrain>{rows, stage, first_tile(), end - left});
    }
  }

  const Params& params_;
  const int warp_;
  int tile_;
  int only_stage_rows_;
  Range only_run_;
};

}  // namespace tilesieve
