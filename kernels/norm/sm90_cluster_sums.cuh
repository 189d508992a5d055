// Sums over the blocks of a cluster. Each sends its own to all, and waits only for theirs: a cluster barrier
// would wait for the previous row's stores too.
#pragma once

#include "common/sm90_sync.cuh"
#include "norm/gpu_params.h"

namespace tilesieve::norm {

class ClusterSums {
 public:
  TS_DEVICE void join() {
    if (threadIdx.x == 0) {
      for (Inbox& inbox : inboxes()) inbox.filled.init(1);
    }
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }

  // Lane i has the block's sum number i % kMostSums, and gets the cluster's. Two inboxes are enough: a block
  // that is two rounds on has heard from all, and each sent after a barrier that followed its own reading.
  TS_DEVICE float total(float value, uint32_t round, int blocks) {
    Inbox& inbox = inboxes()[round % 2];
    const int slot = lane_index() % kMostSums;
    if (threadIdx.x == 0) inbox.filled.arrive_expecting(blocks * sizeof(inbox.sums[0]));
    if (const int to = threadIdx.x / kMostSums; to < blocks) {
      const float* place = &inbox.sums[cuda::ptx::get_sreg_cluster_ctarank()][slot];
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                   :
                   : "r"(address_in(to, place)), "f"(value), "r"(address_in(to, &inbox.filled))
                   : "memory");
    }
    inbox.filled.wait(round / 2, "the sums of the cluster's blocks");

    float total = 0;
#pragma unroll
    for (int block = 0; block < kMostClusterBlocks; ++block) {
      if (block < blocks) total += inbox.sums[block][slot];
    }
    return total;
  }

 private:
  struct Inbox {
    float sums[kMostClusterBlocks][kMostSums];
    Barrier filled;
  };

  TS_DEVICE static Inbox (&inboxes())[2] {
    __shared__ Inbox memory[2];
    return memory;
  }
};

}  // namespace tilesieve::norm
