// From a warp-level kernel's dot products to what ScoreScale::outer multiplies, with the bias if there is
// one.
#pragma once

#include "attention/sm80_sweep.cuh"
#include "attention/softmax.cuh"

namespace tilesieve {

// A pair's entry in the bias is the sum of its two tokens' codes.
template <int kAxes>
TS_DEVICE int signed_code(const Neighborhood& grid, bool is_key, const Point<kAxes>& point) {
  return is_key ? BiasCode::key(grid, point) : -BiasCode::query(grid, point);
}

// Adds the other's code to a kernel's notes, if it is needed.
template <class Notes>
struct WithCode : Notes {
  int code;

  template <class Walk>
  TS_DEVICE void describe(const SweepParams& params, const Walk&, const typename Walk::Met& other) {
    code = signed_code(params.walk.grid, !Walk::kOwnsKeys, other.point);
  }
};

template <class Config, class Notes = NoNotes>
using LogitSweeper = Sweeper<Config, cuda::std::conditional_t<Config::kShape.biased, WithCode<Notes>, Notes>>;

// Config also gives kScoreForm, which is kPrescaled beside a bias.
template <class Config>
class Logits {
 public:
  static constexpr SweepShape kShape = Config::kShape;
  static constexpr bool kOwnsKeys = kShape.own_side() == Side::kKeys;

  template <class Block, class Walk>
  TS_DEVICE Logits(const SweepParams& params, const Block& block, const Walk& walk, int query_head)
      : params_(params) {
    if constexpr (kShape.biased) {
      first_entry_ = int64_t{query_head} * grid().offsets();
      owns_extra_ = walk.owns_extra();
      const int code = signed_code(grid(), kOwnsKeys, walk.own_point(block.lane_slot()));
#pragma unroll
      for (int i = 0; i < 2 * kShape.warp_tiles; ++i)
        own_codes_[i / 2][i % 2] = block.of_row(code, i / 2, i % 2);
    }
  }

  template <class Chunk>
  TS_DEVICE void shape(typename Chunk::Scores& scores, const Chunk& chunk) const {
#pragma unroll
    for (auto& tile : scores) {
      tile.for_each([&](float& score, int, int) {
        score = shaped<Config::kScoreForm, typename Config::Element>(score, params_.scores);
      });
    }
    const float* bias = params_.bias.values + first_entry_;
    for_each_entry(scores, chunk, [&](float& score, int entry) { score += __ldg(bias + entry); });
  }

  // Calls visit(score, entry) for the pairs that have an entry in their head's bias.
  template <class Chunk, class Visit>
  TS_DEVICE void for_each_entry(typename Chunk::Scores& scores, const Chunk& chunk, Visit visit) const {
    if constexpr (kShape.biased) {
      if (chunk.stage.extra || owns_extra_) return;
      chunk.for_each([&](int tile, int row, int column, const auto& notes, bool hidden) {
        if (!hidden) visit(scores[tile](row, column), own_codes_[tile][row] + notes.code);
      });
    }
  }

 private:
  TS_DEVICE const Neighborhood& grid() const { return params_.walk.grid; }

  const SweepParams& params_;
  int64_t first_entry_ = 0;
  bool owns_extra_;
  int own_codes_[kShape.warp_tiles][2];
};

}  // namespace tilesieve
