// Reductions over groups of adjacent lanes. Every lane of the warp calls, and every lane of a
// group receives the same bits.
#pragma once

#include "common/numeric.cuh"

// Like fmaxf, this passes over NaN.
template <int kLanes = kWarp>
__device__ __forceinline__ float lanes_max(float x) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2)
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int kLanes = kWarp>
__device__ __forceinline__ float lanes_sum(float x) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}
