// The middle launch of a softmax whose rows are cut into slices: from the summaries of the slices,
// [rows, slices], to those of the rows, [rows]. A warp takes one row.
#include "common/thread.cuh"
#include "ptx/grid.cuh"
#include "rowwise/softmax.cuh"

extern "C" __global__ void softmax_merge(const Summary* of_slices, Summary* of_rows, int64_t rows,
                                         int slices, Scale scale) {
  const int64_t row = thread_in_grid() / kWarp;
  ptx::wait_for_prior_grid();
  if (row >= rows) return;
  // A lane may add thousands of like terms, which would drift in float32.
  const Summary whole = merge<double>(of_slices + row * slices, slices, scale);
  if (threadIdx.x % kWarp == 0) of_rows[row] = whole;
}
