// What the warps of the forward kernels agree on: parameters, tile sizes and shared memory.
#pragma once

#include "attention/forward_rows.cuh"
#include "attention/hopper/split_tile.cuh"
#include "attention/hopper/tile_copy.cuh"
#include "pipeline/pipeline.cuh"

constexpr int kKeys = KEYS;
constexpr int kStages = STAGES;
constexpr int kConsumers = CONSUMERS;
constexpr bool kQueryInRegisters = QUERY_IN_REGISTERS;
constexpr bool kPresplit = PRESPLIT;

constexpr bool kSplitsHere = kSplit && !kPresplit;
constexpr int kQueries = kConsumers * kSlabRows;
constexpr int kQueryStages = ceil_div(kQueries, kKeys);

static_assert(kHeadDim >= kValueDim, "a tile of values takes the place of one of keys");

using KeyTile = RowTile<kKeys, kHeadDim>;
using ValueTile = RowTile<kKeys, kValueDim>;
using OwnTile = RowTile<kSlabRows, kHeadDim>;
using State = PipelineState<kStages>;
using KeyWalk = TileWalk<kConsumers, kKeys, false>;

// Named barriers: one for each warpgroup that splits, then one for each consumer.
enum Barrier { kSplitBarrier = 1, kQueryBarrier = kSplitBarrier + 2 };

// If the last wave would leave most multiprocessors idle, several blocks share each of its work
// tiles.
struct LastWave {
  int first;       // The work tiles from this one on are shared.
  Divisor blocks;  // So many share one.
  int rows;        // Each takes at most so many of its queries.
};

struct Params {
  ptx::TensorMap q, k, v;  // With PRESPLIT, k and v are the output of split_kv.cu.
  ptx::TensorMap o;        // Its box is one warp's rows.
  Shape shape;
  TileScheduler scheduler;
  const ScaleMetadata* metadata;  // With PRESPLIT.
  ForwardResults results;
  LastWave last_wave;
};

// A work tile: kQueries queries of one head, against one part of their keys.
struct Work : WorkTile {
  Sequence sequence;
  BlockRange tiles;

  // Finds this persistent block's n-th work tile, if it has one.
  __device__ __forceinline__ bool find(const Params& params, int n) {
    return find_at(params, params.scheduler.index_of(n));
  }

  // In the last wave, `index` counts shares of work tiles.
  __device__ __forceinline__ bool find_at(const Params& params, int index) {
    const LastWave& wave = params.last_wave;
    const int past = index - wave.first;
    if (kRagged || past < 0) return locate(params, index);
    if (!locate(params, wave.first + past / wave.blocks)) return false;
    // To this block, the head's queries seem to end with its share.
    const int end = min(first_row + kQueries, sequence.queries.count);
    first_row += past % wave.blocks * wave.rows;
    sequence.queries.count = min(first_row + wave.rows, end);
    return true;
  }

  // A short entry of a packed batch leaves some work tiles with nothing to do.
  __device__ __forceinline__ bool vacant() const {
    return kRagged && first_row >= sequence.queries.count;
  }

  __device__ __forceinline__ KeyWalk walk(const Shape& shape, BlockRange range) const {
    return {shape, head, first_row, range};
  }

  __device__ __forceinline__ Corner queries(int row) const {
    return Corner::of(sequence.queries, head, first_row + row);
  }
  __device__ __forceinline__ Corner keys(const Shape& shape, int tile) const {
    const Head own = head.of_keys(shape);
    if constexpr (!kPresplit) return Corner::of(sequence.keys, own, tile * kKeys);
    return Corner::in_scratch(sequence.keys.scratch_row(own, shape.kv_heads) + tile * kKeys);
  }

 private:
  __device__ __forceinline__ bool locate(const Params& params, int index) {
    if (!params.scheduler.find_at<kQueries>(index, *this)) return false;
    sequence = Sequence::of<kRagged>(params.shape, head.entry);
    tiles = params.scheduler.part_of(sequence.band().tiles_met<kKeys>(first_row, kQueries), *this);
    return true;
  }
};

// A work tile passes through the ring as its queries, and then K and V of each tile in turn.
struct Ring {
  KeyTile stages[kStages];
  OwnTile own[kConsumers];  // A consumer's O on its way out and, before that, Q if it is kept here.
  // There is one for each phase, so that it may be read after its stage is released.
  ScaleMetadata scales[2][kStages];
  SplitExchange exchanges[kStages];
  StageBarriers<kStages> full, split, empty;

  __device__ __forceinline__ ValueTile& values(State state) {
    return reinterpret_cast<ValueTile&>(stages[state.stage]);
  }
  __device__ __forceinline__ ScaleMetadata& metadata(State state) {
    return scales[state.phase][state.stage];
  }
  // The barriers at which consumers wait for a stage.
  __device__ __forceinline__ StageBarriers<kStages>& ready() { return kSplitsHere ? split : full; }
};
