// The host twin of cuda_src/ptx/warp.cuh.
#pragma once

#include "common/numeric.cuh"

namespace ptx {

inline float warp_largest(float magnitude) {
  return bit_cast<float>(__reduce_max_sync(kAllLanes, bit_cast<int>(magnitude)));
}

}  // namespace ptx
