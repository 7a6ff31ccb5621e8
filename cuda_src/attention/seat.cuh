// Where a consumer thread's part of an accumulator, or of an A operand, lies in a tile.
#pragma once

#include "attention/fragments.cuh"
#include "common/opaque.cuh"

// A consumer thread's share of 64 rows in a tile, from row `top` on. Make one for each use, so that
// no address outlives it.
class Seat {
 public:
  __device__ __forceinline__ int warp_row() const { return thread_ / kWarp % 4 * 16; }
  __device__ __forceinline__ int row(int r) const { return warp_row() + r * 8 + lane() / kQuad; }
  __device__ __forceinline__ int column() const { return lane() % kQuad * 2; }

  // Floats i and i + 1 of the accumulator layout.
  template <class AnyTile>
  __device__ __forceinline__ float2& pair(AnyTile& tile, int top, int i) const {
    return tile.template at<float2>(top + row(row_of(i)),
                                    (column() + column_of(i)) * sizeof(float));
  }

  // What this lane names to load or store the warp's 16 x 16 operands that start at `byte`.
  template <class AnyTile>
  __device__ __forceinline__ void* matrix_row(AnyTile& tile, int top, int byte) const {
    return &tile.template at<uint4>(top + warp_row() + lane() % 16, byte + lane() / 16 * 16);
  }

 private:
  __device__ __forceinline__ unsigned lane() const { return thread_ % kWarp; }
  unsigned thread_ = opaque(threadIdx.x);
};
