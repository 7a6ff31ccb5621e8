// A thread's place in a one-dimensional launch.
#pragma once

#include <stdint.h>

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}
