// Hints to the caches.
#pragma once

namespace ptx {

// Asks for the line at this address to be brought into L2.
__device__ __forceinline__ void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace ptx
