// The host twin of cuda_src/ptx/cache.cuh.
#pragma once

namespace ptx {

inline void prefetch_l2(const void*) {}

}  // namespace ptx
