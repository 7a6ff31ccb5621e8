// Attention in float32 FMA, for every GPU, shape and option.
//
//   s = mask + cap(scale * Q K^T),   lse = log(sum(exp(s))),   O = exp(s - lse) V
//
// Q, K and V are [batch, head, row, channel] with any strides but the last; O and lse are dense.
// A block keeps a tile of one head's queries in shared memory and streams the keys of their band
// past them, 64 at a time, with the online softmax: each row carries its largest score so far, and
// its sums are rescaled when that grows. A row that sees no key gets O = 0 and lse = -inf.
//
// With `redo`, one flag for each 64 queries of a head, only tiles with a raised flag are computed.
// That is how data which the Hopper kernel cannot hold gets here without a wait on the host.
//
// Macros: DTYPE; WIDTH, at least both depths; LANE_ROWS and WARPS, which size the tile.
// The FMA rate bounds its speed: with 8 rows a lane, one shared-memory load feeds 16 of them.
#include "attention/portable.cuh"

using T = DTYPE;
using Tiles = FmaTiles<WIDTH, LANE_ROWS, WARPS>;

constexpr int kSlab = 64;  // Queries under one flag.
static_assert(Tiles::kRows <= 2 * kSlab, "a tile's first and last rows must cover its flags");

struct Shared {
  Tiles::Own q;
  Tiles::Panel panel;
  Tiles::Weights weights;
};

__device__ __forceinline__ void attend(const Attention<T>& problem, int64_t matrix, int top, T* o,
                                       float* lse) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const int64_t entry = matrix / problem.heads;
  const int head = matrix % problem.heads;
  const Scores<Tiles, T, false> scores{problem, entry, head, top};
  const Matrix<T> k = problem.k_of(entry, head), v = problem.v_of(entry, head);
  Tiles::stage(shared.q, problem.q_of(entry, head), top, 0);

  Tiles::Sums sums = {};
  float largest[LANE_ROWS], total[LANE_ROWS] = {};  // Each lane totals its own columns.
#pragma unroll
  for (float& x : largest) x = -INFINITY;

  for (int first = scores.begin(); first < scores.end(); first += kStep) {
    Tiles::Dots s;
    Tiles::dot_rows(s, shared.q, shared.panel, k, first);
    scores.scale(s);
    scores.mask(s, shared.weights, first);

    float keep[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; ++i) {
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
    Tiles::add_product(sums, keep, s, shared.weights, shared.panel, v, first);
  }

  const int64_t first_row = matrix * problem.queries;
  float inverse[LANE_ROWS];
#pragma unroll
  for (int i = 0; i < LANE_ROWS; ++i) {
    const float sum = Tiles::row_sum(total[i]);
    inverse[i] = sum == 0.f ? 0.f : 1.f / sum;
    const int query = top + Tiles::row(i);
    if (lse != nullptr && Tiles::column_lane() == 0 && query < problem.queries)
      lse[first_row + query] = largest[i] + logf(sum);
  }
  Tiles::store(o + first_row * problem.value_depth, problem.queries, problem.value_depth, top, sums,
               inverse);
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads)
    attention_forward_portable(const __grid_constant__ Attention<T> problem, T* o, float* lse,
                               const int* redo) {
  const int tiles = ceil_div(problem.queries, Tiles::kRows);
  const int slabs = ceil_div(problem.queries, kSlab);
  // Last queries first: under a causal band they have the most keys.
  const auto top_of = [&](int64_t tile) { return (tiles - 1 - int(tile % tiles)) * Tiles::kRows; };
  for_each_tile(
      problem.batch * problem.heads * tiles, redo,
      [&](int64_t tile) {
        const int top = top_of(tile), last = min(top + Tiles::kRows, problem.queries) - 1;
        return FlagPair{tile / tiles * slabs + top / kSlab, tile / tiles * slabs + last / kSlab};
      },
      [&](int64_t tile) { attend(problem, tile / tiles, top_of(tile), o, lse); });
}
