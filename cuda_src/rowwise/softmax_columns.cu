// Softmax along an axis that is not the last:
//
//   y[o, i, n] = exp(scale x[o, i, n]) / sum over j of exp(scale x[o, j, n])
//
// x and y are [outer, width, inner] of ELEMENT, and each (o, n) is a column. A block holds a slice
// of several adjacent columns in registers, ITEMS elements a thread. Adjacent threads take adjacent
// columns, so accesses coalesce, and the threads of one column meet in shared memory. With STAGE
// kWhole a slice is the whole width, and x is read once.
//
// The block's size and its count of columns are powers of two. Memory bounds the speed.
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"
#include "rowwise/softmax.cuh"

using T = ELEMENT;

constexpr Stage kStage = Stage::STAGE;

struct Shape {
  int64_t columns;  // outer * inner.
  int64_t inner;
  int width;
  int block_columns;
  int slices;  // In one column.
};

// From the summary of this thread's elements to that of all the block's in the same column.
__device__ __forceinline__ Summary across_threads(Summary mine, int block_columns, Scale scale) {
  Summary* of_threads = reinterpret_cast<Summary*>(ptx::dynamic_shared());
  of_threads[threadIdx.x] = mine;
  __syncthreads();
  for (int half = blockDim.x / 2; half >= block_columns; half /= 2) {
    if (int(threadIdx.x) < half) {
      const Summary a = of_threads[threadIdx.x], b = of_threads[threadIdx.x + half];
      const float top = fmaxf(a.top, b.top);
      of_threads[threadIdx.x] = {
          top, a.sum * scale.weight(a.top, top) + b.sum * scale.weight(b.top, top)};
    }
    __syncthreads();
  }
  return of_threads[threadIdx.x % block_columns];
}

// `summaries` is [columns, slices] for kSummarize to write, and [columns] for kNormalize to read.
extern "C" __global__ void softmax_columns(const T* x, T* y, Summary* summaries, Shape shape,
                                           Scale scale) {
  if constexpr (kStage == Stage::kNormalize) ptx::wait_for_prior_grid();
  // Blocks that run together take adjacent columns, and so share the sectors at their edges.
  const unsigned groups = gridDim.x / shape.slices;
  const int slice = blockIdx.x / groups;
  const int64_t column =
      int64_t(blockIdx.x % groups) * shape.block_columns + threadIdx.x % shape.block_columns;
  const int parts = blockDim.x / shape.block_columns, part = threadIdx.x / shape.block_columns;
  const int skipped = slice * parts * ITEMS + part;
  const int64_t first =
      (column / shape.inner * shape.width + skipped) * shape.inner + column % shape.inner;
  const int64_t step = parts * shape.inner;
  const bool exists = column < shape.columns;
  const int left = exists ? shape.width - skipped : 0;

  // Every load is issued before the first is used.
  T items[ITEMS] = {};
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (i * parts < left) items[i] = x[first + i * step];
  float values[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    values[i] = i * parts < left ? widen(items[i]) * scale.sign : -INFINITY;

  Summary mine, whole;
  if constexpr (kStage == Stage::kNormalize) {
    if (!exists) return;
    mine = whole = summaries[column];
    exponentiate(values, mine.top, scale);
  } else {
    mine.top = largest(values);
    mine.sum = exponentiate(values, mine.top, scale);
    whole = across_threads(mine, shape.block_columns, scale);
  }
  if constexpr (kStage == Stage::kSummarize) {
    if (exists && part == 0) summaries[column * shape.slices + slice] = whole;
    return;
  }

  const float normalizer = whole.normalizer(mine.top, scale);
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (i * parts < left) y[first + i * step] = narrow<T>(values[i] * normalizer);
}
