// The kernel of every norm, forward and backward: teams sweep over the rows, and an operator says what to sum
// and what to write. Rows wait in shared memory, where each thread reads only what it fetched itself, so the
// only barrier is in a sum.
#pragma once

#include "common/overlap.cuh"
#include "common/sm80_async.cuh"
#include "norm/piece.cuh"
#include "norm/team.cuh"

namespace tilesieve::norm {

// The Row that operators see, at one row after another. Config gives Operator, Element, Parameter, Blocks and
// kShape.
template <class Config>
class Sweeper {
  using Element = typename Config::Element;
  using Parameter = typename Config::Parameter;
  static constexpr TeamShape kShape = Config::kShape;
  static constexpr Uses kUses = Config::Operator::kUses;

  static constexpr int kPieceColumns = kShape.piece_bytes / sizeof(Element);
  static constexpr int kPieces = kShape.elements / kPieceColumns;
  static constexpr int kPieceStep = kShape.lanes * kPieceColumns;  // so that a warp's accesses coalesce
  static constexpr bool kStreamed = kShape.reach == Reach::kStreamed;
  static constexpr int kSumRegisters = kUses.column_sums ? kShape.elements : 0;
  static constexpr int kWeightRegisters = kPieces * ceil_div<int>(kPieceColumns * sizeof(Parameter), 4);
  static constexpr int kOtherRegisters = kUses.column_sums ? 72 : 44;
  static constexpr bool kHoldsWeights =
      kUses.column_weights && !kStreamed &&
      kWeightRegisters + kSumRegisters + kOtherRegisters <= kShape.registers;

  // Weights and their sums need constant indices. PolyNorm's long bodies do better in a loop.
  static constexpr int kPiecesUnrolled = kUses.column_weights ? kPieces : 8 / kPieceColumns;

  using Elements = Piece<Element, kPieceColumns>;
  using Weights = Piece<Parameter, kPieceColumns>;
  using Floats = Piece<float, kPieceColumns>;
  using WarpStage = Elements[kUses.inputs()][kPieces][kWarpSize];
  enum Input { kX, kPartner, kDOut = kUses.partner ? 2 : 1 };

 public:
  TS_DEVICE explicit Sweeper(const SweepParams& params)
      : params_(params), call_(params.call), team_(params), row_(team_.first_row()) {}

  TS_DEVICE void run() {
    await_previous_kernel();
    admit_next_kernel();
    if constexpr (!kStreamed) {
#pragma unroll 1
      for (int stage = 0; stage < kShape.stages; ++stage) fetch(row_ + stage * params_.row_step, stage);
    }
    if constexpr (kHoldsWeights) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) weights_[piece] = load_weights(piece);
    }
    team_.assemble();

    // Teams past the last row still join in the block's barriers.
#pragma unroll 1
    for (int first = team_.block_row(); first < call_.rows; first += params_.row_step) {
      const typename Config::Operator op(call_, lesser(row_, call_.rows - 1));
      await_copies_but<kShape.stages - 1>();
      op.apply(*this);
      if constexpr (!kStreamed) fetch(row_ + kShape.stages * params_.row_step, stage_);
      row_ += params_.row_step;
      if constexpr (kShape.stages > 1) stage_ = stage_ + 1 < kShape.stages ? stage_ + 1 : 0;
    }
    if constexpr (kUses.column_sums && !kStreamed) send_column_sums();
  }

  template <class Terms>
  TS_DEVICE auto sum(Terms terms) {
    decltype(terms({})) sums = {};
    for_each_piece([&](int, const Cell<float>(&cells)[kPieceColumns]) {
#pragma unroll
      for (const Cell<float>& cell : cells) sums += terms(cell);
    });
    return team_.total(sums);
  }

  template <class Work>
  TS_DEVICE void write(Work work) {
    if (row_ >= call_.rows) return;
    auto* const result = reinterpret_cast<Element*>(call_.result.row(call_.axes, row_));
    auto* const partner_result = kUses.partner_result
                                     ? reinterpret_cast<Element*>(call_.partner_result.row(call_.axes, row_))
                                     : nullptr;
    for_each_piece([&](int piece, const Cell<float>(&cells)[kPieceColumns]) {
      float results[kPieceColumns];
      float partner_results[kPieceColumns];
      float d_weights[kPieceColumns];
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) {
        const Results<float> found = work(cells[i]);
        results[i] = found.result;
        partner_results[i] = found.partner_result;
        d_weights[i] = found.d_weight;
      }
      if constexpr (kUses.column_sums) add_to_column_sums(piece, d_weights);
      if (!exists(piece)) return;
      *piece_of<Elements>(result, piece) = Elements::of(results);
      if constexpr (kUses.partner_result)
        *piece_of<Elements>(partner_result, piece) = Elements::of(partner_results);
    });
  }

  TS_DEVICE static float rounded(float value) { return static_cast<float>(static_cast<Element>(value)); }
  TS_DEVICE bool leads() const { return team_.is_led_here() && row_ < call_.rows; }

 private:
  template <class T>
  TS_DEVICE static T* shared_memory() {
    extern __shared__ __align__(128) char dynamic_memory[];
    return reinterpret_cast<T*>(dynamic_memory);
  }

  TS_DEVICE static Elements& staged(int stage, int input, int piece) {
    return shared_memory<WarpStage>()[threadIdx.x / kWarpSize * kShape.stages + stage][input][piece]
                                     [lane_index()];
  }

  TS_DEVICE int column_in_block() const {
    return team_.warp_column() + threadIdx.x % kShape.lanes * kPieceColumns;
  }
  TS_DEVICE int first_column() const {
    return (kStreamed ? segment_ : team_.block) * team_.block_columns() + column_in_block();
  }
  TS_DEVICE bool exists(int piece) const { return piece * kPieceStep < call_.width - first_column(); }

  template <class Pieces, class T>
  TS_DEVICE Pieces* piece_of(T* row, int piece) const {
    __builtin_assume(__isGlobal(row));
    return reinterpret_cast<Pieces*>(row + first_column() + piece * kPieceStep);
  }

  TS_DEVICE void fetch(int row, int stage) const {
    if (row < call_.rows && (!kUses.routing || call_.routing.has_expert(row))) {
      const auto fetch_input = [&](Input input, const RowTensor& tensor) {
        const auto* start = reinterpret_cast<const Element*>(tensor.row(call_.axes, row));
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          start_copy<kShape.piece_bytes>(shared_address(&staged(stage, input, piece)),
                                         piece_of<const Elements>(start, piece), exists(piece));
        }
      };
      fetch_input(kX, call_.x);
      if constexpr (kUses.partner) fetch_input(kPartner, call_.partner);
      if constexpr (kUses.d_out) fetch_input(kDOut, call_.d_out);
    }
    end_copy_group();
  }

  TS_DEVICE Weights load_weights(int piece) const {
    const auto* weight = static_cast<const Parameter*>(call_.weight);
    return weight != nullptr && exists(piece) ? *piece_of<const Weights>(weight, piece) : Weights::filled(1);
  }

  // What `visit` does not use is never loaded.
  template <class Visit>
  TS_DEVICE void for_each_piece(Visit visit) {
#pragma unroll 1
    for (segment_ = 0; segment_ < (kStreamed ? params_.segments : 1); ++segment_) {
      if constexpr (kStreamed) {
        fetch(row_, 0);
        await_copies();
      }
#pragma unroll kPiecesUnrolled
      for (int piece = 0; piece < kPieces; ++piece) {
        if (kPiecesUnrolled < kPieces && !exists(piece)) break;
        const Elements x = staged(stage_, kX, piece);
        const Elements partner = staged(stage_, kUses.partner ? kPartner : kX, piece);
        const Elements d_out = staged(stage_, kUses.d_out ? kDOut : kX, piece);
        if constexpr (kHoldsWeights) weights_[piece].keep_packed();
        const Weights weights = kHoldsWeights ? weights_[piece] : load_weights(piece);
        Cell<float> cells[kPieceColumns];
#pragma unroll
        for (int i = 0; i < kPieceColumns; ++i) cells[i] = {x[i], partner[i], d_out[i], weights[i]};
        visit(piece, cells);
      }
    }
  }

  TS_DEVICE float* own_terms() const {
    return static_cast<float*>(call_.terms) + int64_t{team_.group} * params_.term_stride;
  }

  TS_DEVICE void add_to_column_sums(int piece, float (&terms)[kPieceColumns]) {
    if constexpr (kStreamed) {
      Floats& sums = *piece_of<Floats>(own_terms(), piece);
      const Floats before = row_ == team_.first_row() ? Floats::filled(0) : sums;
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) terms[i] += before[i];
      sums = Floats::of(terms);
    } else {
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) {
        column_sums_[piece][i] += terms[i];
        asm volatile("" : "+f"(column_sums_[piece][i]));  // else the terms wait for the row's end, and spill
      }
    }
  }

  // The block's teams add theirs up first, in the memory that held the rows.
  TS_DEVICE void send_column_sums() const {
    const int columns = team_.block_columns();
    float* const own = shared_memory<float>() + team_.in_block * columns + column_in_block();
    __syncthreads();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      *reinterpret_cast<Floats*>(own + piece * kPieceStep) = Floats::of(column_sums_[piece]);
    __syncthreads();
    for (int quad = threadIdx.x; quad < columns / 4; quad += blockDim.x) {
      float4 sum = {};
      for (int team = 0; team < params_.block_teams; ++team)
        sum += shared_memory<float4>()[team * columns / 4 + quad];
      reinterpret_cast<float4*>(own_terms() + team_.block * columns)[quad] = sum;
    }
  }

  const SweepParams& params_;
  const Params& call_;
  Team<kShape, typename Config::Blocks> team_;
  int row_;
  int stage_ = 0;
  int segment_ = 0;
  Weights weights_[kPieces];
  float column_sums_[kPieces][kPieceColumns] = {};
};

template <class Config>
__global__ void __maxnreg__(Config::kShape.registers) sweep(const __grid_constant__ SweepParams params) {
  Sweeper<Config>(params).run();
}

}  // namespace tilesieve::norm
