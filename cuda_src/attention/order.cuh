// The order in which the blocks of a persistent attention kernel take their items of work.
#pragma once

#include "common/divisor.cuh"

// Neighbouring blocks work on the same head, and so share what they stream in L2. A head's items go
// last, first, second to last, second...: under a causal band any run of two then costs the same.
struct Order {
  Divisor items;  // In a head.
  int run;        // How many consecutive items a block takes at a time: 1 or 2.

  // Where this block's n-th item stands among all.
  __device__ __forceinline__ int index_of(unsigned n) const {
    return run == 1 ? blockIdx.x + n * gridDim.x : (blockIdx.x + n / 2 * gridDim.x) * 2 + n % 2;
  }

  // The item at `index`, and its head, which may lie past the last.
  __device__ __forceinline__ int item_at(int index, int& head) const {
    const unsigned position = index % items;
    head = index / items;
    return position % 2 ? position / 2 : items.value - 1 - position / 2;
  }
};
