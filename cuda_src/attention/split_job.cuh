// The split of K and V into scratch memory, as those who share that job are told of it.
#pragma once

#include "attention/block_info.cuh"
#include "mma/split.cuh"

// A task is one tile of K or of V. Tasks are numbered by head, then by tile, with K before V.
struct SplitTask {
  int number;  // Of its key head, in the whole batch.
  Head head;
  int first;  // The first of its rows in the head.
  bool of_values;
};

// split_kv.cu takes the first heads. The forward kernel's spare warps may take the rest.
struct SplitJob {
  Divisor tiles;  // In one head.
  Tensor<const float> k, v;
  float *split_k, *split_v;
  ScaleMetadata* metadata;  // [tile of scratch][K or V]
  int early_heads;          // So many are split beforehand.
  int late_heads;
  int* counters;  // For each late head, its finished tasks; and last, the tasks that are taken.

  template <int kRows>
  __device__ __forceinline__ SplitTask task(const Shape& shape, unsigned index) const {
    const int tile = index / 2, number = tile / tiles;
    const Head head = {number / shape.kv_heads, number % shape.kv_heads};
    return {number, head, tile % tiles * kRows, index % 2 == 1};
  }
};
