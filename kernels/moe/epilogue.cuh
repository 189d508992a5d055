// What four warps do with their sums, on any back end: join them with other blocks', scale them, turn them
// into rows of tokens, and activate and quantise those on the way out.
#pragma once

#include "common/sm90_copy.cuh"
#include "moe/activation.cuh"
#include "moe/join.cuh"
#include "moe/quantize.cuh"

namespace tilesieve::moe {

// One band's rows for each token, swizzled against bank conflicts.
template <int kWidth>
struct BandTile {
  Octet octets[kWidth][kBandRows / kOctetColumns];

  TS_DEVICE Octet& at(uint32_t token, uint32_t octet) { return octets[token][octet ^ token % 8]; }

  // These stay in the order written, ahead of the stores that follow.
  TS_DEVICE static Octet load(const Octet& octet) {
    uint4 bits;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "r"(shared_address(&octet))
                 : "memory");
    return Octet::from_bits(bits);
  }
};

// An expert's factors, fetched when its work starts so that they have arrived when it ends.
struct Factors {
  float alphas[2];
  float global_scale;
};

TS_DEVICE Factors factors_of(const ProductOutput& out, int expert) {
  return {{out.alphas[0][expert], out.alphas[1][expert]},
          out.scales.data != nullptr ? out.scales[expert] : 0};
}

template <TileShape kShape>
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
    if constexpr (can_split_steps(kShape.width)) {
      if (uniform(work_.parts) > 1 && !join<kShape>(sums, work_, joins_, warpgroup_)) return false;
    }
    reclaim_tile();
    results = {};
    constexpr float kShortfall = kShape.native() ? 1 : kWeightShortfall;
    const float alphas[] = {factors_.alphas[0] * kShortfall, factors_.alphas[1] * kShortfall};
#pragma unroll
    for (int band = 0; band < kShape.bands; ++band) {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const float* pair = &sums[band](i / 2, i % 2, 0);
        results.matrices[band][i] = pack_pair<BFloat16>(alphas[i % 2] * pair[0], alphas[i % 2] * pair[1]);
      }
      // Now, or there would be no registers for the next band's results.
      if (band == 0) refill<kTokens>(tile, results.matrices[0]);
    }
    return true;
  }

  TS_DEVICE void write(const Results& results, Tile& tile) const {
    static_assert(kShape.bands <= 2);
#pragma unroll 1
    for (int i = 0; i < kShape.bands; ++i) {
      if (i > 0) {
        reclaim_tile();
        refill<kShape.width>(tile, results.matrices[kShape.bands - 1]);
      }
      const int band = uniform(work_.panel) * kPanelBands + warpgroup_ * kShape.bands + i;
      if (out_.kind == Kind::kRows) {
        write_rows(tile, band);
      } else {
        write_activated(tile, band);
      }
      __syncwarp();
    }
  }

 private:
  using Kind = ProductOutput::Kind;

  TS_DEVICE NamedBarrier<kBandThreads> barrier() const { return band_barrier(warpgroup_); }
  TS_DEVICE static uint32_t thread() { return threadIdx.x % kBandThreads; }

  TS_DEVICE void reclaim_tile() const {
    if constexpr (kShape.sends_rows()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
    barrier().sync();
  }

  template <int kTokens>
  TS_DEVICE void refill(Tile& tile, const uint32_t* band_matrices) const {
    transpose<kTokens>(band_matrices, tile);
    if constexpr (kShape.sends_rows()) fence_for_async_readers();
    barrier().sync();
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
      if constexpr (kShape.has_fetching_warps()) {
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
    const int first_row =
        out_.capacity > 0 ? work_.expert * out_.capacity + work_.tile.first : work_.first_row;
    const int rows = work_.tile.rows;
    int first = thread() / kRowThreads;
    if constexpr (kShape.sends_rows()) {
      const int sent = uniform(rows) / kGroupRows * kGroupRows;
      const int own = warp_index() % kBandStrips * kGroupRows;
      const int origin[] = {band * kBandRows, uniform(first_row)};
      send([&] {
#pragma unroll
        for (int i = 0; i < kShape.width; i += kBandStrips * kGroupRows) {
          using namespace cuda::ptx;
          const int token = own + i;
          const int at[] = {origin[0], origin[1] + token};
          if (token < sent)
            cp_async_bulk_tensor(space_global, space_shared, &out_.row_groups, at, tile.octets[token]);
        }
      });
      first += sent;
    }
    if (column >= out_.columns || first >= rows) return;
    BFloat16Bits* to = out_.rows + (int64_t{first_row + first} * out_.columns + column);
    const Octet* from = &tile.at(first, thread() % kRowThreads);
    constexpr int kRounds = kShape.sends_rows() ? 1 : kShape.width / kRowsAtOnce;
    Octet octets[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) octets[i] = Tile::load(from[i * kBandThreads]);
#pragma unroll
    for (int i = 0; i < kRounds; ++i, to += kRowsAtOnce * int64_t{out_.columns}) {
      if (first + i * kRowsAtOnce < rows) store_octet(to, octets[i]);
    }
  }

  // A band is the gate and up rows of one block of channels. Two lanes share each token's.
  TS_DEVICE void write_activated(Tile& tile, int band) const {
    constexpr int kWarpTokens = kWarpSize / 2;
    if (band * kBlockColumns >= out_.columns) return;
    const uint32_t octet = thread() % 2 * 2;
    const int column = band * kBlockColumns + octet * kOctetColumns;
    const uint32_t pair = lane_index() / 2;
    const int own_token = (pair & 0b1001) | (pair & 2) << 1 | (pair & 4) >> 1;  // no bank conflicts so
    // A few tokens occupy one warp of each warpgroup, and those should not share a scheduler.
    const int turn = (warp_index() + warpgroup_) % kBandStrips;
    const Work work = work_;
    const int rows = uniform(work.tile.rows);
    const float global_scale = factors_.global_scale;
#pragma unroll 1
    for (int first = turn * kWarpTokens; first < rows; first += kBandStrips * kWarpTokens) {
      const int token = first + own_token;
      const bool live = token < rows;
      const auto at = [&](uint32_t index) { return Tile::load(tile.at(token, octet + index)); };
      Octet values[] = {at(0), at(1)};
      activate(values, {at(kBlockOctets), at(kBlockOctets + 1)}, out_.activation);
      auto& [low, high] = values;
      if (out_.kind != Kind::kTokens) {
        const BlockQuantizer quantizer(block_peak(low, high), global_scale);
        if (out_.kind == Kind::kCodes) {
          const int row = work.tile.first + token;
          if (live) store_codes(out_.codes, work.expert, row, column, low, quantizer);
          if (live) store_codes(out_.codes, work.expert, row, column + kOctetColumns, high, quantizer);
          continue;
        }
        if constexpr (kShape.native()) {
          const int row = work.first_row + token;
          if (live)
            store_pair<CodedGroup>(out_.tokens, row, column, quantizer.coded(low), quantizer.coded(high));
          continue;
        }
        low = quantizer.rounded(low);
        high = quantizer.rounded(high);
      }
      if (live) store_chunks(out_.tokens, work.first_row + token, column, low, high);
    }
  }

  const ProductOutput& out_;
  const Joins& joins_;
  const Work& work_;
  const Factors& factors_;
  int warpgroup_;
};

}  // namespace tilesieve::moe
