// Copies from global to shared memory that pass through no register (sm_80).
#pragma once

#include "ptx/barrier.cuh"

namespace ptx {

// Starts a copy of 8 or 16 aligned bytes. Unless `real`, zeros land and `source` is not read.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* target, const void* source, bool real) {
  static_assert(kBytes == 8 || kBytes == 16);
  const uint32_t address = shared_address(target), size = real ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(address), "l"(source),
                 "r"(size)
                 : "memory");
  }
}

// Arrives at the barrier once this thread's copies have landed.
__device__ __forceinline__ void copy_arrive(Mbarrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

}  // namespace ptx
