// The pre-pass of the float32 backward pass: splits Q, dO, K and V into float16 pieces, and finds
// delta = sum(dO * O) for each query.
//
// One block takes a slab of 64 rows: of Q and dO or, in the blocks after those, of K and V. A row
// is written as DEPTH high pieces and then DEPTH low ones, and each slab has its own scale, which
// goes into its note. Slabs past the end of a head, which fill up its last item, count as zeros.
// Bound by memory.
//
// Macros: DEPTH, at least both depths.
#include "attention/backward_terms.cuh"
#include "attention/split_tile.cuh"
#include "attention/tile_copy.cuh"
#include "common/divisor.cuh"
#include "common/vector.cuh"
#include "ptx/grid.cuh"

constexpr int kRowBytes = DEPTH * sizeof(float);
using Slab = Tile<kWgmmaRows, kRowBytes>;

// The queries, or the keys.
struct Side {
  ptx::TensorMap scored, weighted, split_scored, split_weighted;
  SlabNote* notes;
  Divisor heads, slabs;
};

struct Shared {
  Slab scored, weighted, o;
  TileNote notes[2];
  SplitExchange exchanges[2];
  ptx::Mbarrier landed;
};

// Lanes l and l + 16 share a row, so that eight adjacent lanes meet no bank twice.
struct HalfRow {
  static constexpr int kVectors = kRowBytes / 32;
  Vector<float> x[kVectors];

  static __device__ __forceinline__ int row() {
    return threadIdx.x / kWarp * 16 + threadIdx.x % 16;
  }
  static __device__ __forceinline__ int half() { return threadIdx.x / 16 % 2; }
  static __device__ __forceinline__ float* at(Slab& slab, int index) {
    return &slab.at<float>(row(), (half() * kVectors + index) * 16);
  }

  __device__ __forceinline__ explicit HalfRow(Slab& slab) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) x[i] = Vector<float>::load(at(slab, i));
  }

  // Of the whole row.
  __device__ __forceinline__ float largest() const {
    float top = 0;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) top = fmaxf(top, fabsf(x[i / 4][i % 4]));
    return fmaxf(top, __shfl_xor_sync(kAllLanes, top, 16));
  }
};

// Scales this thread's row of dO into [1, 2), and records its delta and weight.
__device__ __forceinline__ void level_row(Shared& shared, Terms* slab_terms) {
  HalfRow d_o(shared.weighted);
  const SplitScale scale = split_scale(d_o.largest());
  const float up = scale.up / (1 << kSplitTop);
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < HalfRow::kVectors; ++i) {
    const auto o = Vector<float>::load(HalfRow::at(shared.o, i));
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[e] = fmaf(d_o.x[i].words[e] *= up, o[e], sums[e]);
    d_o.x[i].store(HalfRow::at(shared.weighted, i));
  }
  const float half = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  const float delta = half + __shfl_xor_sync(kAllLanes, half, 16);
  if (HalfRow::half() == 0) {
    Terms& terms = slab_terms[HalfRow::row() / 2];
    terms.delta[HalfRow::row() % 2] = delta;
    terms.weight[HalfRow::row() % 2] = scale.down * (1 << kSplitTop);
  }
}

__device__ __forceinline__ bool is_faint(float row_largest, const TileNote& note) {
  return note.faint_channel || (row_largest > 0 && row_largest < note.largest * kSplitRange);
}

extern "C" __global__ void __launch_bounds__(kWarpgroup)
    attention_backward_split(const __grid_constant__ Side queries,
                             const __grid_constant__ Side keys,
                             const __grid_constant__ ptx::TensorMap o, Terms* terms, int* redo,
                             int query_slabs) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const bool of_queries = int(blockIdx.x) < query_slabs;
  const Side& side = of_queries ? queries : keys;
  const int slab = of_queries ? blockIdx.x : blockIdx.x - query_slabs;
  const int head = slab / side.slabs;
  const Corner corner = {slab % side.slabs * kWgmmaRows, head % side.heads, head / side.heads};

  ptx::release_next_grid();
  ptx::wait_for_prior_grid();
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(&shared.landed, 1);
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive_expect(&shared.landed, (of_queries ? 3 : 2) * sizeof(Slab));
    load_tile<float>(shared.scored, side.scored, corner, &shared.landed);
    load_tile<float>(shared.weighted, side.weighted, corner, &shared.landed);
    if (of_queries) load_tile<float>(shared.o, o, corner, &shared.landed);
    if (!of_queries && corner.row == 0) redo[head] = 0;
  }
  __syncthreads();
  ptx::mbarrier_wait(&shared.landed, 0);

  const float scored_largest = HalfRow(shared.scored).largest();
  float weighted_largest = 0;
  if (of_queries) {
    level_row(shared, terms + int64_t(slab) * (kWgmmaRows / 2));
  } else {
    weighted_largest = HalfRow(shared.weighted).largest();
  }
  // The barrier inside the first split also stands between level_row() and the second.
  split_tile(shared.scored, shared.notes[0], shared.exchanges[0], 1);
  split_tile(shared.weighted, shared.notes[1], shared.exchanges[1], 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    store_tile<float>(side.split_scored, corner, shared.scored);
    store_tile<float>(side.split_weighted, corner, shared.weighted);
    ptx::tma_store_commit();
  }
  const int faint = __syncthreads_or(is_faint(scored_largest, shared.notes[0]) ||
                                     is_faint(weighted_largest, shared.notes[1]));
  if (threadIdx.x == 0) {
    side.notes[slab] = {shared.notes[0].scale.down, shared.notes[1].scale.down, faint};
    ptx::tma_store_wait<0>();
  }
}
