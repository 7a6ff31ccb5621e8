// Clusters (sm_90): blocks that run at the same time and can reach each other's shared memory.
#pragma once

#include "ptx/barrier.cuh"

namespace ptx {

// Counts this thread toward the cluster's barrier. Of its earlier writes, only the mbarriers that
// it initialized become visible to those who wait, which spares a fence across the whole GPU.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed;" ::
          : "memory");
}

// Waits until every thread of the cluster has arrived. Arrivals and waits must alternate.
__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

// Writes 8 bytes to the shared memory of the cluster's block `rank`, and counts them toward a
// barrier there. `target` and `barrier` name this block's own copies of the two.
__device__ __forceinline__ void cluster_send(void* target, uint64_t bits, Mbarrier* barrier,
                                             int rank) {
  asm volatile(
      "{\n"
      ".reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %0, %3;\n"
      "mapa.shared::cluster.u32 barrier, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [target], %1, [barrier];\n"
      "}" ::"r"(shared_address(target)),
      "l"(bits), "r"(shared_address(barrier)), "r"(rank)
      : "memory");
}

}  // namespace ptx
