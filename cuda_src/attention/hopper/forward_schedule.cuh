// The parameters of forward.cu, and which work tiles each of its persistent blocks takes.
#pragma once

#include "attention/hopper/forward_layout.cuh"
#include "attention/split_job.cuh"

constexpr int kAheadLoads = AHEAD_LOADS;

// If the last wave would leave most blocks idle, each of its work tiles is shared among several.
struct LastWave {
  int first;       // The work tiles from this one on are shared.
  Divisor blocks;  // So many share one.
  int rows;        // Each takes at most so many of its queries.
};

struct PersistentParams {
  Params common;
  LastWave last_wave;
  SplitJob split_job;  // With AHEAD_LOADS.
};

struct BlockWork : Work {
  // Finds this block's n-th work tile, if it has one.
  __device__ __forceinline__ bool find(const PersistentParams& params, int n) {
    const LastWave& wave = params.last_wave;
    const int index = params.common.scheduler.index_of(n), past = index - wave.first;
    if (kRagged || past < 0) return find_at(params.common, index);
    if (!find_at(params.common, wave.first + past / wave.blocks)) return false;
    // To this block, the head's queries seem to end with its share.
    const int end = min(first_row + kQueries, sequence.queries.count);
    first_row += past % wave.blocks * wave.rows;
    sequence.queries.count = min(first_row + wave.rows, end);
    return true;
  }
};
