// The host twin of cuda_src/ptx/copy.cuh.
#pragma once

#include "ptx/barrier.cuh"

namespace ptx {

using emulator::copy_arrive;

template <int kBytes>
void copy_async(void* target, const void* source, bool real) {
  emulator::copy_async(target, source, kBytes, real ? kBytes : 0);
}

}  // namespace ptx
