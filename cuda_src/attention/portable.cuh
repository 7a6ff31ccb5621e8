// What the portable attention kernels share: their arguments, the way from dot products to
// scores, and the walk over tiles.
#pragma once

#include "attention/fma_tiles.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"
#include "ptx/shared.cuh"

// A [batch, head, row, channel] tensor with adjacent channels.
template <class T>
struct Strided {
  const T* data;
  int64_t batch_stride, head_stride, row_stride;

  __device__ __forceinline__ Matrix<T> head(int64_t batch, int index, int rows, int columns) const {
    return {data + batch * batch_stride + index * head_stride, row_stride, rows, columns};
  }
};

struct Mask {
  enum Type : int { kNone, kBool, kFloat32, kFloat16, kBfloat16 };

  const void* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;
  Type type;

  // What the element at `offset` adds to its score.
  __device__ __forceinline__ float bias(int64_t offset) const {
    if (type == kNone) return 0.f;
    if (type == kBool) return static_cast<const unsigned char*>(data)[offset] ? 0.f : -INFINITY;
    if (type == kFloat32) return static_cast<const float*>(data)[offset];
    if (type == kFloat16) return widen(static_cast<const __half*>(data)[offset]);
    return widen(static_cast<const __nv_bfloat16*>(data)[offset]);
  }
};

// Query i sees key j when lowest <= j - i <= highest. A softcap of zero means none.
template <class T>
struct Attention {
  Strided<T> q, k, v;
  Mask mask;
  int64_t batch;
  int heads, group;  // `group` adjacent heads share one key head.
  int queries, keys, depth, value_depth;
  int lowest, highest;
  float scale, softcap;

  __device__ __forceinline__ Matrix<T> q_of(int64_t entry, int head) const {
    return q.head(entry, head, queries, depth);
  }
  __device__ __forceinline__ Matrix<T> k_of(int64_t entry, int head) const {
    return k.head(entry, head / group, keys, depth);
  }
  __device__ __forceinline__ Matrix<T> v_of(int64_t entry, int head) const {
    return v.head(entry, head / group, keys, value_depth);
  }
};

// e^x. Callers subtract before this multiplies, which keeps scores far from zero accurate.
__device__ __forceinline__ float exponential(float x) { return ptx::exp2(x * kLog2e); }

// One head's scores as seen from a block whose own rows, from `top`, are queries, or keys if
// kByKey.
template <class Tiles, class T, bool kByKey>
struct Scores {
  const Attention<T>& problem;
  int64_t entry;
  int head, top;

  __device__ __forceinline__ int own_count() const {
    return kByKey ? problem.keys : problem.queries;
  }
  __device__ __forceinline__ int other_count() const {
    return kByKey ? problem.queries : problem.keys;
  }
  // The band, as bounds on (streamed row - own row).
  __device__ __forceinline__ int lowest() const {
    return kByKey ? -problem.highest : problem.lowest;
  }
  __device__ __forceinline__ int highest() const {
    return kByKey ? -problem.lowest : problem.highest;
  }

  // The streamed rows that any own row sees.
  __device__ __forceinline__ int begin() const { return max(top + lowest(), 0); }
  __device__ __forceinline__ int end() const {
    return min(min(top + Tiles::kRows, own_count()) + highest(), other_count());
  }

  // Scales and caps dot products.
  __device__ __forceinline__ void scale(typename Tiles::Dots& dots) const {
#pragma unroll
    for (auto& row : dots)
#pragma unroll
      for (float& x : row) x = __fmul_rn(x, problem.scale);  // Never fused: both passes round it.
    if (problem.softcap == 0.f) return;
    const float inverse = 1.f / problem.softcap;
#pragma unroll
    for (auto& row : dots)
#pragma unroll
      for (float& x : row) x = __fmul_rn(problem.softcap, tanhf(x * inverse));
  }

  // Adds the mask to the scores of the streamed rows from `first`, and makes hidden ones -inf.
  // The biases pass through `spare`, so that one short loop reads every type of mask, coalesced.
  __device__ __forceinline__ void mask(typename Tiles::Dots& scores, typename Tiles::Weights& spare,
                                       int first) const {
    const Mask& mask = problem.mask;
    if (mask.type == Mask::kNone && first + kStep <= other_count() &&
        first - (top + Tiles::kRows - 1) >= lowest() && first + kStep - 1 - top <= highest())
      return;

    const int corner = top + Tiles::warp_row();
    const int64_t base = entry * mask.batch_stride + head * mask.head_stride;
    __syncwarp();
#pragma unroll 4
    for (int pass = 0; pass < Tiles::kWarpRows * kStep / kWarp; ++pass) {
      const unsigned index = pass * kWarp + threadIdx.x % kWarp;
      const int r = kByKey ? index % Tiles::kWarpRows : index / kStep;
      const int s = kByKey ? index / Tiles::kWarpRows : index % kStep;
      const int own = corner + r, other = first + s;
      const int query = kByKey ? other : own, key = kByKey ? own : other;
      const bool seen = own < own_count() && other < other_count() && other - own >= lowest() &&
                        other - own <= highest();
      spare[Tiles::warp_row() + r][s] =
          seen ? mask.bias(base + query * mask.query_stride + key * mask.key_stride) : -INFINITY;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Tiles::kWarpRows / kRowLanes; ++i)
#pragma unroll
      for (int j = 0; j < kLaneSteps; ++j) {
        const float bias = spare[Tiles::row(i)][Tiles::step(j)];
        scores[i][j] = bias == -INFINITY ? bias : scores[i][j] + bias;
      }
  }
};

// The flags that lie over a tile, as offsets. They may be the same one.
struct FlagPair {
  int64_t first, last;
};

// Deals the tiles below `count` out to the blocks, and calls work(tile) for each; with `redo`, only
// for those under a raised flag. Nearly always there is none, so the lanes look at 32 tiles at
// once, and know where to look before the launch in front has ended.
template <class FlagsOf, class Work>
__device__ __forceinline__ void for_each_tile(int64_t count, const int* redo, FlagsOf flags_of,
                                              Work work) {
  const int64_t blocks = gridDim.x;
  for (int64_t first = blockIdx.x; first < count; first += blocks * kWarp) {
    const int64_t mine = first + threadIdx.x % kWarp * blocks;
    const bool flagged = redo != nullptr && mine < count;
    const FlagPair flags = flagged ? flags_of(mine) : FlagPair{};
    ptx::wait_for_prior_grid();
    const bool wanted = flagged ? (redo[flags.first] | redo[flags.last]) != 0 : mine < count;
    unsigned left = __ballot_sync(kAllLanes, wanted);
    // The loop's own exit lies beyond the work, in instructions that no cache holds yet.
    if (left == 0 && first + blocks * kWarp >= count) return;
    for (; left != 0; left &= left - 1) work(first + (__ffs(left) - 1) * blocks);
  }
}
