// The rotation in which consumer warpgroups use the tensor cores (sm_90).
#pragma once

#include "common/tile.cuh"
#include "ptx/barrier.cuh"

// Turns keep consumers out of step, so that one's other work meets another's products. All must
// take the same number. Uses kConsumers named barriers from kFirstBarrier on, unless !kTaken.
template <int kConsumers, int kFirstBarrier, bool kTaken = true>
struct Turns {
  int consumer;

  __device__ __forceinline__ void take() const {
    if (kTaken) ptx::named_sync(kFirstBarrier + consumer, 2 * kWarpgroup);
  }
  __device__ __forceinline__ void pass() const {
    if (kTaken) ptx::named_arrive(kFirstBarrier + (consumer + 1) % kConsumers, 2 * kWarpgroup);
  }

  // Before the first turn and after the last.
  __device__ __forceinline__ void open() const {
    if (consumer == kConsumers - 1) pass();
  }
  __device__ __forceinline__ void close() const {
    if (consumer == 0) take();
  }
};
