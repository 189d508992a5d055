// Attention's backward pass on mma.sync, as two kernels that each work out the scores. Blocks of the first
// own queries, and those of the second keys, so no gradient but the bias's is summed across blocks.
#pragma once

#include "attention/sm80_logits.cuh"

namespace tilesieve {

struct TermNotes {
  RowTerms<1> terms;
};

// Turns logits into P, and dP into dS. terms_of(tile, row, notes) gives a pair's query's terms.
template <class Config, class Chunk, class TermsOf>
TS_DEVICE void differentiate_softmax(typename Chunk::Scores& p, typename Chunk::Scores& d_p,
                                     const Chunk& chunk, float to_logit, TermsOf terms_of) {
  constexpr bool kSoftcapped = Config::kScoreForm == ScoreForm::kSoftcapped;
  chunk.hide(p, -kInfinity);
  chunk.for_each([&](int tile, int row, int column, const auto& notes, bool) {
    const RowTerms<1> terms = terms_of(tile, row, notes);
    float& x = p[tile](row, column);
    const float slope = kSoftcapped ? __saturatef(1 - x * x) : 1;
    x = fast_exp2(x * to_logit - terms.lse2[0]);
    d_p[tile](row, column) = x * ((d_p[tile](row, column) - terms.delta[0]) * slope);
  });
}

// The terms of the query that this lane looks after. Lanes that share one split its channels.
template <class Block>
TS_DEVICE RowTerms<1> row_terms(const SweepParams& params, const Block& block, int token) {
  using Mover = typename Block::Mover;
  constexpr int kSharers = kWarpSize / Block::kOwnRows;
  const HeadRows out = params.out.head(block.batch, block.head);
  const HeadRows d_out = params.d_out.head(block.batch, block.head);
  const float lse = token < 0 ? -kInfinity : params.lse.at(block.batch, block.head, token);
  const float d_lse =
      token < 0 || params.d_lse.data == nullptr ? 0 : params.d_lse.at(block.batch, block.head, token);
  float sum = 0;
#pragma unroll 4
  for (int first = 0; first < Block::kShape.value_size; first += kSharers * Mover::kPieceColumns) {
    const int column = first + lane_index() / Block::kOwnRows * Mover::kPieceColumns;
    const auto load = [&](const HeadRows& rows) {
      return token >= 0 && column < rows.size ? *Mover::piece(rows, token, column) : typename Mover::Piece{};
    };
    const auto left = load(out);
    const auto right = load(d_out);
#pragma unroll
    for (int i = 0; i < Mover::kPieceColumns; ++i)
      sum = fmaf(float{left.values[i]}, float{right.values[i]}, sum);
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

// Also leaves each query's terms for the next kernel.
template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_query_gradient(const __grid_constant__ SweepParams params) {
  using Block = LogitSweeper<Config>;
  using Element = typename Block::Element;
  using Mover = typename Block::Mover;
  constexpr int kTiles = Block::kTiles;
  constexpr int kHeadSize = Config::kShape.head_size;
  constexpr int kValueSize = Config::kShape.value_size;
  constexpr int kSlice = kHeadSize / Config::kShape.slices;

  const Block block(params.walk);
  auto walk = block.walk(block.head);
  const int own_token = walk.own_token(block.lane_slot());
  block.template start_loading_pairs<Block::kOwnRows>(block.own(), params.q, params.d_out, block.head,
                                                      own_token);

  const auto fetch = [&](auto* rows, const Stage& stage, int token) {
    const auto& [k, v] = params.keys[stage.extra];
    block.template start_loading_pairs<Block::kFetchedRows>(rows, k, v, block.head / params.heads_per_kv_head,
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
  const auto differentiate = [&]<class Chunk>(const Chunk& chunk) {
    typename Chunk::Scores p;
    typename Chunk::Scores d_s;
    multiply_rows<Element, kHeadSize>(p, block.own(), chunk.rows);
    multiply_rows<Element, kValueSize, kHeadSize>(d_s, block.own(), chunk.rows);
    logits.shape(p, chunk);
    differentiate_softmax<Config>(p, d_s, chunk, params.scores.outer,
                                  [&](int tile, int row, const auto&) { return terms[tile][row]; });
    d_bias.add(logits, d_s, chunk);
    add_weighted_rows<Element>(d_q, d_s, chunk.rows, block.slice() * kSlice);
  };
  block.run(
      walk, fetch, [&](auto& notes, const auto& key) { logits.annotate(notes, key); }, find_terms,
      differentiate);

#pragma unroll
  for (auto& tile : d_q) tile.for_each([&](float& value, int, int) { value *= params.scale; });
  Mover::store(d_q, block.own(),
               params.d_q.head(block.batch, block.head).from_channel(block.slice() * kSlice), own_token);
  d_bias.send();
}

// Scores are transposed here, keys by queries. A block goes through all query heads of its KV head.
template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    sm80_key_gradient(const __grid_constant__ SweepParams params) {
  using Block = LogitSweeper<Config, TermNotes>;
  using Element = typename Block::Element;
  using Mover = typename Block::Mover;
  constexpr int kTiles = Block::kTiles;
  constexpr int kHeadSize = Config::kShape.head_size;
  constexpr int kValueSize = Config::kShape.value_size;
  constexpr int kKeySlice = kHeadSize / Config::kShape.slices;
  constexpr int kValueSlice = kValueSize / Config::kShape.slices;

  const Block block(params.walk, params.heads_per_kv_head);
  const int first_head = block.head * params.heads_per_kv_head;
  const auto first_walk = block.walk(first_head);
  const int own_token = first_walk.own_token(block.lane_slot());
  const bool extra = first_walk.owns_extra();
  block.template start_loading_pairs<Block::kOwnRows>(block.own(), params.keys[extra].k, params.keys[extra].v,
                                                      block.head, own_token);

  Accumulator<kKeySlice> d_k[kTiles] = {};
  Accumulator<kValueSlice> d_v[kTiles] = {};
#pragma unroll 1
  for (int head = first_head; head < first_head + params.heads_per_kv_head; ++head) {
    auto walk = block.walk(head);
    const Logits<Config> logits(params, block, walk, head);
    const auto fetch = [&](auto* rows, const Stage&, int token) {
      block.template start_loading_pairs<Block::kFetchedRows>(rows, params.q, params.d_out, head, token);
    };
    // Padding is all zeros, its terms too, and so adds nothing even if it is not hidden.
    const auto annotate = [&](auto& notes, const auto& query) {
      const auto& terms = params.scratch.terms<1>(params.scratch.index(block.batch, head, query.token));
      start_copy<sizeof(terms)>(&notes.terms, &terms, query.token >= 0);
      logits.annotate(notes, query);
    };
    const auto differentiate = [&]<class Chunk>(const Chunk& chunk) {
      typename Chunk::Scores p;
      typename Chunk::Scores d_s;
      multiply_rows<Element, kHeadSize>(p, block.own(), chunk.rows);
      multiply_rows<Element, kValueSize, kHeadSize>(d_s, block.own(), chunk.rows);
      logits.shape(p, chunk);
      differentiate_softmax<Config>(p, d_s, chunk, params.scores.outer,
                                    [](int, int, const auto& notes) { return notes.terms; });
      add_weighted_rows<Element>(d_v, p, chunk.rows, kHeadSize + block.slice() * kValueSlice);
      add_weighted_rows<Element>(d_k, d_s, chunk.rows, block.slice() * kKeySlice);
    };
    if (head != first_head) __syncthreads();
    block.run(walk, fetch, annotate, [] {}, differentiate);
  }

  // A key that nobody sees may hold anything, but that has reached only its own row.
  bool seen = false;
#pragma unroll 1
  for (int i = 0; i < params.heads_per_kv_head; ++i)
    seen |= block.walk(first_head + i).is_own_key_seen(block.lane_slot());
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int counts[] = {block.of_row(int{seen}, tile, 0), block.of_row(int{seen}, tile, 1)};
    d_k[tile].for_each([&](float& value, int row, int) { value = counts[row] ? value * params.scale : 0; });
    d_v[tile].for_each([&](float& value, int row, int) { value = counts[row] ? value : 0; });
  }
  const auto& [k, v] = params.d_keys[extra];
  Mover::store(d_k, block.own(), k.head(block.batch, block.head).from_channel(block.slice() * kKeySlice),
               own_token);
  Mover::store(d_v, block.own(), v.head(block.batch, block.head).from_channel(block.slice() * kValueSlice),
               own_token);
}

}  // namespace tilesieve
