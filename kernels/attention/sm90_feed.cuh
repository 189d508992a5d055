// The rings of shared memory that feed a Hopper kernel's consumers, and the producer warps that fill them.
#pragma once

#include "attention/sm90_sides.cuh"

namespace tilesieve {

// A block's own rows. for_each calls use(tile, map).
template <int kRows, int kHeadColumns, int kValueColumns>
struct OwnRows {
  SharedTile<kRows, kHeadColumns> heads;
  SharedTile<kRows, kValueColumns> values;

  template <class Own>
  TS_DEVICE void for_each(const auto& params, auto use) {
    use(heads, Own::own_heads(params));
    use(values, Own::own_values(params));
  }
};

// NVRTC misplaces whatever follows an empty [[no_unique_address]] member beside a tile, hence a type of its
// own.
template <int kRows, int kHeadColumns>
struct OwnRows<kRows, kHeadColumns, 0> {
  SharedTile<kRows, kHeadColumns> heads;

  template <class Own>
  TS_DEVICE void for_each(const auto& params, auto use) {
    use(heads, Own::own_heads(params));
  }
};

// Hands work items to the consumers, each with its own rows. The last is one whose tile is negative.
template <class Own, int kStages>
class ItemQueue {
 public:
  TS_DEVICE void init(int consumer_warps) { ring_.init(consumer_warps); }

  template <class Rows>
  TS_DEVICE void send(uint32_t number, const auto& params, const WorkItem& item, Rows (&rows)[kStages]) {
    Barrier& arrived = ring_.acquire(number, "a free stage for the own rows");
    if (!elected()) return;
    items_[number % kSlots] = item;
    arrived.arrive_expecting(sizeof(Rows));
    rows[number % kStages].template for_each<Own>(params, [&](auto& tile, const auto& map) {
      load_tile(tile, map, own_origin<Own>(params, item), arrived, kUsedOnce);
    });
  }

  // For rows that must wait for their stage.
  TS_DEVICE static void prefetch(const auto& params, const WorkItem& item, auto& rows) {
    if (!elected()) return;
    rows.template for_each<Own>(params, [&](auto& tile, const auto& map) {
      prefetch_tile_to_l2(tile, map, own_origin<Own>(params, item));
    });
  }

  TS_DEVICE void send_end(uint32_t number) {
    Barrier& arrived = ring_.acquire(number, "a free stage for the end");
    if (!elected()) return;
    items_[number % kSlots].tile = -1;
    arrived.arrive();
  }

  // False at the end.
  TS_DEVICE bool receive(uint32_t number) {
    ring_.wait(number, "the own rows");
    return uniform((*this)[number].tile) >= 0;
  }

  TS_DEVICE void release_rows(uint32_t number) { ring_.release(number); }
  TS_DEVICE const WorkItem& operator[](uint32_t number) const { return items_[number % kSlots]; }

 private:
  // An item's record outlives its rows: it is read once more while the next item starts.
  static constexpr int kSlots = 4;

  WorkItem items_[kSlots];
  Ring<kStages> ring_;
};

// The scheduler warp of a block, or of each of a pair.
template <class Own, int kBlocks>
struct Dispatcher : Scheduler {
  PairedTickets paired_tickets;

  TS_DEVICE void init(int following_warps) {
    Scheduler::init(following_warps);
    if constexpr (kBlocks > 1) paired_tickets.init();
  }

  TS_DEVICE void run(const auto& params) {
    uint32_t round = 0;
    Scheduler::run<typename Own::Walk>(params, [&] {
      if constexpr (kBlocks == 1) return draw_ticket(params.next_ticket);
      return paired_tickets.next(round++, params.next_ticket, params.schedule.tickets());
    });
  }
};

struct FeedShape {
  int head_columns;
  int value_columns;
  bool own_values;
  int own_stages;
  int head_stages;
  int value_stages;
  bool own_is_free_early;  // a stage for the next item's rows is free before this item ends
  bool values_trail;       // the heads by one visit, if that is how the consumers need and free them
};

// Lives in shared memory. Whole warps call its methods.
template <class Config, FeedShape kShape>
struct Feed {
  using Own = SideOf<Config>;
  using Mask = typename Config::Mask;
  static constexpr int kBlocks = Config::kBlocks;

  OwnRows<Own::kBlockRows, kShape.head_columns, kShape.own_values ? kShape.value_columns : 0>
      own_stages[kShape.own_stages];
  SharedTile<Own::kOtherRows, kShape.head_columns> head_stages[kShape.head_stages];
  SharedTile<Own::kOtherRows, kShape.value_columns> value_stages[kShape.value_stages];
  typename Own::Notes note_stages[kShape.head_stages];  // arrive with the heads
  Visit visits[kShape.head_stages];                     // likewise
  ItemQueue<Own, kShape.own_stages> items;
  Ring<kShape.head_stages, kBlocks> head_ring;
  Ring<kShape.value_stages, kBlocks> value_ring;
  Dispatcher<Own, kBlocks> scheduler;
  typename Own::Masker masker;

  TS_DEVICE auto& own(uint32_t item) { return own_stages[item % kShape.own_stages]; }
  TS_DEVICE auto& heads(uint32_t step) { return head_stages[step % kShape.head_stages]; }
  TS_DEVICE auto& notes(uint32_t step) { return note_stages[step % kShape.head_stages]; }
  TS_DEVICE auto& values(uint32_t step) { return value_stages[step % kShape.value_stages]; }

  // One thread calls this. If there are `value_warps`, they follow the scheduler and take the values in the
  // consumers' stead.
  TS_DEVICE void init(int consumer_warps, int value_warps = 0) {
    items.init(consumer_warps);
    head_ring.init(consumer_warps, Own::kHasMasker ? 1 + kWarpArrivals : 1);
    value_ring.init(value_warps > 0 ? value_warps : consumer_warps);
    scheduler.init(1 + Own::kHasMasker + value_warps);
  }

  static constexpr int kWarps = 2 + Own::kHasMasker;

  TS_DEVICE void produce(const auto& params, int warp) {
    if (warp == 0) {
      load(params);
    } else if (warp == 1) {
      scheduler.run(params);
    } else if constexpr (Own::kHasMasker) {
      if (warp == 2) stage_masks(params);
    }
  }

  TS_DEVICE void await_heads(uint32_t step) { head_ring.wait(step, "the others' heads"); }
  TS_DEVICE Visit visit(uint32_t step) const { return visits[step % kShape.head_stages].from_lane(0); }

  TS_DEVICE Visit receive_heads(uint32_t step) {
    await_heads(step);
    return visit(step);
  }

 private:
  TS_DEVICE void load(const auto& params) {
    uint32_t item_count = 0;
    uint32_t step = 0;
    TileOrigin trailing{};
    const auto load_values = [&](uint32_t of_step, TileOrigin origin) {
      Barrier& arrived = value_ring.acquire(of_step, "a free stage for values");
      if (!elected()) return;
      arrived.arrive_expecting(sizeof(value_stages[0]));
      load_shared_tile<kBlocks>(values(of_step), Own::other_values(params), origin, arrived);
    };

    scheduler.template follow<true>(
        Own::heads_per_item(params), [&](const WorkItem& item, Visit visit, int head) {
          if (visit.first() && kShape.own_is_free_early) items.send(item_count++, params, item, own_stages);
          if (visit.first() && !kShape.own_is_free_early) items.prefetch(params, item, own_stages[0]);

          const TileOrigin origin =
              Own::other_origin(Mask(params.mask, item.batch, item.head), item, visit, head);
          Barrier& arrived = head_ring.acquire(step, "a free stage for heads");
          if (elected()) {
            visits[step % kShape.head_stages] = visit;
            arrived.arrive_expecting(sizeof(head_stages[0]) + Own::note_bytes(visit));
            load_shared_tile<kBlocks>(heads(step), Own::other_heads(params), origin, arrived);
            Own::load_notes(notes(step), params, item, visit, head, arrived);
          }
          if (!kShape.values_trail) load_values(step, origin);
          if (kShape.values_trail && step > 0) load_values(step - 1, trailing);
          trailing = origin;
          ++step;

          if (visit.first() && !kShape.own_is_free_early) items.send(item_count++, params, item, own_stages);
        });
    if (kShape.values_trail && step > 0) load_values(step - 1, trailing);
    items.send_end(item_count);
    head_ring.outlast_consumers(step);
    value_ring.outlast_consumers(step);
  }

  // Shares in filling the heads' stages.
  TS_DEVICE void stage_masks(const auto& params) {
    uint32_t step = 0;
    scheduler.template follow<false>(1, [&](const WorkItem& item, Visit visit, int /*head*/) {
      if (visit.first()) masker.start(params.mask, item.tile);
      Barrier& arrived = head_ring.acquire(step, "a free stage for a mask");
      if (visit.partial()) masker.stage(params.mask, item, visit.tile(), notes(step));
      arrived.arrive_as_warp();
      ++step;
    });
  }
};

// A weight of zero does not silence a NaN, so the rows of keys that nobody sees are overwritten: clear(slot)
// does one. All kWarps consumers hold the same keys, and each clears one a lane.
template <int kWarps, class Hidden>
TS_DEVICE void clear_unseen_keys(const Hidden& hidden, int warp, auto clear) {
  static_assert(Hidden::kShare <= kWarps, "too few warps for a lane's keys");
  constexpr int kBarrier = 15;
  if (warp < Hidden::kShare && (hidden.unseen >> warp & 1) != 0) clear(Hidden::slot(warp));
  fence_for_async_readers();
  NamedBarrier<kWarps * kWarpSize>{kBarrier}.sync();
}

}  // namespace tilesieve
