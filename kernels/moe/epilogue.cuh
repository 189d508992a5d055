// What four warps do with their sums, on either back end: join them with other blocks', scale them, turn them
// into rows of tokens, and activate and quantise those on the way out.
#pragma once

#include "common/named_barrier.cuh"
#include "moe/activation.cuh"
#include "moe/params.h"
#include "moe/quantize.cuh"

namespace tilesieve::moe {

inline constexpr int kBandThreads = kBandStrips * kWarpSize;

// One lane's share of a band. Of each group of tokens it has two neighbours, for both sides of its twin.
template <int kWidth>
struct BandSums {
  float values[kWidth / 2];

  TS_DEVICE float& operator()(int group, int side, int token) { return values[4 * group + 2 * side + token]; }
};

// One band's rows for each token, swizzled against bank conflicts.
template <int kWidth>
struct BandTile {
  Octet octets[kWidth][kBandRows / kOctetColumns];

  TS_DEVICE Octet& at(uint32_t token, uint32_t octet) { return octets[token][octet ^ token % 8]; }
};

// An expert's factors, fetched when its work starts so that they have arrived when it ends.
struct Factors {
  float alphas[2];
  float global_scale;
};

TS_DEVICE Factors factors_of(const ProductOutput& out, int expert) {
  return {{out.alphas[0][expert], out.alphas[1][expert]}, out.scales.data != nullptr ? out.scales[expert] : 0};
}

template <TileShape kShape, bool kHasStoreMatrix>
class Epilogue {
 public:
  using Tile = BandTile<kShape.width>;

  // Matrices of eight rows by eight tokens, in bfloat16. For each group of tokens, one for each side.
  struct Results {
    uint32_t matrices[kShape.bands][2 * kShape.width / kGroupRows];
  };

  TS_DEVICE Epilogue(const ProductParams& params, const Work& work, const Factors& factors, int warpgroup)
      : out_(params.out), joins_(params.joins), work_(work), factors_(factors), warpgroup_(warpgroup) {}

  // Returns false if another block will finish the item.
  template <int kTokens>
  TS_DEVICE bool finish(BandSums<kTokens> (&sums)[kShape.bands], Results& results, Tile& tile) const {
    if constexpr (kShape.can_split_steps()) {
      if (uniform(work_.blocks) > 1 && !join(sums)) return false;
    }
    results = {};
    const float alphas[] = {factors_.alphas[0] * kWeightShortfall, factors_.alphas[1] * kWeightShortfall};
#pragma unroll
    for (int band = 0; band < kShape.bands; ++band) {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const float* pair = &sums[band](i / 2, i % 2, 0);
        results.matrices[band][i] = pack_pair<BFloat16>(alphas[i % 2] * pair[0], alphas[i % 2] * pair[1]);
      }
      // Now, or there would be no registers for the next band's results.
      if (band == 0) transpose<kTokens>(results.matrices[0], tile);
      if (band == 0) barrier().sync();
    }
    return true;
  }

  TS_DEVICE void write(const Results& results, Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kShape.bands; ++i) {
      if (i > 0) {
        transpose<kShape.width>(results.matrices[i], tile);
        barrier().sync();
      }
      const int band = work_.panel * kPanelBands + warpgroup_ * kShape.bands + i;
      if (out_.kind == Kind::kRows) {
        write_rows(tile, band);
      } else {
        write_activated(tile, band);
      }
      __syncwarp();
      barrier().sync();
    }
  }

 private:
  using Kind = ProductOutput::Kind;

  TS_DEVICE NamedBarrier<kBandThreads> barrier() const { return {1 + warpgroup_}; }
  TS_DEVICE static uint32_t thread() { return threadIdx.x % kBandThreads; }

  // Each block leaves its sums in memory. The last to do so adds them all, always in the same order, and goes
  // on. So no block waits for another, and the result does not depend on which came last.
  template <int kTokens>
  TS_DEVICE bool join(BandSums<kTokens> (&sums)[kShape.bands]) const {
    constexpr int kGroups = kTokens / kGroupRows;
    constexpr int kSlotVectors = kShape.bands * kShape.width / kGroupRows * kBandThreads;
    constexpr int kVectors = kShape.bands * kGroups;
    const int own_rows = work_.tile.rows - 2 * static_cast<int>(thread() % 4);
    const auto is_live = [&](int vector) { return vector % kGroups * kGroupRows < own_rows; };
    const auto vector_of = [&](int vector) -> float4& {
      return reinterpret_cast<float4&>(sums[vector / kGroups](vector % kGroups, 0, 0));
    };
    const auto slot = [&](int block) {
      const int index = (2 * block + (block == work_.first_block)) * kShape.warpgroups() + warpgroup_;
      return reinterpret_cast<float4*>(joins_.partial_sums) + (index * kSlotVectors + thread());
    };

#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (is_live(v)) __stcg(slot(blockIdx.x) + v * kBandThreads, vector_of(v));
      vector_of(v) = {};
    }
    barrier().sync();
    if (!__any_sync(kAllLanes, barrier().any(thread() == 0 && arrives_last()))) return false;

    constexpr int kBlocksAtOnce = greater(8 / kVectors, 1);  // their loads are in flight together
    const int end = work_.first_block + work_.blocks;
    for (int first = work_.first_block; first < end; first += kBlocksAtOnce) {
      float4 parts[kBlocksAtOnce][kVectors] = {};
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce * kVectors; ++i) {
        const int block = first + i / kVectors;
        const int v = i % kVectors;
        if (block < end && is_live(v)) parts[i / kVectors][v] = __ldcg(slot(block) + v * kBandThreads);
      }
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce * kVectors; ++i) {
        const auto [x, y, z, w] = parts[i / kVectors][i % kVectors];
        float4& sum = vector_of(i % kVectors);
        sum = {sum.x + x, sum.y + y, sum.z + z, sum.w + w};
      }
    }
    return true;
  }

  // The last arrival wraps the counter round to zero.
  TS_DEVICE bool arrives_last() const {
    int before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(joins_.arrivals + work_.first_block * kPanelBands + warpgroup_), "r"(work_.blocks - 1)
                 : "memory");
    return before == work_.blocks - 1;
  }

  template <int kTokens>
  TS_DEVICE void transpose(const uint32_t* band_matrices, Tile& tile) const {
    const uint32_t strip = thread() / kWarpSize;
    const uint32_t lane = thread() % kWarpSize;
#pragma unroll
    for (int group = 0; group < kTokens / kGroupRows; group += 2) {
      const uint32_t* matrices = band_matrices + 2 * group;
      const auto home = [&](uint32_t matrix, uint32_t token) -> Octet& {
        return (&tile.at(matrix / 2 * kGroupRows + token, matrix % 2 * kBandStrips + strip))[group * 64];
      };
      if constexpr (kHasStoreMatrix) {
        asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         shared_address(&home(lane / 8, lane % 8))),
                     "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                     : "memory");
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t turned;
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(matrices[i]));
          reinterpret_cast<uint32_t&>(home(i, lane / 4).pairs[lane % 4]) = turned;
        }
      }
    }
  }

  TS_DEVICE void write_rows(Tile& tile, int band) const {
    constexpr int kRowThreads = kBandRows / kOctetColumns;
    constexpr int kRowsAtOnce = kBandThreads / kRowThreads;
    const int column = band * kBandRows + thread() % kRowThreads * kOctetColumns;
    if (column >= out_.columns) return;
    const int first_row = out_.capacity > 0 ? work_.expert * out_.capacity + work_.tile.first : work_.first_row;
    const int first = thread() / kRowThreads;
    const int rows = work_.tile.rows;
    BFloat16Bits* to = out_.rows + (int64_t{first_row + first} * out_.columns + column);
#pragma unroll
    for (int offset = 0; offset < kShape.width; offset += kRowsAtOnce) {
      const Octet octet = Octet::from_bits((&tile.at(first, thread() % kRowThreads))[offset * kRowThreads].bits());
      if (first + offset < rows) store_octet(to + int64_t{offset} * out_.columns, octet);
    }
  }

  // A band is the gate and up rows of one block of channels.
  TS_DEVICE void write_activated(Tile& tile, int band) const {
    const uint32_t octet = thread() % kBlockOctets;
    const int column = band * kBlockColumns + octet * kOctetColumns;
    if (band * kBlockColumns >= out_.columns) return;
    const uint32_t quad = thread() % kWarpSize / kBlockOctets;
    const int token_in_group = quad / 2 + quad % 2 * 4;  // neighbouring quads then read different banks
    const Work work = work_;
    const float global_scale = factors_.global_scale;
    for (int first = thread() / kWarpSize * kGroupRows; first < work.tile.rows; first += kBandStrips * kGroupRows) {
      const int token = first + token_in_group;
      const bool live = token < work.tile.rows;
      Octet value = activated(Octet::from_bits(tile.at(token, octet).bits()),
                              Octet::from_bits(tile.at(token, kBlockOctets + octet).bits()), out_.activation);
      if (out_.kind != Kind::kTokens) {
        const BlockQuantizer quantizer(block_peak(value), global_scale);
        if (out_.kind == Kind::kCodes) {
          if (live) store_codes(out_.codes, work.expert, work.tile.first + token, column, value, quantizer);
          continue;
        }
        value = quantizer.rounded(value);
      }
      if (live) store_octet(out_.tokens, work.first_row + token, column, value);
    }
  }

  const ProductOutput& out_;
  const Joins& joins_;
  const Work& work_;
  const Factors& factors_;
  int warpgroup_;
};

}  // namespace tilesieve::moe
