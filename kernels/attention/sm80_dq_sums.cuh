// The fifth product of a warp-level block that owns keys: its share of dQ, added to sums in global memory.
#pragma once

#include "attention/sm80_sweep.cuh"

namespace tilesieve {

// A stage's product needs the dS of all warps, so it waits for the next stage's barrier, and dS has two
// buffers. K must lie at the start of shared memory.
template <class Block>
class DqShare {
  using Element = typename Block::Element;
  static constexpr SweepShape kShape = Block::kShape;

  // A warp's piece of a stage's dQ is square, which reads shared memory least.
  static constexpr int kSide = 32;
  static constexpr int kPiecesDown = kShape.chunk / kSide;

 public:
  TS_DEVICE explicit DqShare(const SweepParams& params) : params_(params) {}

  // This stage's, in which dS takes the place of what the pairs hand over.
  TS_DEVICE char* buffer() const { return buffer(buffer_); }

  // This warp's keys' dS, over their share of the present buffer.
  template <class Scores>
  TS_DEVICE void leave(Scores& d_scores, int first_key) const {
    Block::Mover::put(d_scores, rows_of(buffer_).from_row(first_key));
  }

  TS_DEVICE void end_stage(int batch, int head, const Stage& stage) {
    const int first_query = stage.tile * kSweepMaskTile + stage.first;
    waiting_ = params_.dq_squares.run(batch, head, first_query);
    buffer_ ^= 1;
  }

  // That of the stage before.
  TS_DEVICE void add() const {
    static_assert(kShape.head_size == DqSquares::kChannels && kShape.chunk == DqSquares::kQueries);
    static_assert(kPiecesDown * kShape.head_size / kSide == kShape.warps, "each warp has one piece");
    if (waiting_ < 0) return;
    const int first_query = warp_index() % kPiecesDown * kSide;
    const int first_channel = warp_index() / kPiecesDown * kSide;
    const SharedRows<Element, kShape.head_size> k = {shared_address(Block::memory())};
    Accumulator<kSide> d_q[kSide / kWarpRows];
    multiply_columns<kShape.own_rows()>(d_q, rows_of(buffer_ ^ 1), first_query, k, first_channel);

    float* sums = params_.dq_squares.at(waiting_, first_query, first_channel) + lane_index();
#pragma unroll
    for (int tile = 0; tile < kSide / kWarpRows; ++tile) {
      d_q[tile].for_each([&](float value, int row, int column) {
        const int offset = DqSquares::offset(tile * kWarpRows + 8 * row, d_q[0].column_offset(column));
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sums + offset), "f"(value));
      });
    }
  }

 private:
  TS_DEVICE static char* buffer(int number) {
    return Block::memory() + kShape.handovers_offset(kShape.chunk) + number * kShape.handover_bytes();
  }
  TS_DEVICE static SharedRows<Element, kShape.chunk> rows_of(int number) {
    return {shared_address(buffer(number))};
  }

  const SweepParams& params_;
  int waiting_ = -1;
  int buffer_ = 0;
};

}  // namespace tilesieve
