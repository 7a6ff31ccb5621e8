// A block of one head's rows in the registers of a pre-pass, and their split into float16 pieces.
//
// A thread holds eight adjacent channels of a few rows. In scratch memory a split row is its kDim
// high pieces and then its kDim low ones, in the bytes that the floats would take.
#pragma once

#include "attention/block_info.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "mma/split.cuh"
#include "ptx/warp.cuh"

constexpr int kPrepassThreads = 256;

// What the warps of a block tell each other during one split.
struct SplitVotes {
  float largest[kPrepassThreads / kWarp];
  unsigned channels[kPrepassThreads / kWarp][kWarp];
};

template <int kRows, int kDim>
struct RowBlock {
  static constexpr int kRowLanes = kDim <= 128 ? kDim / 8 : kWarp;
  static constexpr int kPassRows = kPrepassThreads / kRowLanes, kPasses = kRows / kPassRows;
  static_assert(kRows % kPassRows == 0);

  float x[kPasses][8];
  bool one_row;  // Whether the tensor ends after the first.

  static __device__ __forceinline__ int row(int pass) {
    return pass * kPassRows + threadIdx.x / kRowLanes;
  }
  static __device__ __forceinline__ int channel() { return threadIdx.x % kRowLanes * 8; }

  // Loads the rows from `first` on, with zeros past the last row and channel.
  template <class T>
  __device__ __forceinline__ RowBlock(const Tensor<const T>& tensor, Head head, const Rows& rows,
                                      int first, int channels)
      : one_row(rows.count - first == 1) {
    constexpr int kItems = kVectorItems<T>;
#pragma unroll
    for (int i = 0; i < 8 * kPasses; i += kItems) {
      const int r = first + row(i / 8), c = channel() + i % 8;
      Vector<T> vector = {};
      if (r < rows.count && c < channels)
        vector = Vector<T>::load(tensor.at(head.entry, head.index, rows.start + r) + c);
#pragma unroll
      for (int e = 0; e < kItems; ++e) x[i / 8][i % 8 + e] = vector[e];
    }
  }

  // The largest magnitude in a whole row.
  __device__ __forceinline__ float largest(int pass) const {
    float top = 0;
#pragma unroll
    for (float value : x[pass]) top = fmaxf(top, fabsf(value));
    return lanes_max<kRowLanes>(top);
  }

  __device__ __forceinline__ float dot(const RowBlock& other, int pass) const {
    float sum = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) sum = fmaf(x[pass][e], other.x[pass][e], sum);
    return lanes_sum<kRowLanes>(sum);
  }

  // Writes the pieces under one scale. The whole block calls this, with votes that are not in use.
  // With kRowsToo, a row that is not zero and lies wholly below the range underflows too.
  template <bool kRowsToo>
  __device__ __forceinline__ ScaleMetadata split_to(float* scratch, SplitVotes& votes) const {
    const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    float top = 0, least_row = INFINITY, channels[8] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int e = 0; e < 8; ++e) channels[e] = fmaxf(channels[e], fabsf(x[pass][e]));
      if constexpr (kRowsToo) {
        if (const float size = largest(pass); size > 0) least_row = fminf(least_row, size);
      }
    }
#pragma unroll
    for (float size : channels) top = fmaxf(top, size);
    top = ptx::warp_largest(top);
    if (lane == 0) votes.largest[warp] = top;
    __syncthreads();
#pragma unroll
    for (float other : votes.largest) top = fmaxf(top, other);
    const SplitScale scale = split_scale(top);

    // The low byte has a bit for each channel that is not zero, and the next for each in range.
    unsigned found = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e)
      found |= unsigned(channels[e] > 0) << e | unsigned(channels[e] >= top * kSplitRange) << 8 + e;
#pragma unroll
    for (int step = kRowLanes; step < kWarp; step *= 2)
      found |= __shfl_xor_sync(kAllLanes, found, step);
    votes.channels[warp][lane] = found;

#pragma unroll
    for (int pass = 0; pass < kPasses && channel() < kDim; ++pass) {
      uint4* to = reinterpret_cast<uint4*>(scratch + row(pass) * kDim) + channel() / 8;
      split_eight(x[pass], scale.scale, to[0], to[kDim / 8]);
    }
    __syncthreads();
#pragma unroll
    for (const auto& of_warp : votes.channels) found |= of_warp[lane];
    const int weak = lanes_sum<kRowLanes>(__popc(found & ~(found >> 8) & 0xff));
    const int strong = lanes_sum<kRowLanes>(__popc(found >> 8));
    const bool underflow =
        channels_underflow(weak, strong, one_row) || least_row < top * kSplitRange;
    return {scale, top, __syncthreads_or(underflow)};
  }
};
