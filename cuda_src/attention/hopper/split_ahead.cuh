// The work of split_kv.cu, done by the forward kernel's spare warps while its consumers compute.
//
// The pre-pass is bound by memory and the main loop by arithmetic, so together they take little
// more than the main loop alone. The warps draw tasks from one counter and never wait, so whatever
// a producer waits for will be done even if its own block is the only one running.
#pragma once

#include "attention/hopper/tile_copy.cuh"
#include "attention/split_job.cuh"
#include "common/opaque.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "ptx/cache.cuh"
#include "ptx/predicated.cuh"
#include "ptx/semaphore.cuh"

// One tile, split by one warp with few registers: it reads the tile from L2 once for the scale, and
// again for the pieces. A lane has four adjacent channels, and kInFlight loads under way.
template <int kRows, int kDim, int kInFlight>
class WarpSplit {
 public:
  // `corner` is the tile's first element, past which `rows` and `channels` remain in the tensor.
  __device__ __forceinline__ WarpSplit(const float* corner, int stride, int rows, int channels)
      : corner_(corner), stride_(stride), rows_(min(rows, kRows)), channels_(channels) {
    // The eight lanes that share a line each ask for it in every eighth pass.
    const Lane lane;
#pragma unroll 2
    for (int row = lane.row + lane.channel / 4 % 8 * kPassRows; row < rows_; row += 8 * kPassRows)
      ptx::prefetch_l2(at(row, lane.channel));
  }

  __device__ __forceinline__ ScaleMetadata measure() const {
    float sizes[4] = {};
    for_each_pass([&](const Vector<float>& x) {
#pragma unroll
      for (int e = 0; e < 4; ++e) sizes[e] = fmaxf(sizes[e], fabsf(x[e]));
    });
    float top = 0, weak = 0, strong = 0;  // The last two count channels.
#pragma unroll
    for (float& size : sizes) {
#pragma unroll
      for (int step = kRowLanes; step < kWarp; step *= 2)
        size = fmaxf(size, __shfl_xor_sync(kAllLanes, size, step));
      top = fmaxf(top, size);
    }
    top = lanes_max<kRowLanes>(top);
#pragma unroll
    for (float size : sizes) {
      if (size > 0 && Lane().channel < channels_) (size < top * kSplitRange ? weak : strong) += 1;
    }
    weak = lanes_sum<kRowLanes>(weak), strong = lanes_sum<kRowLanes>(strong);
    return {split_scale(top), top, channels_underflow(weak, strong, rows_ == 1)};
  }

  __device__ __forceinline__ void write(float* scratch, float scale) const {
    const Lane lane;
    uint2* to = reinterpret_cast<uint2*>(scratch + lane.row * kDim) + lane.channel / 4;
    const float factor = lane.channel < channels_ ? scale : 0;
    for_each_pass([&](const Vector<float>& x) {
      uint2 hi, lo;
      split(x[0] * factor, x[1] * factor, hi.x, lo.x);
      split(x[2] * factor, x[3] * factor, hi.y, lo.y);
      to[0] = hi, to[kRowLanes] = lo;
      to += 2 * kWarp;
    });
  }

 private:
  static constexpr int kRowLanes = kDim / 4, kPassRows = kWarp / kRowLanes;
  static_assert(kRowLanes <= kWarp);

  // It is found anew where it is needed, and so keeps no register.
  struct Lane {
    unsigned index = opaque(threadIdx.x) % kWarp;
    int row = index / kRowLanes, channel = index % kRowLanes * 4;
  };

  // Past the last channel, a lane reads the last four again.
  __device__ __forceinline__ const float* at(int row, int channel) const {
    return corner_ + (row * stride_ + min(channel, channels_ - 4));
  }

  // Gives `use` this lane's values of every kPassRows-th row, and zeros past the last.
  template <class Use>
  __device__ __forceinline__ void for_each_pass(Use use) const {
    const Lane lane;
    const float* from = at(lane.row, lane.channel);
    const auto load = [&](bool real) {
      Vector<uint32_t> x;
      ptx::load_or_zero<sizeof(x)>(x.words, from, real);
      from = ptx::advance(from, stride_, kPassRows * sizeof(float));
      return bit_cast<Vector<float>>(x);
    };
    int top = 0;
#pragma unroll 1
    for (; top + kInFlight * kPassRows <= rows_; top += kInFlight * kPassRows) {
      Vector<float> x[kInFlight];
#pragma unroll
      for (Vector<float>& four : x) four = load(true);
#pragma unroll
      for (const Vector<float>& four : x) use(four);
    }
#pragma unroll 1
    for (; top < kRows; top += kPassRows) use(load(top + Lane().row < rows_));
  }

  const float* const corner_;
  const int stride_, rows_, channels_;
};

// A whole warp calls this, and returns once every task is taken.
template <int kRows, int kDim, int kInFlight>
__device__ __forceinline__ void split_late_heads(const SplitJob& job, const Shape& shape) {
  const int tasks = 2 * job.tiles.value;
  while (true) {
    unsigned ticket = 0;
    in_one_lane([&] { ticket = atomicAdd(job.counters + job.late_heads, 1); });
    ticket = __reduce_max_sync(kAllLanes, ticket);  // This leaves it in a uniform register.
    if (ticket >= job.late_heads * tasks) return;

    const SplitTask task = job.task<kRows>(shape, job.early_heads * tasks + ticket);
    const Tensor<const float>& from = task.of_values ? job.v : job.k;
    const WarpSplit<kRows, kDim, kInFlight> tile(
        from.at(task.head.entry, task.head.index, task.first), from.row_stride,
        shape.keys - task.first, task.of_values ? shape.value_dim : shape.head_dim);
    const unsigned row =
        Sequence::of<false>(shape, 0).keys.scratch_row(task.head, shape.kv_heads) + task.first;
    const ScaleMetadata metadata = tile.measure();
    in_one_lane([&] { job.metadata[row / kRows * 2 + task.of_values] = metadata; });
    tile.write((task.of_values ? job.split_v : job.split_k) + int64_t(row) * kDim,
               metadata.scale.scale);
    __syncwarp();
    in_one_lane([&] { ptx::add_release(job.counters + task.number - job.early_heads, 1); });
  }
}

// Returns once TMA may read the pieces of this key head. A whole warp calls it.
__device__ __forceinline__ void await_split(const SplitJob& job, int number) {
  if (number < job.early_heads) return;
  const int* counter = job.counters + number - job.early_heads;
  while (__any_sync(kAllLanes, ptx::semaphore_acquire(counter) < 2 * job.tiles.value))
    __nanosleep(200);
}
