// Ordered accumulation in global memory: bulk additions, and the semaphore that orders them
// (sm_90).
#pragma once

#include "ptx/bulk.cuh"

namespace ptx {

// Like bulk_store, but adds the floats to those that are there.
__device__ __forceinline__ void bulk_add(float* global, const void* shared, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

// Waits until this thread's bulk stores have reached global memory, and then sets the counter.
__device__ __forceinline__ void semaphore_release(int* counter, int value) {
  asm volatile(
      "cp.async.bulk.wait_group 0;\n"
      "fence.proxy.async.global;\n"
      "st.release.gpu.global.s32 [%0], %1;" ::"l"(counter),
      "r"(value)
      : "memory");
}

// Reads the counter. This thread's later bulk copies see all that was released with that value.
__device__ __forceinline__ int semaphore_acquire(const int* counter) {
  int value;
  asm volatile(
      "ld.acquire.gpu.global.s32 %0, [%1];\n"
      "fence.proxy.async.global;"
      : "=r"(value)
      : "l"(counter)
      : "memory");
  return value;
}

// The same for data that ordinary stores and loads pass (sm_70).
__device__ __forceinline__ void store_release(int* counter, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

__device__ __forceinline__ void add_release(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

__device__ __forceinline__ int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

}  // namespace ptx
