// Softmax along the last axis:
//
//   y[r, i] = exp(scale x[r, i]) / sum over j of exp(scale x[r, j])
//
// x and y are [rows, width] of ELEMENT, 16-byte aligned. A row is read once and held in registers,
// ITEMS elements a thread, by a TEAM that suits its width:
//
//   kLanes     a power of two of adjacent lanes, so a warp may hold several rows
//   kBlock     a block; with a STAGE other than kWhole, a block holds one slice of a longer row
//   kCluster   a cluster of blocks, one slice each, which trade summaries through shared memory
//
// Accesses move VECTOR elements. With RAGGED the width is no multiple of that: vectors then cover
// the aligned body of a row, and the first threads take one element each of its two ends.
//
// Memory bounds the speed. An element costs about eight instructions, and a team meets once.
#include "common/thread.cuh"
#include "common/vector.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"
#include "rowwise/softmax.cuh"

using T = ELEMENT;
using Piece = Vector<T, VECTOR>;

enum class Team { kLanes, kBlock, kCluster };

constexpr Team kTeam = Team::TEAM;
constexpr Stage kStage = Stage::STAGE;
constexpr int kPieces = ITEMS / VECTOR;
static_assert(ITEMS % VECTOR == 0);
static_assert(kStage == Stage::kWhole || kTeam == Team::kBlock);

struct Shape {
  int64_t rows;
  int width;
  int lanes;      // With kLanes, how many hold one row.
  int slices;     // In one row.
  int alignment;  // With RAGGED, the body starts at a multiple of this many elements.
};

// The part of a row that one thread holds. A warp's pieces are adjacent, and its lanes take them in
// turn.
struct Share {
  static constexpr int kNoEnd = INT32_MAX;

  int64_t row;
  int slice;
  int lanes;      // Of this warp, on this row.
  int64_t first;  // Where the thread's first piece is in the tensor.
  int pieces;     // Its piece p exists when p * lanes < pieces.
  int end;        // How far its element of the ragged ends is from `first`, or kNoEnd.

  __device__ __forceinline__ explicit Share(const Shape& shape) {
    int thread;  // Among all that hold the row.
    if constexpr (kTeam == Team::kLanes) {
      row = thread_in_grid() >> (__ffs(shape.lanes) - 1);
      slice = 0;
      lanes = shape.lanes;
      thread = threadIdx.x & (lanes - 1);
    } else {
      row = blockIdx.x / shape.slices;
      slice = blockIdx.x % shape.slices;
      lanes = kWarp;
      thread = slice * blockDim.x + threadIdx.x;
    }
    const int head = RAGGED ? -(row * shape.width) & (shape.alignment - 1) : 0;
    const int body = unsigned(shape.width - head) / VECTOR;
    const int skipped = (thread & -lanes) * kPieces + (thread & (lanes - 1));
    const int column = thread < head ? thread : thread + body * VECTOR;
    const bool exists = kTeam != Team::kLanes || row < shape.rows;
    first = row * shape.width + head + skipped * VECTOR;
    pieces = exists ? body - skipped : 0;
    end = exists && column < shape.width ? column - head - skipped * VECTOR : kNoEnd;
  }

  __device__ __forceinline__ bool holds(int piece) const { return piece * lanes < pieces; }
  __device__ __forceinline__ bool holds_end() const { return RAGGED && end != kNoEnd; }

  // Reduces over the lanes of this warp that hold the same row.
  template <class Combine>
  __device__ __forceinline__ float across_lanes(float x, Combine combine) const {
#pragma unroll
    for (int step = 1; step < kWarp && step < lanes; step *= 2)
      x = combine(x, __shfl_xor_sync(kAllLanes, x, step));
    return x;
  }
};

// Where the warps of a team meet, in shared memory.
struct Meeting {
  static constexpr int kMostWarps = 256;

  ptx::Mbarrier arrived;
  Summary of_warps[kMostWarps];

  __device__ __forceinline__ void open(int slices) {
    if constexpr (kTeam == Team::kCluster) {
      if (threadIdx.x == 0) {
        ptx::mbarrier_init(&arrived, 1);
        ptx::mbarrier_arrive_expect(&arrived, slices * (blockDim.x / kWarp) * sizeof(Summary));
      }
      ptx::cluster_arrive();
    }
  }

  // From the summary of this warp's elements to that of the whole team's.
  __device__ __forceinline__ Summary trade(Summary mine, int slice, int slices, Scale scale) {
    const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    if constexpr (kTeam == Team::kLanes) {
      return mine;
    } else if constexpr (kTeam == Team::kBlock) {
      if (lane == 0) of_warps[warp] = mine;
      __syncthreads();
      return merge(of_warps, warps, scale);
    } else {
      // Each block is sent every summary. Once it has them nothing more is on its way, so it can
      // end without waiting for the others.
      ptx::cluster_wait();
      if (lane < slices)
        ptx::cluster_send(&of_warps[slice * warps + warp], bit_cast<uint64_t>(mine), &arrived,
                          lane);
      ptx::mbarrier_wait(&arrived, 0);
      return merge(of_warps, slices * warps, scale);
    }
  }
};

// `summaries` is [rows, slices] for kSummarize to write, and [rows] for kNormalize to read.
extern "C" __global__ void __maxnreg__(REGISTERS)
    softmax_rows(const T* x, T* y, Summary* summaries, Shape shape, Scale scale) {
  Meeting& meeting = *reinterpret_cast<Meeting*>(ptx::dynamic_shared());
  if constexpr (kStage == Stage::kNormalize) ptx::wait_for_prior_grid();
  const Share share(shape);
  const int step = share.lanes * VECTOR;

  // Every load is issued before the first is used.
  const T* from = x + share.first;
  Piece pieces[kPieces] = {};
#pragma unroll
  for (int p = 0; p < kPieces; ++p)
    if (share.holds(p)) pieces[p] = Piece::load(from + p * step);
  T end = {};
  if (share.holds_end()) end = from[share.end];
  meeting.open(shape.slices);

  float values[ITEMS + RAGGED];
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    const float absent = share.holds(p) ? 0 : -INFINITY;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      values[p * VECTOR + i] = fmaf(pieces[p][i], scale.sign, absent);
  }
  float& end_value = values[ITEMS + RAGGED - 1];
  if (RAGGED) end_value = share.holds_end() ? widen(end) * scale.sign : -INFINITY;

  Summary mine, whole;
  if constexpr (kStage == Stage::kNormalize) {
    mine = whole = summaries[share.row];
    exponentiate(values, mine.top, scale);
  } else {
    mine.top = share.across_lanes(largest(values), [](float a, float b) { return fmaxf(a, b); });
    mine.sum = share.across_lanes(exponentiate(values, mine.top, scale),
                                  [](float a, float b) { return a + b; });
    whole = meeting.trade(mine, share.slice, shape.slices, scale);
  }
  if constexpr (kStage == Stage::kSummarize) {
    if (threadIdx.x == 0) summaries[blockIdx.x] = whole;
    return;
  }

  const float normalizer = whole.normalizer(mine.top, scale);
#pragma unroll
  for (float& value : values) value *= normalizer;
  T* to = y + share.first;
#pragma unroll
  for (int p = 0; p < kPieces; ++p)
    if (share.holds(p)) Piece::of(values + p * VECTOR).store(to + p * step);
  if (share.holds_end()) to[share.end] = narrow<T>(end_value);
}
