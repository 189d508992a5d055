// How the GPU's blocks divide a decoding call.
//
// A *bundle* is some consecutive strands that meet the same keys, a *step* at a time. A *crew* has a block
// for each of them, so that all heads of a token cross the memory bus together. The bundles' costs are laid
// end to end, and each crew takes an equal *share* of that line. What it has of one bundle is a *segment*.
#pragma once

#include "attention/decode/work.h"

namespace tilesieve::attention::decode {

// For each bundle: how many of the mask's key tiles it meets, and then those tiles.
struct Survivors {
  int* lists;
  int pitch;

  TS_PORTABLE int& count(int bundle) const { return lists[int64_t{bundle} * pitch]; }
  TS_PORTABLE int* tiles(int bundle) const { return &count(bundle) + 1; }
};

struct Crews {
  int count;
  Divisor size;
  int bundles;
  int least_share;  // a smaller one would save less than its merging costs
  Survivors survivors;

  TS_PORTABLE int strand(int bundle, int member) const { return bundle * size + member; }
};

// The steps of one bundle, each of kStepKeys keys.
template <int kStepKeys, bool kMasked>
class Route {
 public:
  TS_PORTABLE Route(const Work& work, const Crews& crews, int bundle)
      : keys_(work.keys(work.packing.strand(crews.strand(bundle, 0)))) {
    if constexpr (kMasked) {
      tiles_ = crews.survivors.tiles(bundle);
      steps_ = crews.survivors.count(bundle) * kTileSteps;
    } else {
      steps_ = tiles_over<kStepKeys>(keys_).end - tiles_over<kStepKeys>(keys_).begin;
    }
  }

  TS_PORTABLE int steps() const { return steps_; }
  // The first and the last tile may reach beyond them.
  TS_PORTABLE Range keys() const { return keys_; }

  // These are two so that the load can be made a step before its use.
  TS_PORTABLE int tile(int step) const {
    return kMasked ? tiles_[step / kTileSteps] : keys_.begin / kStepKeys + step;
  }
  TS_PORTABLE static int first_key(int tile, int step) {
    return (tile * kTileSteps + step % kTileSteps) * kStepKeys;
  }

 private:
  static constexpr int kTileSteps = kMasked ? TileMask::kKeyTile / kStepKeys : 1;

  Range keys_;
  const int* tiles_ = nullptr;
  int steps_ = 0;
};

// In steps. It comes first, and gives even a bundle with no keys a crew to write its results.
inline constexpr int kOpeningCost = 2;

TS_PORTABLE int cost_of(int steps) { return kOpeningCost + steps; }

struct Segment {
  Range steps;
  bool opens;  // its bundle
  bool closes;

  TS_PORTABLE bool is_whole() const { return opens && closes; }
};

// One crew's. Below, a bundle is given by where it starts on the line and by its steps.
class Share {
 public:
  TS_PORTABLE Share(const Crews& crews, int crew, int64_t total_cost)
      : size_(greater<int64_t>(ceil_div<int64_t>(total_cost, crews.count), crews.least_share)),
        begin_(crew * size_),
        end_(lesser(begin_ + size_, total_cost)),
        crew_(crew) {}

  TS_PORTABLE int64_t begin() const { return begin_; }
  TS_PORTABLE int64_t end() const { return end_; }

  TS_PORTABLE Segment segment(int64_t start, int steps) const {
    const auto step_at = [&](int64_t place) {
      return static_cast<int>(clamped<int64_t>(place - start - kOpeningCost, 0, steps));
    };
    return {{step_at(begin_), step_at(end_)}, begin_ <= start, start + cost_of(steps) <= end_};
  }

  // Those that have a segment of a bundle which this one opens.
  TS_PORTABLE Range crews_of(int64_t start, int steps) const {
    return {crew_, static_cast<int>(ceil_div(start + cost_of(steps), size_))};
  }

 private:
  int64_t size_;
  int64_t begin_;
  int64_t end_;
  int crew_;
};

// The results of segments that are not whole. A crew has two at most: the end or the middle of one bundle,
// and the opening of another.
struct Parts {
  Range* crews;  // of each bundle
  float* lse;
  float* values;
  int rows;   // of a strand
  int pitch;  // a multiple of 4

  TS_PORTABLE int64_t count(const Crews& all) const { return index(all, all.count, false, 0, 0); }
  TS_PORTABLE int64_t index(const Crews& all, int crew, bool opens, int member, int row) const {
    return int64_t{(2 * crew + (opens ? 1 : 0)) * all.size + member} * rows + row;
  }
};

}  // namespace tilesieve::attention::decode
