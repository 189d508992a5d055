// Attention's forward pass on mma.sync, for any GPU from sm_80 up. A block owns queries.
#pragma once

#include "attention/block_maxima.cuh"
#include "attention/sm80_logits.cuh"

namespace tilesieve {

// Under a mask over sequences.
template <class Block, class Chunk>
TS_DEVICE void record_maxima(const SweepParams& params, const Block& block, typename Chunk::Scores& scores,
                             const Chunk& chunk, int own_token) {
  if (block.slice() != 0) return;
  const int64_t stream = block.batch * params.walk.streams.per_batch + block.head;
  const int first_key = chunk.stage.tile * kSweepMaskTile + chunk.stage.first + chunk.first_row;
#pragma unroll
  for (int tile = 0; tile < Block::kTiles; ++tile) {
    raise_block_maxima(params.maxima, scores[tile], params.scores, stream * params.walk.mask.query_length,
                       {block.of_row(own_token, tile, 0), block.of_row(own_token, tile, 1)}, first_key);
  }
}

// One stream's tile. Config also gives kRecordsMaxima.
template <class Config>
TS_DEVICE void attend(const SweepParams& params, const LogitSweeper<Config>& block,
                      const typename Config::Walk& walk, int own_token) {
  using Block = LogitSweeper<Config>;
  using Mover = typename Block::Mover;
  constexpr int kTiles = Block::kTiles;
  constexpr int kSlice = Config::kShape.value_columns();

  Mover::template start_loading<Block::kOwnRows>(block.own().heads, params.q.head(block.batch, block.head),
                                                 own_token);
  const int kv_head = block.head / params.heads_per_kv_head;
  const auto fetch = [&](const auto& rows, const Stage& stage, int token) {
    const auto& [k, v] = params.keys[stage.extra];
    Mover::template start_loading<Block::kFetchedRows>(rows.heads, k.head(block.batch, kv_head), token);
    Mover::template start_loading<Block::kFetchedRows>(
        rows.values, v.head(block.batch, kv_head).from_channel(block.slice() * kSlice), token);
  };

  const Logits<Config> logits(params, block, walk, block.head);
  OnlineSoftmax softmax[kTiles];
  Accumulator<kSlice> output[kTiles] = {};
  const auto multiply = [&]<class Chunk>(const Chunk& chunk) {
    typename Chunk::Scores scores;
    multiply_rows(scores, block.own().heads, chunk.heads);
    logits.shape(scores, chunk);
    chunk.hide(scores, -kInfinity);
    if constexpr (Config::kRecordsMaxima) record_maxima(params, block, scores, chunk, own_token);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float decay[2];
      if (softmax[tile].rebase(scores[tile], params.scores.outer, decay)) {
        output[tile].for_each([&](float& value, int row, int) { value *= decay[row]; });
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      softmax[tile].template weigh<0, kIntMax>(scores[tile], params.scores.outer);
    add_weighted_rows(output, scores, chunk.values);
  };
  block.run(walk, fetch, [] {}, multiply);

  const Sinks& sinks = params.sinks;
  const float sink = sinks.data ? sinks.data[block.head * sinks.stride] * kLog2E : -kInfinity;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const OnlineSoftmax::Row rows[] = {softmax[tile].finish(0, sink), softmax[tile].finish(1, sink)};
    output[tile].for_each([&](float& value, int row, int) { value *= rows[row].output_scale; });
    // Of the four lanes that share two rows, the first two write one each.
    const int row = lane_index() % 2;
    const int token = block.of_row(own_token, tile, row);
    if (token >= 0 && lane_index() % 4 < 2 && block.slice() == 0)
      params.lse.at(block.batch, block.head, token) = row == 0 ? rows[0].lse : rows[1].lse;
  }
  block.store(output, params.out, own_token);
}

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_forward(const __grid_constant__ SweepParams params) {
  LogitSweeper<Config>(params).for_each_stream(
      [&](const auto&... place) { attend<Config>(params, place...); });
}

}  // namespace tilesieve
