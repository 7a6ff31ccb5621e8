// Attention's gradients on the tensor cores of any card from Turing on, in two passes.
//
// The formulas, the passes and the names of their tensors are those of hopper/backward_two_pass,
// and all but the main loop is shared with it. backward_prepare.cu has found each query's first
// terms and, in float32, left all four inputs as float16 pieces.
//
// A block takes one work tile and keeps its own rows in shared memory. With two stages, the next
// streamed rows travel while it works on these. Where a slab's gradients outgrow the registers,
// blockIdx.y picks one slice of their channels, and each slice computes S and dP again.
//
// The file that includes this has defined kByKey. Macros, beside those of config.cuh, tile_copy.cuh
// and products.cuh: STEP streamed rows in each of STAGES stages; SLICES; BLOCKS, how many should
// share a multiprocessor; DMASK. The tensor cores and ldmatrix bound its speed.
#pragma once

#include "attention/dkdv_rows.cuh"
#include "attention/dq_rows.cuh"
#include "attention/mma/products.cuh"
#include "attention/scheduler.cuh"
#include "ptx/grid.cuh"

constexpr int kStep = STEP, kStages = STAGES, kSlices = SLICES;
constexpr bool kStoresDs = DMASK;
static_assert(kStep <= kSlabRows && kStages <= 2);

struct Params {
  Tensor<const Element> q, d_o, k, v;
  Tensor<Element> scored_gradient;  // dQ or dK.
  Tensor<Element> dv;
  Shape shape;
  TileScheduler scheduler;
  BackwardBuffers buffers;
};

template <int kRows>
struct TilePair {
  RowTile<kRows, kHeadDim> scored;
  RowTile<kRows, kValueDim> weighted;
};

using Stage = TilePair<kStep>;

struct SharedStorage {
  TilePair<kWorkRows> own;  // In the end these hold the gradients of the same rows.
  Stage stages[kStages];
  QueryTerms terms[kStages][kStep / QueryTerms::kQueries];  // By key.
  Bounds bounds[kSlabs][4];                                 // By query.
};

// Q and dO, or K and V, of one head.
struct SourcePair {
  Source scored, weighted;

  static __device__ __forceinline__ SourcePair of(const Params& params, const Sequence& sequence,
                                                  Head head, bool keys) {
    const Shape& shape = params.shape;
    const Rows& rows = keys ? sequence.keys : sequence.queries;
    const Divisor& heads = keys ? shape.kv_heads : shape.heads;
    return {
        operand_rows<kHeadDim>(keys ? params.k : params.q, head, rows, heads, shape.head_dim),
        operand_rows<kValueDim>(keys ? params.v : params.d_o, head, rows, heads, shape.value_dim)};
  }

  template <int kRows>
  __device__ __forceinline__ void load(TilePair<kRows>& tiles, int first) const {
    load_tile<kHeadDim>(tiles.scored, scored.from(first));
    load_tile<kValueDim>(tiles.weighted, weighted.from(first));
  }
};

// The block's work tile.
struct Work : WorkTile {
  Sequence sequence;

  __device__ __forceinline__ explicit Work(const Params& params) {
    params.scheduler.find_at<kWorkRows>(blockIdx.x, *this);
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    sequence = Sequence::of<kRagged>(params.shape, head.entry);
  }

  __device__ __forceinline__ const Rows& own() const {
    return kByKey ? sequence.keys : sequence.queries;
  }
  __device__ __forceinline__ bool vacant() const { return kRagged && first_row >= own().extent(); }
  __device__ __forceinline__ int slice() const { return kSlices > 1 ? blockIdx.y : 0; }

  // Stores this slice of a gradient that the block has written to a tile.
  template <int kColumns, class AnyTile>
  __device__ __forceinline__ void store(const Tensor<Element>& to, int channels,
                                        AnyTile& tile) const {
    const Target target = Target::of(to, head, own().start, own().extent(), channels);
    store_tile<kColumns>(target.from(first_row), tile, slice() * kColumns);
  }
};

// Adds weights times the streamed rows to one gradient of each slab.
template <int kDim, class GradientOf, class Reuse = NoReuse>
__device__ __forceinline__ void add_gradient(RowTile<kStep, kDim>& rows, int slice,
                                             GradientOf gradient, Reuse reuse = {}) {
  multiply_weights<kDim / kSlices, kDim>(
      rows, slice * (kDim / kSlices), [&](int slab) -> auto& { return gradient(slab).weights; },
      [&](int slab) { return gradient(slab).sums; },
      [&](int slab, int part, const auto& sums) { gradient(slab).fold(part, sums); }, reuse);
}

// Takes each slab's DqRows or DkDvRows through all its steps. add_gradients(stage) ends a step.
template <class Slabs, class AddGradients>
__device__ __forceinline__ void mainloop(SharedStorage& shared, const Params& params,
                                         const Work& work, Slabs& rows,
                                         AddGradients add_gradients) {
  const Shape& shape = params.shape;
  const Band band = work.sequence.band<kByKey>();
  // All of dS is stored, zeros included.
  const BlockRange steps = kStoresDs ? BlockRange{0, ceil_div(band.columns, kStep)}
                                     : band.tiles_met<kStep>(work.first_row, kWorkRows);
  SourcePair::of(params, work.sequence, work.head, kByKey).load(shared.own, work.first_row);
  OwnOperand<kHeadDim> scored = {shared.own.scored};
  OwnOperand<kValueDim> weighted = {shared.own.weighted};

#pragma unroll 1
  for (int member = 0; member < (kByKey ? shape.group.value : 1); ++member) {
    const Head head = kByKey ? work.head.member(shape, member) : work.head;
    const auto streamed =
        SourcePair::of(params, work.sequence, kByKey ? head : head.of_keys(shape), !kByKey);
    TileWalk<kSlabs, kStep, kByKey, !kStoresDs> walk(shape, head, work.first_row, steps);
    const auto load = [&](int stage) {
      const int first = walk.tile() * kStep;
      streamed.load(shared.stages[stage], first);
      if constexpr (kByKey) {
        const unsigned row = work.sequence.queries.scratch_row(head, shape.heads) + first;
        load_bytes<sizeof(shared.terms[0])>(shared.terms[stage],
                                            params.buffers.terms + row / QueryTerms::kQueries);
      }
    };
    bool more = walk.advance();
    if (more) load(0);
    await_tiles();
    if (member == 0) scored.load(), weighted.load();

#pragma unroll 1
    for (int stage = 0; more; stage ^= kStages - 1) {
      const auto step = per_slab(
          [&](int slab) { return rows[slab].step(head, walk.tile() * kStep, walk.kinds(slab)); });
      more = walk.advance();
      if (kStages == 2 && more) load(stage ^ 1);
      float s[kSlabs][kStep / 2], dp[kSlabs][kStep / 2];
      scored.multiply<kByKey>(s, shared.stages[stage].scored);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        rows[slab].template begin<0>(s[slab], step[slab], shared.terms[stage]);
      weighted.multiply<kByKey>(dp, shared.stages[stage].weighted);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        rows[slab].template finish<0>(s[slab], dp[slab], step[slab], shared.terms[stage]);
      add_gradients(shared.stages[stage]);
      if (kStages == 1 && more) {
        __syncthreads();
        load(0);
      }
      await_tiles();
    }
  }
  __syncwarp();  // The epilogue overwrites the warp's own rows, also where no step has run.
}
