// What the warps of a two-pass kernel agree on: parameters, tile sizes and shared memory. The file
// that includes this has defined kByKey.
//
// The kernel by query and the kernel by key mirror each other, so their tensors are named by role:
//
//              own rows      streamed rows
//   scored     Q  or K       K or Q           their product is S, or its transpose
//   weighted   dO or V       V or dO          their product is dP, or its transpose
#pragma once

#include "attention/dkdv_rows.cuh"
#include "attention/dq_rows.cuh"
#include "attention/hopper/split_tile.cuh"
#include "attention/hopper/tile_copy.cuh"
#include "attention/scheduler.cuh"
#include "pipeline/pipeline.cuh"

constexpr int kStep = STEP;  // Streamed rows in a stage.
constexpr int kStages = STAGES;
constexpr int kOwnStages = OWN_STAGES;
constexpr bool kStoresDs = DMASK;
constexpr int kConsumers = CONSUMERS;
// Where a slab's gradients outgrow one warpgroup's registers, both consumers take the same slab,
// and each takes half of the channels: of the dot products, which they exchange, and of the
// gradients.
constexpr int kSlices = SLICES, kSlabs = kConsumers / kSlices;
constexpr int kWorkRows = kSlabs * kSlabRows;
// Whether backward_prepare.cu has done the queries. Otherwise the kernel by query does.
constexpr bool kPrepared = kSplit && kSlices > 1;
// Two consumers with a slab each take the tensor cores in rotation.
constexpr bool kPingPong = kSlabs == 2;

static_assert(kScratchRows % kStep == 0 && (kSlices == 1 || kStep <= kSlabRows));
static_assert(kConsumers == 2 || (kSlices == 1 && kStep <= kSlabRows));
static_assert(!kSplit || kStep <= kSlabRows, "a stage must have one scale");
static_assert(kSplit || HELD == 0, "ptxas 13.0 gave two held 16-bit operands the same registers");

// Named barriers: one for each consumer, and then one for each slab.
enum Barrier { kPingPongBarrier = 1, kSlabBarrier = kPingPongBarrier + kConsumers };

struct Params {
  ptx::TensorMap own_scored, own_weighted, scored, weighted;
  ptx::TensorMap scored_gradient;  // dQ or dK.
  ptx::TensorMap extra;            // O or dV.
#if SPLITS_QUERIES
  ptx::TensorMap split_q, split_do;
#endif
  Shape shape;
  TileScheduler scheduler;
  BackwardBuffers buffers;
};

using StepWalk = TileWalk<kSlabs, kStep, kByKey, !kStoresDs>;

// A work tile: kWorkRows own rows of one head.
struct Work : WorkTile {
  Sequence sequence;
  int taken = 0;

  // Moves to this block's next work tile that has rows, if there is one.
  __device__ __forceinline__ bool advance(const Params& params) {
    do {
      const TileScheduler& scheduler = params.scheduler;
      if (!scheduler.find_at<kWorkRows>(scheduler.index_of(taken++), *this)) return false;
      sequence = Sequence::of<kRagged>(params.shape, head.entry);
    } while (kRagged && first_row >= own().extent());
    return true;
  }

  __device__ __forceinline__ const Rows& own() const {
    return kByKey ? sequence.keys : sequence.queries;
  }

  // The steps that `count` own rows from `first` on meet. All of dS is stored, zeros included.
  __device__ __forceinline__ BlockRange steps(int first, int count) const {
    const Band band = sequence.band<kByKey>();
    return kStoresDs ? BlockRange{0, ceil_div(band.columns, kStep)}
                     : band.tiles_met<kStep>(first, count);
  }

  // By key, a work tile streams each of the query heads in its group, one after another.
  __device__ __forceinline__ int members(const Shape& shape) const {
    return kByKey ? shape.group.value : 1;
  }
  __device__ __forceinline__ Head query_head(const Shape& shape, int member) const {
    return kByKey ? head.member(shape, member) : head;
  }

  __device__ __forceinline__ StepWalk walk(const Shape& shape, int member, BlockRange range) const {
    return {shape, query_head(shape, member), first_row, range};
  }
};

template <int kRows>
struct TilePair {
  RowTile<kRows, kHeadDim> scored;
  RowTile<kRows, kValueDim> weighted;
};

using Own = TilePair<kSlabRows>;
using Stage = TilePair<kStep>;
using OutputTile = RowTile<kSlabRows, kValueDim>;
using State = PipelineState<kStages>;
using OwnState = PipelineState<kOwnStages>;

// Unless they are prepared, the slabs of O lead the stream of the kernel by query, in so many
// stages.
constexpr int kOutputStages = kByKey || kPrepared                            ? 0
                              : sizeof(Stage) >= kSlabs * sizeof(OutputTile) ? 1
                                                                             : kSlabs;

struct SharedStorage {
  Own own[kSlabs][kOwnStages];  // In the end these hold the gradients of the same rows.
  Stage stages[kStages];
  // Each slice's share of S and dP, as its threads hold them.
  float4 shares[kSlices > 1 ? kConsumers * kStep / 4 : 1][kSlices > 1 ? kWarpgroup : 1];
  QueryTerms terms[kByKey ? kStages : 1][kByKey ? kStep / QueryTerms::kQueries : 1];
  // These three serve the kernel by query in float32.
  ScaleMetadata metadata[kSlabs][2];
  SplitExchange exchanges[kSlabs][2];
  Bounds bounds[kConsumers][kWarpgroup / kWarp];
  StageBarriers<kStages> full, empty;
  StageBarriers<kOwnStages> own_full[kSlabs], own_written[kSlabs];

  __device__ __forceinline__ OutputTile& output(State state, int slab) {
    return reinterpret_cast<OutputTile*>(&stages[state.stage])[kOutputStages == 1 ? slab : 0];
  }
};
