// Attention's backward pass on mma.sync, as two kernels that each work out the scores. Blocks of the first
// own queries, and those of the second keys, so no gradient but the bias's is summed across blocks. Or the
// second runs alone, and sums dQ.
#pragma once

#include "attention/sm80_key_sums.cuh"

namespace tilesieve {

// The terms of the query that this lane looks after. Lanes that share one split its channels.
template <class Block>
TS_DEVICE RowTerms<1> row_terms(const SweepParams& params, const Block& block, int token) {
  using Mover = typename Block::Mover;
  constexpr int kSharers = kWarpSize / Block::kOwnRows;
  constexpr int kShare = Block::kShape.value_size / kSharers;
  const int lane_column = lane_index() / Block::kOwnRows * kShare;
  const HeadRows out = Mover::from_column(params.out.head(block.batch, block.head), lane_column);
  const HeadRows d_out = Mover::from_column(params.d_out.head(block.batch, block.head), lane_column);
  const float lse = token < 0 ? -kInfinity : params.lse.at(block.batch, block.head, token);
  const float d_lse =
      token < 0 || params.d_lse.data == nullptr ? 0 : params.d_lse.at(block.batch, block.head, token);
  float sum = 0;
#pragma unroll 4
  for (int column = 0; column < kShare; column += Mover::kPieceColumns) {
    const bool exists = token >= 0 && column < out.size;
    sum += Mover::dot(Mover::load(out, token, column, exists), Mover::load(d_out, token, column, exists));
  }
  if constexpr (kSharers > 1) sum += __shfl_xor_sync(kAllLanes, sum, Block::kOwnRows);
  return lse == -kInfinity ? RowTerms<1>{kInfinity, 0} : RowTerms<1>{lse * kLog2E, sum - d_lse};
}

// One head's share, collected in shared memory first if it fits: few entries take many additions.
template <class Block>
class BiasGradient {
 public:
  TS_DEVICE BiasGradient(const SweepParams& params, const Block& block)
      : wanted_(Block::kShape.biased && params.bias.gradient != nullptr && block.slice() == 0),
        collected_(wanted_ && params.bias.shared_offset != 0 ? params.walk.grid.offsets() : 0),
        global_(params.bias.gradient + int64_t{block.head} * params.walk.grid.offsets()),
        shared_(reinterpret_cast<float*>(block.memory() + params.bias.shared_offset)) {
    for (int i = threadIdx.x; i < collected_; i += Block::kShape.threads()) shared_[i] = 0;
  }

  template <class Logits, class Chunk>
  TS_DEVICE void add(const Logits& logits, typename Chunk::Scores& d_s, const Chunk& chunk) const {
    if (collected_ > 0) {
      logits.for_each_entry(d_s, chunk, [&](float term, int entry) { atomicAdd(shared_ + entry, term); });
    } else if (wanted_) {
      logits.for_each_entry(d_s, chunk, [&](float term, int entry) { atomicAdd(global_ + entry, term); });
    }
  }

  TS_DEVICE void send() const {
    if (collected_ > 0) __syncthreads();
    for (int i = threadIdx.x; i < collected_; i += Block::kShape.threads())
      atomicAdd(global_ + i, shared_[i]);
  }

 private:
  bool wanted_;
  int collected_;
  float* global_;
  float* shared_;
};

// One stream's tile. Also leaves each query's terms for the next kernel.
template <class Config>
TS_DEVICE void differentiate_queries(const SweepParams& params, const LogitSweeper<Config>& block,
                                     const typename Config::Walk& walk, int own_token) {
  using Block = LogitSweeper<Config>;
  constexpr int kTiles = Block::kTiles;
  constexpr int kSlice = Config::kShape.head_size / Config::kShape.slices;

  block.template start_loading<Block::kOwnRows>(block.own(), params.q, params.d_out, block.head, own_token);
  const auto fetch = [&](const auto& rows, const Stage& stage, int token) {
    const auto& [k, v] = params.keys[stage.extra];
    block.template start_loading<Block::kFetchedRows>(rows, k, v, block.head / params.heads_per_kv_head,
                                                      token);
  };

  RowTerms<1> terms[kTiles][2];
  const auto find_terms = [&] {
    const RowTerms<1> own = row_terms(params, block, own_token);
    if (own_token >= 0 && lane_index() < Block::kOwnRows && block.slice() == 0) {
      params.scratch.terms<1>(params.scratch.index(block.batch, block.head, own_token)) = own;
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i)
      terms[i / 2][i % 2] = {block.of_row(own.lse2[0], i / 2, i % 2),
                             block.of_row(own.delta[0], i / 2, i % 2)};
  };

  const Logits<Config> logits(params, block, walk, block.head);
  const BiasGradient d_bias(params, block);
  Accumulator<kSlice> d_q[kTiles] = {};
  const auto multiply = [&]<class Chunk>(const Chunk& chunk) {
    typename Chunk::Scores p;
    typename Chunk::Scores d_s;
    multiply_rows(p, block.own().heads, chunk.heads);
    multiply_rows(d_s, block.own().values, chunk.values);
    logits.shape(p, chunk);
    differentiate_softmax<Config>(p, d_s, chunk, params.scores.outer,
                                  [&](int tile, int row, const auto&) { return terms[tile][row]; });
    d_bias.add(logits, d_s, chunk);
    add_weighted_rows(d_q, d_s, chunk.heads, block.slice() * kSlice);
  };
  block.run(walk, fetch, find_terms, multiply);

#pragma unroll
  for (auto& tile : d_q) tile.for_each([&](float& value, int, int) { value *= params.scale; });
  block.store(d_q, params.d_q, own_token);
  d_bias.send();
}

// One stream's tile, over all query heads of its KV head.
template <class Config>
TS_DEVICE void differentiate_keys(const SweepParams& params, const LogitSweeper<Config, TermNotes>& block,
                                  const typename Config::Walk& first_walk, int own_token) {
  using Block = LogitSweeper<Config, TermNotes>;
  using Sums = cuda::std::conditional_t<Config::kShape.paired, PairedKeySums<Config>, KeySums<Config>>;

  const bool extra = first_walk.owns_extra();
  // In dQ a weight of zero would not silence a NaN. All heads then have the same mask.
  const bool wanted = !Config::kShape.sums_dq || first_walk.is_own_key_seen(block.lane_slot());
  Sums sums(params, block, params.keys[extra], wanted ? own_token : -1);
  bool seen = false;
  const int first_head = block.head * params.heads_per_kv_head;
#pragma unroll 1
  for (int head = first_head; head < first_head + params.heads_per_kv_head; ++head) {
    const auto walk = Config::kShape.one_stage ? first_walk : block.walk(head);
    const Logits<Config> logits(params, block, walk, head);
    seen |= walk.is_own_key_seen(block.lane_slot());
    // Padding is all zeros, its terms too, and so adds nothing even if it is not hidden.
    const auto fetch = [&](const auto& rows, const Stage&, int token) {
      block.template start_loading<Block::kFetchedRows>(rows, params.q, params.d_out, head, token);
      if (lane_index() >= Block::kFetchedRows) return;
      const auto& terms = params.scratch.terms<1>(params.scratch.index(block.batch, head, token));
      start_copy<sizeof(terms)>(shared_address(&rows.labels[lane_index()].notes.terms), &terms, token >= 0);
    };
    block.run(
        walk, fetch, [] {}, [&](const auto& chunk) { sums.add(chunk, head, logits, params.scores.outer); });
  }

  // A key that nobody sees may hold anything, but that has reached only its own row.
  const bool some_unseen = __any_sync(kAllLanes, own_token >= 0 && !seen);
  sums.finish([&](auto& tiles, bool is_d_k) {
    const float scale = is_d_k ? params.scale : 1;
#pragma unroll
    for (int tile = 0; tile < Block::kTiles; ++tile) {
      tiles[tile].for_each([&](float& value, int, int) { value *= scale; });
      if (!some_unseen) continue;
      const int counts[] = {block.of_row(int{seen}, tile, 0), block.of_row(int{seen}, tile, 1)};
      tiles[tile].for_each([&](float& value, int row, int) { value = counts[row] ? value : 0; });
    }
    block.store(tiles, is_d_k ? params.d_keys[extra].k : params.d_keys[extra].v, own_token);
  });
}

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_query_gradient(const __grid_constant__ SweepParams params) {
  LogitSweeper<Config>(params).for_each_stream(
      [&](const auto&... place) { differentiate_queries<Config>(params, place...); });
}

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_key_gradient(const __grid_constant__ SweepParams params) {
  LogitSweeper<Config, TermNotes>(params).for_each_stream(
      [&](const auto&... place) { differentiate_keys<Config>(params, place...); }, params.heads_per_kv_head);
}

}  // namespace tilesieve
