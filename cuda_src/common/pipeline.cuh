// A ring of shared-memory stages between a producer and consumer warps (sm_90).
#pragma once

#include "common/numeric.cuh"
#include "ptx/barrier.cuh"

// A place in the ring. Every role keeps its own, and all pass the stages in the same order.
template <int kStages>
struct Cursor {
  int stage = 0;
  int parity = 0;  // Of the lap.

  // Returns this place and moves to the next.
  __device__ __forceinline__ Cursor take() {
    const Cursor here = *this;
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
    return here;
  }
};

// One mbarrier for each stage, whose phase ends once a lap.
template <int kStages>
struct Signal {
  ptx::Mbarrier barriers[kStages];

  __device__ __forceinline__ void init(int arrivals) {
    for (ptx::Mbarrier& barrier : barriers) ptx::mbarrier_init(&barrier, arrivals);
  }

  __device__ __forceinline__ ptx::Mbarrier* at(Cursor<kStages> place) {
    return &barriers[place.stage];
  }

  // One arrival for the whole warp.
  __device__ __forceinline__ void arrive(Cursor<kStages> place) {
    ptx::mbarrier_arrive_warp(at(place));
  }

  __device__ __forceinline__ void wait(Cursor<kStages> place) {
    ptx::mbarrier_wait(at(place), place.parity);
  }

  // Passes at once on the first lap.
  __device__ __forceinline__ void wait_previous_lap(Cursor<kStages> place) {
    ptx::mbarrier_wait(at(place), place.parity ^ 1);
  }
};
