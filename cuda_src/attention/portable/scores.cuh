// What the portable attention kernels share: their inputs, the way from dot products to scores, and
// the walk over tiles. Every option is a run-time branch, so that few builds serve all problems.
//
// Macros: ELEMENT; WIDTH, at least both head sizes; LANE_ROWS and WARPS, which size the tile.
#pragma once

#include "attention/dropout.cuh"
#include "attention/portable/fma_tiles.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"
#include "ptx/shared.cuh"

using T = ELEMENT;
using Tiles = FmaTiles<WIDTH, LANE_ROWS, WARPS>;
constexpr int kLaneRows = LANE_ROWS;

enum MaskType : int { kNoMask, kBool, kFloat32, kFloat16, kBfloat16 };

// The shape keeps scores as natural logs, so its `cap` is the soft cap itself.
struct Inputs {
  Shape shape;
  Tensor<const T> q, k, v;
  MaskTensor mask;
  MaskType mask_type;

  // What the mask's element at `offset` adds to its score.
  __device__ __forceinline__ float bias(int64_t offset) const {
    if (mask_type == kNoMask) return 0.f;
    if (mask_type == kBool) return static_cast<const uint8_t*>(mask.data)[offset] ? 0.f : -INFINITY;
    if (mask_type == kFloat32) return static_cast<const float*>(mask.data)[offset];
    if (mask_type == kFloat16) return widen(static_cast<const __half*>(mask.data)[offset]);
    return widen(static_cast<const __nv_bfloat16*>(mask.data)[offset]);
  }
};

// The rows of one head that take part.
template <class Value>
__device__ __forceinline__ Matrix<Value> matrix_of(const Tensor<Value>& tensor, Head head,
                                                   const Rows& rows, int columns) {
  return {tensor.at(head.entry, head.index, rows.start), tensor.row_stride, rows.count, columns};
}

// e^x. Callers subtract before this multiplies, which keeps scores far from zero accurate.
__device__ __forceinline__ float exponential(float x) { return ptx::exp2(x * kLog2e); }

__device__ __forceinline__ float inverse_or_zero(float x) { return x == 0.f ? 0.f : 1.f / x; }

// The online softmax of a lane's rows.
struct RunningSoftmax {
  float largest[kLaneRows], total[kLaneRows] = {};  // Each lane totals its own columns.
  float keep[kLaneRows];  // What was summed before the last update must be multiplied by this.

  __device__ __forceinline__ RunningSoftmax() {
#pragma unroll
    for (float& x : largest) x = -INFINITY;
  }

  // Turns scores into weights.
  __device__ __forceinline__ void update(Tiles::Dots& s) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      float peak = largest[i];
#pragma unroll
      for (float x : s[i]) peak = fmaxf(peak, x);
      peak = Tiles::row_max(peak);
      const float shift = peak == -INFINITY ? 0.f : peak;
      keep[i] = exponential(largest[i] - shift);
      largest[i] = peak;
#pragma unroll
      for (float& x : s[i]) x = exponential(x - shift);
      total[i] = fmaf(total[i], keep[i], Tiles::lane_sum(s[i]));
    }
  }
};

// One query head's scores, as seen from a block whose own rows start at `top`. Those are queries,
// or keys if kByKey.
template <bool kByKey>
struct Scores {
  const Inputs& inputs;
  Band band;
  Head head;
  int top;

  // The steps of streamed rows that any own row meets.
  __device__ __forceinline__ BlockRange steps() const {
    return band.tiles_met<kStep>(top, Tiles::kRows);
  }

  // Scales and caps dot products.
  __device__ __forceinline__ void scale(Tiles::Dots& dots) const {
    const float scale = inputs.shape.scale, cap = inputs.shape.cap;
#pragma unroll
    for (auto& row : dots)
#pragma unroll
      for (float& x : row) x = __fmul_rn(x, scale);  // It is never fused, so both passes round it.
    if (cap == 0.f) return;
    const float inverse = 1.f / cap;
#pragma unroll
    for (auto& row : dots)
#pragma unroll
      for (float& x : row) x = __fmul_rn(cap, tanhf(x * inverse));
  }

  // Adds the mask to the scores of the streamed rows from `first`, and makes hidden ones -inf.
  // The biases pass through `spare`, so that one short loop reads every type of mask, coalesced.
  __device__ __forceinline__ void mask(Tiles::Dots& scores, Tiles::Weights& spare,
                                       int first) const {
    const MaskTensor& mask = inputs.mask;
    const bool past_rows = kByKey && top + Tiles::kRows > band.rows;
    if (inputs.mask_type == kNoMask && !past_rows && !band.cuts(top, Tiles::kRows, first, kStep))
      return;

    const int corner = top + Tiles::warp_row();
    const int64_t base = head.entry * mask.batch_stride + head.index * mask.head_stride;
    __syncwarp();
#pragma unroll 4
    for (int pass = 0; pass < Tiles::kWarpRows * kStep / kWarp; ++pass) {
      const unsigned index = pass * kWarp + threadIdx.x % kWarp;
      const int r = kByKey ? index % Tiles::kWarpRows : index / kStep;
      const int s = kByKey ? index / Tiles::kWarpRows : index % kStep;
      const int own = corner + r, other = first + s;
      const int query = kByKey ? other : own, key = kByKey ? own : other;
      const bool seen = own < band.rows && other < band.columns && own - other <= band.left &&
                        other - own <= band.right;
      spare[Tiles::warp_row() + r][s] =
          seen ? inputs.bias(base + query * mask.query_stride + key * mask.key_stride) : -INFINITY;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
#pragma unroll
      for (int j = 0; j < kLaneSteps; ++j) {
        const float bias = spare[Tiles::row(i)][Tiles::step(j)];
        scores[i][j] = bias == -INFINITY ? bias : scores[i][j] + bias;
      }
  }

  // Applies dropout to weights, or to their gradients. A lane's elements lie in one of its blocks.
  __device__ __forceinline__ void drop(Tiles::Dots& x, int first) const {
    const DropoutParams& params = inputs.shape.dropout;
    if (params.threshold == 0) return;
    const int own = top + Tiles::row(0), other = first + Tiles::step(0);
    uint32_t row =
        Dropout(params, head.entry).draw(head.index, kByKey ? other : own, kByKey ? own : other);
    constexpr uint32_t kDown = kByKey ? Dropout::jump(0, kRowLanes) : Dropout::jump(kRowLanes, 0);
    constexpr uint32_t kAcross =
        kByKey ? Dropout::jump(kColumnLanes, 0) : Dropout::jump(0, kColumnLanes);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i, row *= kDown) {
      uint32_t draw = row;
#pragma unroll
      for (int j = 0; j < kLaneSteps; ++j, draw *= kAcross)
        x[i][j] = draw > params.threshold ? x[i][j] * params.rescale : 0.f;
    }
  }
};

// Calls work(head, top) for the tiles of `rows` rows in each head, dealt out to the blocks.
//
// As a fallback, a kernel takes only the tiles for which due(head, top) holds. Nearly always there
// is none, so first each thread looks at a tile of its own. `due` may be asked more than once.
template <class Due, class Work>
__device__ __forceinline__ void for_each_tile(const Shape& shape, const Divisor& heads, int rows,
                                              bool is_fallback, Due due, Work work) {
  const int tiles = ceil_div(rows, Tiles::kRows);
  const int64_t count = int64_t(shape.batch * heads.value) * tiles, blocks = gridDim.x;
  const auto locate = [&](int64_t tile, Head& head) {
    const int matrix = tile / tiles;
    head = {matrix / heads, matrix % heads};
    // The last queries go first, since under a causal band they have the most keys.
    return (tiles - 1 - int(tile - int64_t(matrix) * tiles)) * Tiles::kRows;
  };
  if (is_fallback) {
    bool any = false;
    for (int64_t mine = blockIdx.x + threadIdx.x * blocks; mine < count;
         mine += blocks * Tiles::kThreads) {
      Head head;
      const int top = locate(mine, head);
      ptx::wait_for_prior_grid();
      any |= due(head, top);
    }
    if (!__syncthreads_or(any)) return;
  }
  ptx::wait_for_prior_grid();
  for (int64_t first = blockIdx.x; first < count; first += blocks * kWarp) {
    const int64_t mine = first + threadIdx.x % kWarp * blocks;
    Head head;
    const int top = locate(min(mine, count - 1), head);
    unsigned left = __ballot_sync(kAllLanes, mine < count && (!is_fallback || due(head, top)));
    for (; left != 0; left &= left - 1) {
      const int own_top = locate(first + (__ffs(left) - 1) * blocks, head);
      work(head, own_top);
    }
  }
}
