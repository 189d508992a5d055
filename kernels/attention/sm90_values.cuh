// The forward pass's second product, weights times V, in 16 bits and in e4m3. A visit's V is known by its
// step.
#pragma once

#include "common/sm90_mma.cuh"
#include "common/sm90_sync.cuh"

namespace tilesieve {

// A warp's share of the output so far, in 16-bit products.
template <class Element, int kWidth, int kValueSize>
class WeightedValues {
 public:
  // V is used as it arrives.
  struct Staging {
    static constexpr int kWarps = 0;

    TS_DEVICE void init(int /*consumer_warps*/) {}
    TS_DEVICE static auto& ring(auto& feed) { return feed.value_ring; }
    TS_DEVICE static void clear_key(auto& feed, uint32_t step, int key) { feed.values(step).zero_row(key); }
    TS_DEVICE static auto operand(auto& feed, uint32_t step, int first_key) {
      return columns_of(feed.values(step), 0, first_key);
    }
  };

  TS_DEVICE void take(const Accumulator<kWidth>& weights) { weights_.pack(weights); }
  TS_DEVICE void start(auto values, uint32_t /*step*/, bool starts_item) {
    start_product<Element>(sums_, weights_, values, !starts_item);
  }
  TS_DEVICE void finish(uint32_t /*step*/, bool /*ends_item*/) { finish_products<0>(sums_); }

  TS_DEVICE void scale(const float (&factors)[2]) {
    sums_.for_each([&](float& value, int row, int) { value *= factors[row]; });
  }
  // At the end of an item.
  TS_DEVICE Accumulator<kValueSize>& result(const float (&factors)[2]) {
    scale(factors);
    return sums_;
  }

 private:
  Fragment<Element, kWidth> weights_;
  Accumulator<kValueSize> sums_;
};

// An e4m3 product wants V with its keys along the rows, so spare producer warps transpose each tile. They
// also put every 16 keys in the order in which a thread holds their weights, which spares the consumers all
// shuffles.
template <int kValueSize, int kWarpCount>
struct TransposedValues {
  static constexpr int kWarps = kWarpCount;
  static constexpr int kKeys = 128;
  static constexpr int kStages = 3;

  SharedTile<kValueSize, kKeys / 2> stages[kStages];
  Ring<kStages> transposed;

  TS_DEVICE void init(int consumer_warps) { transposed.init(consumer_warps, kWarps * kWarpArrivals); }
  TS_DEVICE auto& ring(auto& /*feed*/) { return transposed; }
  TS_DEVICE auto operand(auto& /*feed*/, uint32_t step, int /*first_key*/) {
    return rows_of(stages[step % kStages]);
  }

  TS_DEVICE void clear_key(auto& /*feed*/, uint32_t step, int key) {
    const int byte = key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2;
#pragma unroll 1
    for (int channel = 0; channel < kValueSize; ++channel)
      reinterpret_cast<char*>(&stages[step % kStages].chunk(channel, key / 16 * kChunkColumns))[byte] = 0;
  }

  TS_DEVICE void run(auto& feed, int warp) {
    uint32_t step = 0;
    feed.scheduler.template follow<false>(1, [&](const auto&... /*visit*/) {
      Barrier& filled = transposed.acquire(step, "a free stage for transposed values");
      feed.value_ring.wait(step, "values to transpose");
#pragma unroll 1
      for (int chunk = warp; chunk < kValueSize / 16; chunk += kWarps)
        transpose(feed.values(step), stages[step % kStages], chunk);
      fence_for_async_readers();
      filled.arrive_as_warp();
      feed.value_ring.release(step++);
    });
  }

 private:
  // Sixteen channels of all keys. A transposing load gives a lane two channels of two keys from each eight.
  // Half the lanes put the odd channel first, so that each matrix's rows fall in different banks.
  TS_DEVICE static void transpose(auto& source, auto& target, int chunk) {
    const uint32_t lane = lane_index();
    const uint32_t first = lane < 16 ? 0x6420 : 0x7531;
    const uint32_t second = first ^ 0x1111;
    const uint32_t channel = 16 * chunk + lane % 8 * 2 + (lane % 8 / 4 ^ lane / 8 % 2);
    uint32_t words[kKeys / kWarpSize][4];
#pragma unroll
    for (int i = 0; i < kKeys / kWarpSize; ++i) {
      auto& [a, b, c, d] = words[i];
      cute::SM75_U16x8_LDSM_T::copy((&source.chunk(lane, chunk * kChunkColumns))[i * kWarpSize * kSlabChunks],
                                    a, b, c, d);
    }
#pragma unroll
    for (int i = 0; i < kKeys / kWarpSize; ++i) {
      const auto& [a, b, c, d] = words[i];
      cute::SM90_U32x4_STSM_N::copy(__byte_perm(a, b, first), __byte_perm(a, b, second),
                                    __byte_perm(c, d, first), __byte_perm(c, d, second),
                                    target.chunk(channel, (2 * i + lane / 16) * kChunkColumns));
    }
  }
};

// The same in e4m3. Its products drop whatever is 2^-13 of the sum so far, which is all of a key's share
// after some thousands. So their sums start afresh every few visits, and are added up here.
template <int kValueSize, int kStagingWarps>
class WeightedFp8Values {
 public:
  using Staging = TransposedValues<kValueSize, kStagingWarps>;
  static constexpr int kKeys = Staging::kKeys;

  TS_DEVICE void take(const Accumulator<kKeys>& weights) {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const float* first = weights.values + i / 2 * 8 + i % 2 * 2;
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
          "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(weights_.blocks[i / 4][i % 4])
          : "f"(first[0]), "f"(first[1]), "f"(first[4]), "f"(first[5]));
    }
  }

  TS_DEVICE void start(auto values, uint32_t step, bool starts_item) {
    start_product<Float8>(recent_, weights_, values, !starts_item && step % kVisits != 0);
  }

  TS_DEVICE void finish(uint32_t step, bool ends_item) {
    finish_products<0>(recent_);
    if (ends_item || step % kVisits == kVisits - 1)
      total_.for_each([&](float& value, int row, int column) { value += recent_(row, column); });
  }

  TS_DEVICE void scale(const float (&factors)[2]) {
    if (kVisits > 1) recent_.for_each([&](float& value, int row, int) { value *= factors[row]; });
    total_.for_each([&](float& value, int row, int) { value *= factors[row]; });
  }

  TS_DEVICE Accumulator<kValueSize>& result(const float (&factors)[2]) {
    recent_.for_each([&](float& value, int row, int column) { value = total_(row, column) * factors[row]; });
    total_ = {};
    return recent_;
  }

 private:
  static constexpr int kVisits = 2;

  Fragment<Float8, kKeys / 2> weights_;
  Accumulator<kValueSize> recent_;
  Accumulator<kValueSize> total_ = {};
};

}  // namespace tilesieve
