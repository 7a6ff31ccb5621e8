// The warps of forward.cu that fill the ring: the producer and the splitter.
#pragma once

#include "attention/hopper/forward_layout.cuh"
#include "attention/hopper/split_ahead.cuh"
#include "ptx/bulk.cuh"

// Runs while the barriers are set up, and asks for the tile that has the longest way to go: the
// first K, through any splitter, or Q, which a pre-pass has not brought into L2.
__device__ __forceinline__ void prefetch(const Params& params) {
  if (Work work; !kRagged && work.find(params, 0)) {
    if constexpr (!kPresplit) {
      prefetch_tile<KeyTile>(params.k, work.keys(params.shape, work.tiles.first));
    } else {
#pragma unroll
      for (int i = 0; i < kQueryStages; ++i)
        prefetch_tile<KeyTile>(params.q, work.queries(i * kKeys));
    }
  }
  ptx::tma_prefetch_map(&params.q);
  ptx::tma_prefetch_map(&params.v);
  ptx::tma_prefetch_map(&params.o);
}

__device__ __forceinline__ void produce(Ring& ring, const Params& params,
                                        const SplitJob& split_job) {
  // If every block filled its whole ring at once, each would wait longer for its first tiles.
  constexpr int kFirstLoads = 3;
  State producer, oldest;
  int started = 0;
  // Loads the next stage and, with PRESPLIT, the metadata of a tile of K or V.
  const auto fill = [&]<class Target>(Target*, const ptx::TensorMap& map, Corner corner,
                                      const ScaleMetadata* metadata) {
    const State state = producer.next();
    if (started < kStages && ++started > kFirstLoads) ring.full.wait(oldest.next());
    ring.empty.wait_previous_phase(state);
    in_one_lane([&] {
      ptx::Mbarrier* full = ring.full.at(state);
      const bool described = kPresplit && metadata != nullptr;
      ptx::mbarrier_arrive_expect(full, sizeof(Target) + described * sizeof(ScaleMetadata));
      load_tile(reinterpret_cast<Target&>(ring.stages[state.stage]), map, corner, full);
      if (described) ptx::bulk_load(&ring.metadata(state), metadata, sizeof(ScaleMetadata), full);
    });
  };
  constexpr KeyTile* kAsKeys = nullptr;
  constexpr ValueTile* kAsValues = nullptr;

  Work work;
  for (int n = 0; work.find(params, n); ++n) {
    if (work.vacant()) continue;
#pragma unroll 1
    for (int i = 0; i < kQueryStages; ++i)
      fill(kAsKeys, params.q, work.queries(i * kKeys), nullptr);
    if constexpr (AHEAD_LOADS > 0)
      await_split(split_job, work.head.of_keys(params.shape).among(params.shape.kv_heads));
#pragma unroll 1
    for (KeyWalk walk = work.walk(params.shape, work.tiles); walk.advance();) {
      const Corner corner = work.keys(params.shape, walk.tile());
      const ScaleMetadata* metadata = params.metadata + unsigned(corner.row) / kKeys * 2;
      fill(kAsKeys, params.k, corner, metadata);
      fill(kAsValues, params.v, corner, metadata + 1);
    }
  }
}

// Queries pass through untouched: the consumers split them as they read them.
template <class AnyRing>  // As a template, it is not compiled for 16-bit tiles.
__device__ __forceinline__ void split_tiles(AnyRing& ring, const Params& params) {
  State splitter;
  Work work;
  for (int n = 0; work.find(params, n); ++n) {
    if (work.vacant()) continue;
    const int stages = 2 * work.walk(params.shape, work.tiles).count();
#pragma unroll 1
    for (int i = -kQueryStages; i < stages; ++i) {
      const State state = splitter.next();
      ring.full.wait(state);
      if (i >= 0) {
        split_tile(ring.stages[state.stage], ring.metadata(state), ring.exchanges[state.stage],
                   kSplitBarrier);
      }
      ring.split.arrive(state);
    }
  }
}
