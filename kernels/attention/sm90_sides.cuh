// A Hopper block keeps its *own* tokens, of one side, and streams tiles of the *others* past them. Each token
// has a head row, of Q or K, and a value row, of dO or V. These types hold all that depends on which side is
// which.
#pragma once

#include "attention/sm90_grid_copy.cuh"
#include "attention/sm90_hidden_keys.cuh"

namespace tilesieve {

// Config gives Element, Mask (and with it the tile shape), kJob, kHeadSize, kValueSize, kScoreForm, kBlocks:
// how many blocks of a cluster share an own tile, and kWidth: how many of a tile's others a warpgroup
// multiplies.
template <class Config>
struct QuerySide {
  using Mask = typename Config::Mask;
  using Walk = FromQueryTile<Mask>;
  static constexpr int kBlockRows = Mask::kQueryTile / Config::kBlocks;
  static constexpr int kOtherRows = Mask::kKeyTile;
  static constexpr bool kHasMasker =
      kIsOnGrid<typename Mask::Params> && kBlockRows == 128 && kOtherRows == 128;
  static constexpr bool kMaySplitSums = false;
  using Hidden = cuda::std::conditional_t<kHasMasker, HiddenGridKeys<Mask, Config::kWidth>,
                                          HiddenKeys<Mask, Config::kWidth>>;
  using Masker = typename Hidden::Masker;
  using Notes = typename Hidden::Staged;  // for partial tiles

  TS_DEVICE static auto& own_heads(const auto& params) { return params.q; }
  TS_DEVICE static auto& own_values(const auto& params) { return params.d_out; }
  TS_DEVICE static auto& other_heads(const auto& params) { return params.k; }
  TS_DEVICE static auto& other_values(const auto& params) { return params.v; }
  TS_DEVICE static constexpr int heads_per_item(const auto& /*params*/) { return 1; }

  TS_DEVICE static int first_block_row() { return blockIdx.x % Config::kBlocks * kBlockRows; }
  TS_DEVICE static auto own_tiling(const Mask& mask) { return mask.queries(); }
  TS_DEVICE static int own_head(const WorkItem& item) { return item.head; }

  TS_DEVICE static TileOrigin other_origin(const Mask& mask, const WorkItem& item, Visit visit,
                                           int /*head*/) {
    return {mask.keys().origin(visit.tile()), item.kv_head, item.batch};
  }

  TS_DEVICE static uint32_t note_bytes(Visit visit) {
    return Mask::kStoresKeys && visit.partial() ? sizeof(Notes) : 0;
  }
  TS_DEVICE static void load_notes(Notes& notes, const auto& params, const WorkItem& item, Visit visit,
                                   int /*head*/, Barrier& arrived) {
    if constexpr (Mask::kStoresKeys) {
      const Mask mask(params.mask, item.batch, item.head);
      if (visit.partial()) load_bytes(notes.keys, mask.stored_keys(visit.tile()), arrived);
    }
  }

  // What a thread knows of its two rows.
  struct Rows {
    Hidden hidden;
    RowTerms<1> terms[2];

    TS_DEVICE void start(const auto& params, const WorkItem& item, int first_row) {
      const auto queries = Mask(params.mask, item.batch, item.head).queries();
      const RowTerms<1>* all = params.scratch.by_token + int64_t{item.stream} * queries.size();
#pragma unroll
      for (int row = 0; row < 2; ++row)
        terms[row] = all[greater(queries.token(item.tile, first_row + Accumulator<8>::row_in_warp(row)), 0)];
    }

    TS_DEVICE void find_hidden(const auto& params, const WorkItem& item, int first_row, Visit visit,
                               const Notes& notes) {
      hidden.find(params.mask, item, first_row, visit, notes);
    }

    TS_DEVICE int first_other() const { return hidden.first_key; }
    // In a partial tile.
    TS_DEVICE bool meets_unseen_key() const { return __any_sync(kAllLanes, hidden.unseen != 0); }
    TS_DEVICE float lse2(const Notes&, int row, int /*column*/) const { return terms[row].lse2[0]; }
    TS_DEVICE float delta(const Notes&, int row, int /*column*/) const { return terms[row].delta[0]; }
  };
};

// An item's query heads all visit the same tiles, and add to the same dK and dV. Scores are transposed, keys
// by queries, so that P and dS feed the products for those straight from registers.
template <class Config>
struct KeySide {
  using Mask = typename Config::Mask;
  using Walk = FromKeyTile<Mask>;
  static constexpr int kBlockRows = Mask::kKeyTile / Config::kBlocks;
  static constexpr int kOtherRows = Mask::kQueryTile;
  static constexpr bool kHasMasker = false;
  static constexpr bool kMaySplitSums = !kIsOnGrid<typename Mask::Params>;  // see ResultRows::parts
  using Hidden = HiddenByRow<kOtherRows>;
  struct Masker {};
  using Notes = RowTerms<kOtherRows>;

  TS_DEVICE static auto& own_heads(const auto& params) { return params.k; }
  TS_DEVICE static auto& own_values(const auto& params) { return params.v; }
  TS_DEVICE static auto& other_heads(const auto& params) { return params.q; }
  TS_DEVICE static auto& other_values(const auto& params) { return params.d_out; }
  TS_DEVICE static int heads_per_item(const auto& params) { return params.schedule.streams.heads; }

  TS_DEVICE static int first_block_row() { return blockIdx.x % Config::kBlocks * kBlockRows; }
  TS_DEVICE static auto own_tiling(const Mask& mask) { return mask.keys(); }
  TS_DEVICE static int own_head(const WorkItem& item) { return item.kv_head; }

  TS_DEVICE static TileOrigin other_origin(const Mask& mask, const WorkItem& item, Visit visit, int head) {
    return {mask.queries().origin(visit.tile()), head, item.batch};
  }

  TS_DEVICE static uint32_t note_bytes(Visit /*visit*/) { return sizeof(Notes); }
  TS_DEVICE static void load_notes(Notes& notes, const auto& params, const WorkItem& item, Visit visit,
                                   int head, Barrier& arrived) {
    const QueryScratch& scratch = params.scratch;
    load_bytes(notes, &scratch.terms<kOtherRows>(scratch.index(item.batch, head, visit.tile())), arrived);
  }

  struct Rows {
    Hidden hidden;
    typename Mask::Key key;
    bool any_unseen;  // in the warp

    TS_DEVICE void start(const auto& params, const WorkItem& item, int first_row) {
      const Mask mask(params.mask, item.batch, item.head);
      key = mask.key(item.tile, first_row + Hidden::own_row());
      any_unseen = __any_sync(kAllLanes, mask.unseen(key));
    }

    TS_DEVICE void find_hidden(const auto& params, const WorkItem& item, int /*first_row*/, Visit visit,
                               const Notes&) {
      const Mask mask(params.mask, item.batch, item.head);
      const uint32_t blank = Mask::kStoresKeys ? visit.blank() : 0;
      hidden.gather([&](int first) { return mask.hidden_queries(key, visit.tile(), first) | blank; });
      any_unseen |= blank != 0;
    }

    TS_DEVICE static int first_other() { return 0; }
    TS_DEVICE bool meets_unseen_key() const { return any_unseen; }
    TS_DEVICE static float lse2(const Notes& notes, int /*row*/, int column) {
      return of_query(notes.lse2, column);
    }
    TS_DEVICE static float delta(const Notes& notes, int /*row*/, int column) {
      return of_query(notes.delta, column);
    }

   private:
    TS_DEVICE static float of_query(const float* terms, int column) {
      const float2 pair =
          reinterpret_cast<const float2*>(terms + Accumulator<8>::first_column())[column / 2 * 4];
      return column % 2 == 0 ? pair.x : pair.y;
    }
  };
};

template <class Config>
using SideOf =
    cuda::std::conditional_t<own_side(Config::kJob) == Side::kQueries, QuerySide<Config>, KeySide<Config>>;

// Of this block's share of an item.
template <class Own>
TS_DEVICE TileOrigin own_origin(const auto& params, const WorkItem& item) {
  const typename Own::Mask mask(params.mask, item.batch, item.head);
  return {Own::own_tiling(mask).origin(item.tile) + Own::first_block_row(), Own::own_head(item), item.batch};
}

}  // namespace tilesieve
