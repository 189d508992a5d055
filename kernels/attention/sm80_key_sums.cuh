// The two ways in which warps sum dK and dV. Scores are transposed here, keys by queries.
#pragma once

#include "attention/sm80_dq_sums.cuh"
#include "attention/sm80_softmax_gradient.cuh"
#include "common/named_barrier.cuh"

namespace tilesieve {

// The terms are fetched with each stream's queries.
struct TermNotes : NoNotes {
  RowTerms<1> terms;
};

// A warp takes all four products of its keys.
template <class Config>
class KeySums {
  using Block = LogitSweeper<Config, TermNotes>;
  static constexpr int kKeySlice = Config::kShape.head_size / Config::kShape.slices;
  static constexpr int kValueSlice = Config::kShape.value_size / Config::kShape.slices;

 public:
  TS_DEVICE KeySums(const SweepParams&, const Block& block, const KeyRows& keys, int own_token)
      : block_(block) {
    block.template start_loading<Block::kOwnRows>(block.own(), keys.k, keys.v, block.head, own_token);
  }

  template <class Chunk>
  TS_DEVICE void add(const Chunk& chunk, int /*head*/, const Logits<Config>& logits, float to_logit) {
    typename Chunk::Scores p;
    typename Chunk::Scores d_s;
    multiply_rows(p, block_.own().heads, chunk.heads);
    multiply_rows(d_s, block_.own().values, chunk.values);
    logits.shape(p, chunk);
    differentiate_softmax<Config>(p, d_s, chunk, to_logit,
                                  [](int, int, const auto& notes) { return notes.terms; });
    add_weighted_rows(d_v_, p, chunk.values, block_.slice() * kValueSlice);
    add_weighted_rows(d_k_, d_s, chunk.heads, block_.slice() * kKeySlice);
  }

  // Calls use(sums, is_d_k) for each that this warp has.
  template <class Use>
  TS_DEVICE void finish(Use use) {
    use(d_k_, true);
    use(d_v_, false);
  }

 private:
  const Block& block_;
  Accumulator<kKeySlice> d_k_[Block::kTiles] = {};
  Accumulator<kValueSlice> d_v_[Block::kTiles] = {};
};

// Two warps share their keys: one takes S and dV, and hands P to the other, which takes dP and dK. Each then
// has registers for twice the keys, and reads shared memory a third less. A stage must be one chunk, since
// only its barrier says that P has been read.
template <class Config>
class PairedKeySums {
  using Block = LogitSweeper<Config, TermNotes>;
  using Element = typename Config::Element;
  static constexpr SweepShape kShape = Config::kShape;
  static_assert(kShape.head_size == kShape.value_size && kShape.slices == 1 && sizeof(Element) == 2,
                "both warps run the same products, and P travels in pairs");

  using Scores = Accumulator<kShape.chunk>[Block::kTiles];
  static constexpr int kRuns = kShape.chunk / 16;  // of eight scores, in a thread's share of a tile
  using Handover = uint4[Block::kTiles][kRuns][kWarpSize];

 public:
  TS_DEVICE PairedKeySums(const SweepParams& params, const Block& block, const KeyRows& keys, int own_token)
      : block_(block),
        pair_(warp_index() % kShape.owners()),
        sums_d_k_(warp_index() >= kShape.owners()),
        d_q_(params) {
    const StridedRows& own = sums_d_k_ ? keys.v : keys.k;
    Block::Mover::template start_loading<Block::kOwnRows>(block.own().heads,
                                                          own.head(block.batch, block.head), own_token);
  }

  // Of eight warps, the two of a pair share a scheduler. One starts with dQ and the other ends with it, so
  // that either has a product to do under the other's softmax.
  template <class Chunk>
  TS_DEVICE void add(const Chunk& chunk, int head, const Logits<Config>& logits, float to_logit) {
    if constexpr (kShape.sums_dq) {
      if (sums_d_k_) d_q_.add();
    }
    Scores scores;
    multiply_rows(scores, block_.own().heads, sums_d_k_ ? chunk.values : chunk.heads);
    if (sums_d_k_) {
      chunk.for_each([&](int tile, int row, int column, const TermNotes& notes, bool) {
        scores[tile](row, column) -= notes.terms.delta[0];
      });
      take_over(scores);
      if constexpr (kShape.sums_dq) d_q_.leave(scores, pair_ * Block::kOwnRows);
    } else {
      logits.shape(scores, chunk);
      chunk.hide(scores, -kInfinity);
      hand_over(scores, chunk, to_logit);
    }
    add_weighted_rows(sums_, scores, sums_d_k_ ? chunk.heads : chunk.values);
    if constexpr (kShape.sums_dq) {
      if (!sums_d_k_) d_q_.add();
      d_q_.end_stage(block_.batch, head, chunk.stage);
    }
  }

  template <class Use>
  TS_DEVICE void finish(Use use) {
    if constexpr (kShape.sums_dq) {
      __syncthreads();
      d_q_.add();
      __syncthreads();  // the results leave through K's rows
    }
    use(sums_, sums_d_k_);
  }

 private:
  // Both warps hold their scores alike, so each lane talks to its twin alone.
  TS_DEVICE uint4& slot(int tile, int run) const {
    return reinterpret_cast<Handover*>(d_q_.buffer())[pair_][tile][run][lane_index()];
  }
  TS_DEVICE NamedBarrier<2 * kWarpSize> barrier() const { return {1 + pair_}; }

  // Turns logits into P, and sends what dP - delta must be multiplied by.
  template <class Chunk>
  TS_DEVICE void hand_over(Scores& scores, const Chunk& chunk, float to_logit) const {
    Scores factors;
    chunk.for_each([&](int tile, int row, int column, const TermNotes& notes, bool) {
      float& x = scores[tile](row, column);
      const float slope = slope_at<Config>(x);
      x = fast_exp2(x * to_logit - notes.terms.lse2[0]);
      factors[tile](row, column) = x * slope;
    });
#pragma unroll
    for (int i = 0; i < Block::kTiles * kRuns; ++i) {
      const float* run = factors[i / kRuns].values + i % kRuns * 8;
      const auto pair = [&](int first) { return pack_pair<Element>(run[first], run[first + 1]); };
      slot(i / kRuns, i % kRuns) = {pair(0), pair(2), pair(4), pair(6)};
    }
#ifdef TILESIEVE_DEBUG  // racecheck loses count if a warp that only arrived reaches the stage's barrier first
    barrier().sync();
#else
    barrier().arrive();
#endif
  }

  TS_DEVICE void take_over(Scores& scores) const {
    barrier().sync();
#pragma unroll
    for (int i = 0; i < Block::kTiles * kRuns; ++i) {
      float* run = scores[i / kRuns].values + i % kRuns * 8;
      const uint4 factors = slot(i / kRuns, i % kRuns);
      const uint32_t pairs[] = {factors.x, factors.y, factors.z, factors.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        run[2 * j] *= unpack_pair<Element>(pairs[j]).x;
        run[2 * j + 1] *= unpack_pair<Element>(pairs[j]).y;
      }
    }
  }

  const Block& block_;
  const int pair_;
  const bool sums_d_k_;
  DqShare<Block> d_q_;
  Accumulator<kShape.head_size> sums_[Block::kTiles] = {};
};

}  // namespace tilesieve
