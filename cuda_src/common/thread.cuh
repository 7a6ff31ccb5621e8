// A thread's place in a one-dimensional launch.
#pragma once

#include "common/numeric.cuh"

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

// The warp's number, in a form that the compiler knows to be the same in every lane.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, int(threadIdx.x / kWarp), 0);
}
