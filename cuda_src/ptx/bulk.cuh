// Bulk copies of plain bytes (sm_90). Addresses and sizes are multiples of 16.
#pragma once

#include "ptx/tma.cuh"

namespace ptx {

// Starts a copy to shared memory, which counts toward the barrier's bytes.
__device__ __forceinline__ void bulk_load(void* shared, const void* global, int bytes,
                                          Mbarrier* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// Starts a copy from shared memory, in the group that tma_store_commit() closes.
__device__ __forceinline__ void bulk_store(void* global, const void* shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

}  // namespace ptx
