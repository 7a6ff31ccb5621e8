// A reduction over the whole warp in one instruction (sm_80), or else by shuffles.
#pragma once

#include "common/reduce.cuh"

namespace ptx {

// The largest of magnitudes, which order as their bits do. NaN may or may not be passed over.
__device__ __forceinline__ float warp_largest(float magnitude) {
#if __CUDA_ARCH__ >= 800
  return bit_cast<float>(__reduce_max_sync(kAllLanes, bit_cast<int>(magnitude)));
#else
  return lanes_max(magnitude);
#endif
}

}  // namespace ptx
