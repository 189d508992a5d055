// Hopper's barriers, and the producer-consumer ring made of them.
#pragma once

#include <cuda/ptx>

#include "common/named_barrier.cuh"
#include "common/warp.cuh"

namespace tilesieve {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

// True in one lane of a converged warp, always the same one.
TS_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
}

// Makes this thread's writes to shared memory visible to wgmma and to the copy engine.
TS_DEVICE void fence_for_async_readers() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

// Under TILESIEVE_DEBUG a wait that outlasts `seconds` traps, and names what it was waiting for.
template <class Ready>
TS_DEVICE void spin_until(Ready ready, [[maybe_unused]] const char* name, [[maybe_unused]] uint64_t seconds) {
#ifdef TILESIEVE_DEBUG
  const uint64_t deadline = cuda::ptx::get_sreg_globaltimer() + seconds * 1'000'000'000;
#endif
  while (!ready()) {
#ifdef TILESIEVE_DEBUG
    if (cuda::ptx::get_sreg_globaltimer() > deadline)
      __assertfail(name, __FILE__, __LINE__, "a stuck wait", 1);
#endif
  }
}

// Counters in global memory, for exchanges among blocks.

// One ticket for the whole warp.
TS_DEVICE int draw_ticket(int* counter) {
  return __reduce_add_sync(kAllLanes, elected() ? atomicAdd(counter, 1) : 0);
}

TS_DEVICE void await_at_least(const int* counter, int value, const char* name) {
  constexpr uint32_t kPauseNanoseconds = 400;
  spin_until(
      [&] {
        int seen;
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
        if (seen < value) __nanosleep(kPauseNanoseconds);
        return seen >= value;
      },
      name, /*seconds=*/60);  // other blocks may rightly take a large part of a launch
}

// Where a block of the cluster keeps its twin of an object in shared memory.
TS_DEVICE uint32_t address_in(uint32_t block, const void* object) {
  uint32_t address = shared_address(object);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// One lane arrives for its warp. racecheck credits an arrival to that lane alone, so a debug build has all
// arrive.
#ifdef TILESIEVE_DEBUG
inline constexpr int kWarpArrivals = kWarpSize;
#else
inline constexpr int kWarpArrivals = 1;
#endif

// An mbarrier in shared memory.
class Barrier {
 public:
  TS_DEVICE void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }
  TS_DEVICE uint64_t* address() { return &state_; }

  TS_DEVICE void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  // A warp counts as kWarpArrivals.
  TS_DEVICE void arrive_as_warp(bool wanted = true) {
    __syncwarp();
    if ((kWarpArrivals > 1 || elected()) & wanted) arrive();
  }

  // On this barrier's twin in a block of the cluster.
  TS_DEVICE void arrive_in(uint32_t block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, this)) : "memory");
  }

  TS_DEVICE void arrive_expecting(uint32_t bytes) {
    using namespace cuda::ptx;
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &state_, bytes);
  }

  // Waits until the barrier has completed for the time numbered `round`, from 0. Round -1 passes at once.
  TS_DEVICE void wait(uint32_t round, const char* name) {
    spin_until([&] { return cuda::ptx::mbarrier_try_wait_parity(&state_, round % 2); }, name, /*seconds=*/2);
  }

 private:
  uint64_t state_;
};

// Hands kStages buffers from one producer to some consumer warps and back. Both sides number the loads from
// 0. With several kBlocks, each block's producer fills a part of the stage in all of them.
template <int kStages, int kBlocks = 1>
class Ring {
 public:
  static_assert(kBlocks <= 2, "a ring is shared by a pair of blocks at most");

  TS_DEVICE static uint32_t stage(uint32_t load) { return load % kStages; }

  // The producer arrives once, unless a whole warp fills the stage. Other consumers arrive on `releases`.
  TS_DEVICE void init(int consumer_warps, int producer_arrivals = 1, int other_consumers = 0) {
    for (int i = 0; i < kStages; ++i) {
      full_[i].init(producer_arrivals);
      empty_[i].init(consumer_warps * (kWarpArrivals + kBlocks - 1) + other_consumers);
    }
  }

  // The producer waits for the stage to be free, fills it, and arrives on the barrier returned.
  TS_DEVICE Barrier& acquire(uint32_t load, const char* name) {
    empty_[stage(load)].wait(load / kStages - 1, name);
    return full_[stage(load)];
  }

  TS_DEVICE void wait(uint32_t load, const char* name) { full_[stage(load)].wait(load / kStages, name); }

  TS_DEVICE Barrier& releases(uint32_t load) { return empty_[stage(load)]; }

  TS_DEVICE void release(uint32_t load, bool wanted = true) {
    Barrier& empty = releases(load);
    empty.arrive_as_warp(wanted);
    if (kBlocks > 1 && elected() && wanted) empty.arrive_in(blockIdx.x % 2 ^ 1);
  }

  // A block may not exit while others have yet to arrive on its barriers.
  TS_DEVICE void outlast_consumers(uint32_t loads) {
    if constexpr (kBlocks > 1) {
      for (int i = 0; i < kStages; ++i) acquire(loads + i, "the cluster's last releases");
    }
  }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// Warpgroups take turns at the tensor cores, so that one's softmax falls under the others' products. They
// must all take equally many.
template <int kWarpgroups, bool kEnforced = true>
struct Turns {
  int warpgroup;

  TS_DEVICE void begin() const {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  TS_DEVICE void await() const {
    if constexpr (kEnforced) Pair{1 + warpgroup}.sync();
  }
  TS_DEVICE void pass() const {
    if constexpr (kEnforced) Pair{warpgroup == kWarpgroups - 1 ? 1 : 2 + warpgroup}.arrive();
  }
  TS_DEVICE void end() const {
    if (warpgroup == 0) await();
  }

  using Pair = NamedBarrier<2 * kWarpgroupSize>;
};

// Ends a block's prologue, in which one thread has initialised the barriers.
template <int kBlocks = 1>
TS_DEVICE void publish_barriers() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  if constexpr (kBlocks == 1) {
    __syncthreads();
  } else {
    cuda::ptx::barrier_cluster_arrive();
    cuda::ptx::barrier_cluster_wait();
  }
}

}  // namespace tilesieve
