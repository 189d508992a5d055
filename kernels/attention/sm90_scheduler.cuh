// The scheduler warp. It draws work items and sifts their tiles 32 at a time, so that the loader warp, which
// it runs ahead of, never waits on global memory and never meets a hidden tile.
#pragma once

#include "attention/sm90_params.h"
#include "common/sm90_sync.cuh"

namespace tilesieve {

// One tile of queries or of keys, whose results a block works out.
struct WorkItem {
  int stream;
  int batch;
  int head;  // the stream's first
  int kv_head;
  int tile;  // negative when no work is left
};

// One tile that a work item meets.
class Visit {
 public:
  Visit() = default;
  TS_DEVICE Visit(int tile, bool partial) : bits_(tile << 4 | partial) {}

  // An item that sees nothing still owes its zeros. A wholly masked visit to tile 0 makes them on the common
  // path.
  TS_DEVICE static Visit to_nothing() { return Visit(8 | 1); }

  TS_DEVICE int tile() const { return bits_ >> 4; }
  TS_DEVICE bool partial() const { return (bits_ & 1) != 0; }
  TS_DEVICE bool first() const { return (bits_ & 2) != 0; }
  TS_DEVICE bool last() const { return (bits_ & 4) != 0; }
  // All bits if the visit is to nothing. A mask with hidden blocks cannot say so key by key.
  TS_DEVICE uint32_t blank() const { return bits_ << 28 >> 31; }

  TS_DEVICE Visit placed(bool first, bool last) const { return Visit(bits_ | first << 1 | last << 2); }
  TS_DEVICE Visit from_lane(int lane) const { return Visit(__shfl_sync(kAllLanes, bits_, lane)); }

 private:
  TS_DEVICE explicit Visit(int bits) : bits_(bits) {}

  int bits_;
};

// Consecutive visits of one item, one in each of the first `count` lanes.
struct VisitBatch {
  WorkItem item;
  int count;
  bool ends_item;
  Visit visit;
};

// A mask, read from the side of the work items.
template <class Mask>
struct FromQueryTile {
  Mask mask;

  TS_DEVICE int tile_at(int rank) const { return mask.query_tile_at(rank); }
  TS_DEVICE auto candidates(int tile) const { return mask.key_tiles(tile); }
  TS_DEVICE Cover cover(int tile, int other) const { return mask.cover(tile, other); }
  // Enough to tell outliers by. A grid's query tiles have none.
  TS_DEVICE int work(int tile) const {
    return kIsOnGrid<typename Mask::Params> ? 0 : candidates(tile).size();
  }
};

template <class Mask>
struct FromKeyTile {
  Mask mask;

  TS_DEVICE int tile_at(int rank) const { return mask.key_tile_at(rank); }
  TS_DEVICE auto candidates(int tile) const { return mask.query_tiles(tile); }
  TS_DEVICE Cover cover(int tile, int other) const { return mask.cover(other, tile); }
  TS_DEVICE int work(int tile) const {
    if constexpr (kIsOnGrid<typename Mask::Params>)
      return mask.keys().is_extra(tile) ? mask.queries().count() : 0;
    return candidates(tile).size();
  }
};

// Gives the two blocks of a cluster the same tickets: block 0 draws them and passes them on. Lives in shared
// memory.
class PairedTickets {
 public:
  TS_DEVICE void init() {
    passed_.init(1);
    taken_.init(1);
  }

  // The first ticket from `end` up must be the last that is asked for.
  TS_DEVICE int next(uint32_t round, int* counter, int end) {
    if (blockIdx.x % 2 == 0) {
      taken_.wait(round - 1, "the other block to take its ticket");
      const int ticket = draw_ticket(counter);
      if (elected()) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %1, [%2];" ::"r"(
                         address_in(1, &ticket_)),
                     "r"(ticket), "r"(address_in(1, &passed_))
                     : "memory");
      }
      return ticket;
    }
    if (elected()) passed_.arrive_expecting(sizeof(ticket_));
    passed_.wait(round, "the other block's ticket");
    const int ticket = uniform(ticket_);
    if (ticket < end && elected()) taken_.arrive_in(0);
    return ticket;
  }

 private:
  int ticket_;
  Barrier passed_;
  Barrier taken_;
};

// Lives in shared memory. Whole warps call its methods.
class Scheduler {
 public:
  // The loader asks for more this many visits before it runs out: early enough to hide a chain of global
  // loads, and no earlier, since a ticket drawn too soon unbalances the end of the launch.
  static constexpr int kLead = 2;

  TS_DEVICE void init(int receiving_warps = 1) { mailbox_.init(receiving_warps, kWarpArrivals); }

  // Walk is FromQueryTile or FromKeyTile.
  template <class Walk, class Params, class Draw>
  TS_DEVICE void run(const Params& params, Draw next_ticket) {
    const Schedule& schedule = params.schedule;
    for (uint32_t sent = 0;;) {
      mailbox_.acquire(sent, "the loader's request for work");
      const int number = next_ticket();
      if (number >= schedule.tickets()) {
        if (lane_index() == 0) item_.tile = -1;
        return send(sent, 0, {}, true);
      }
      const Schedule::Ticket ticket = schedule.read(number);
      const auto [stream, rank] = ticket.place;
      const int batch = schedule.streams.batch(stream);
      const int head = schedule.streams.first_head(stream);
      const Walk walk{{params.mask, batch, head}};
      if (!schedule.is_valid(ticket, [&](int of) { return walk.work(walk.tile_at(of)); })) continue;

      const int tile = walk.tile_at(rank);
      const auto candidates = walk.candidates(tile);
      if (lane_index() == 0) item_ = {stream, batch, head, head / params.heads_per_kv_head, tile};

      // A batch is held back until it is known whether another follows.
      uint32_t held_lanes = 0;
      Visit held = Visit::to_nothing();
      for (int first = 0; first < candidates.size(); first += kWarpSize) {
        const int index = first + lane_index();
        // A box's reach is worked out again in each round, for want of registers.
        const int own = kIsOnGrid<decltype(params.mask)> ? uniform(tile) : tile;
        const Cover cover = index < candidates.size() ? walk.cover(own, candidates[index]) : Cover::kHidden;
        const uint32_t lanes = __ballot_sync(kAllLanes, cover != Cover::kHidden);
        if (lanes == 0) continue;
        if (held_lanes != 0) send(sent++, held_lanes, held, false);
        held_lanes = lanes;
        held = Visit(candidates[index], cover == Cover::kPartial);
      }
      send(sent++, held_lanes != 0 ? held_lanes : 1, held, true);
    }
  }

  TS_DEVICE VisitBatch receive(uint32_t received) {
    mailbox_.wait(received, "the scheduler's next tiles");
    return {item_, uniform(count_), uniform(ends_item_) != 0, visits_[lane_index()]};
  }

  TS_DEVICE void request_next(uint32_t received) { mailbox_.release(received); }

  // Calls use(item, visit, head) for each visit of each of an item's `heads` query heads, until no work is
  // left. Of several warps that follow, one sets the pace.
  template <bool kSetsPace, class Use>
  TS_DEVICE void follow(int heads, Use use) {
    bool starts_item = true;
    for (uint32_t received = 0;; ++received) {
      const VisitBatch batch = receive(received);
      if (batch.item.tile < 0) return;
      const int count = batch.count * heads;
      for (int done = 0, i = 0, head = batch.item.head; done < count; ++done) {
        if (done == (kSetsPace ? greater(count - kLead, 0) : 0)) request_next(received);
        const Visit visit =
            batch.visit.from_lane(i).placed(starts_item, batch.ends_item && done == count - 1);
        use(batch.item, visit, head);
        starts_item = visit.last();
        if (++i == batch.count && heads > 1) {
          i = 0;
          ++head;
        }
      }
    }
  }

 private:
  TS_DEVICE void send(uint32_t sent, uint32_t lanes, Visit visit, bool ends_item) {
    Barrier& delivered = mailbox_.acquire(sent, "the loader's request for tiles");
    if (lanes >> lane_index() & 1) visits_[__popc(lanes & low_bits(lane_index()))] = visit;
    if (lane_index() == 0) {
      count_ = __popc(lanes);
      ends_item_ = ends_item;
    }
    delivered.arrive_as_warp();
  }

  WorkItem item_;
  int count_;
  int ends_item_;
  Visit visits_[kWarpSize];
  Ring<1> mailbox_;
};

}  // namespace tilesieve
