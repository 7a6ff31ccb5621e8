// The pre-pass for float32: splits each tile of K and of V once, so that the many blocks of the
// forward pass that read it need not. One block takes one tile of either. Bound by memory.
//
// If it leaves the later heads to hopper/split_ahead.cuh, it clears the counters for that.
//
// Macros: KEYS, the rows of a tile; HEAD_DIM and VALUE_DIM, the channels of a row in scratch.
#include "attention/row_block.cuh"
#include "attention/split_job.cuh"
#include "common/thread.cuh"
#include "ptx/grid.cuh"

struct Params {
  Shape shape;
  SplitJob job;
};

extern "C" __global__ void __launch_bounds__(kPrepassThreads)
    attention_split_kv(const __grid_constant__ Params params) {
  __shared__ SplitVotes votes;
  const Shape& shape = params.shape;
  const SplitJob& job = params.job;
  const auto [number, head, first, of_values] = job.task<KEYS>(shape, blockIdx.x);
  ptx::launch_dependents();
  ptx::wait_for_prior_grid();
  if (job.late_heads > 0) {
    for (int64_t i = thread_in_grid(); i <= job.late_heads; i += int64_t(gridDim.x) * blockDim.x)
      job.counters[i] = 0;
  }

  const Rows keys = Sequence::of<true>(shape, head.entry).keys;
  if (first >= keys.count) return;
  const int64_t row = keys.scratch_row(head, shape.kv_heads) + first;
  const ScaleMetadata metadata =
      of_values ? RowBlock<KEYS, VALUE_DIM>(job.v, head, keys, first, shape.value_dim)
                      .split_to<false>(job.split_v + row * VALUE_DIM, votes)
                : RowBlock<KEYS, HEAD_DIM>(job.k, head, keys, first, shape.head_dim)
                      .split_to<false>(job.split_k + row * HEAD_DIM, votes);
  if (threadIdx.x == 0) job.metadata[row / KEYS * 2 + of_values] = metadata;
}
