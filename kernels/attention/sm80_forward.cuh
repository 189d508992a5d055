// Attention's forward pass on mma.sync, for any GPU from sm_80 up. A block owns queries.
#pragma once

#include "attention/sm80_logits.cuh"

namespace tilesieve {

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_forward(const __grid_constant__ SweepParams params) {
  using Block = LogitSweeper<Config>;
  using Element = typename Block::Element;
  using Mover = typename Block::Mover;
  constexpr int kTiles = Block::kTiles;
  constexpr int kHeadSize = Config::kShape.head_size;
  constexpr int kSlice = Config::kShape.value_size / Config::kShape.slices;

  const Block block(params.walk);
  auto walk = block.walk(block.head);
  const int own_token = walk.own_token(block.lane_slot());
  Mover::template start_loading<Block::kOwnRows, kHeadSize>(
      block.own(), params.q.head(block.batch, block.head), own_token);

  const int kv_head = block.head / params.heads_per_kv_head;
  const auto fetch = [&](auto* rows, const Stage& stage, int token) {
    const auto& [k, v] = params.keys[stage.extra];
    Mover::template start_loading<Block::kFetchedRows, kHeadSize>(rows, k.head(block.batch, kv_head), token);
    Mover::template start_loading<Block::kFetchedRows, kSlice, kHeadSize>(
        rows, v.head(block.batch, kv_head).from_channel(block.slice() * kSlice), token);
  };

  const Logits<Config> logits(params, block, walk, block.head);
  OnlineSoftmax softmax[kTiles];
  Accumulator<kSlice> output[kTiles] = {};
  const auto attend = [&]<class Chunk>(const Chunk& chunk) {
    typename Chunk::Scores scores;
    multiply_rows<Element, kHeadSize>(scores, block.own(), chunk.rows);
    logits.shape(scores, chunk);
    chunk.hide(scores, -kInfinity);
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
    add_weighted_rows<Element>(output, scores, chunk.rows, kHeadSize);
  };
  block.run(walk, fetch, [&](auto& notes, const auto& key) { logits.annotate(notes, key); }, [] {}, attend);

  const Sinks& sinks = params.sinks;
  const float sink = sinks.data ? sinks.data[block.head * sinks.stride] * kLog2E : -kInfinity;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const OnlineSoftmax::Row rows[] = {softmax[tile].finish(0, sink), softmax[tile].finish(1, sink)};
    output[tile].for_each([&](float& value, int row, int) { value *= rows[row].output_scale; });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = block.of_row(own_token, tile, row);
      if (token >= 0 && lane_index() % 4 == 0 && block.slice() == 0)
        params.lse.at(block.batch, block.head, token) = rows[row].lse;
    }
  }
  Mover::store(output, block.own(),
               params.out.head(block.batch, block.head).from_channel(block.slice() * kSlice), own_token);
}

}  // namespace tilesieve
