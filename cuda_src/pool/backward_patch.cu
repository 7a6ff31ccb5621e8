// The gradient of max pooling with a small window:
//
//   dx[p, y, x] = sum of dy[p, r, c] over the windows (r, c) whose first maximum is at (y, x)
//
// x and dx are [planes, H, W] and dy is [planes, H', W'], of ELEMENT and 16-byte aligned. A thread
// owns a patch of dx (see patch.cuh) and works out every window that touches it, also those that
// its neighbours work out. So one launch does it all, with no stored indices and no atomics.
//
// Memory bounds the speed in float32. In 16 bits, overlapping windows bring the comparisons close.
#include "common/thread.cuh"
#include "pool/patch.cuh"

constexpr int kHeight = kDown.pixels(), kWidth = kAcross.pixels();
constexpr int kTaps = SIZE_H * SIZE_W;

// The windows that read any of the patch's own pixels.
constexpr Range touching(Axis axis) {
  return {-((axis.size - 1 - axis.before) / axis.stride),
          (axis.pixels() - 1 + axis.before) / axis.stride};
}

constexpr Range kRows = touching(kDown), kColumns = touching(kAcross);

// Writes the patch by the full rule for winners.
__device__ __forceinline__ void write_by_scanning(const T* x, const T* dy, T* dx, Window window,
                                                  Place place) {
  const auto result = image_view(dx, window, place);
  const auto winner_of = [&](int row, int column) {
    return find_winner(x + place.plane * window.pixels(), window, row, column).pixel;
  };
#pragma unroll 1
  for (int row = 0; row < kHeight; ++row) {
    float sums[kWidth] = {};
    gather_gradients(sums, dy + place.plane * window.outputs(), window, result.top + row,
                     result.left, winner_of);
    result.store<X_VECTOR>(row, sums);
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    maxpool_backward_patch(const T* x, const T* dy, T* dx, Cells patches, Window window) {
  const int64_t index = thread_in_grid();
  if (index >= patches.count) return;
  const Place place = patches.place(index);

  const auto output = output_view(dy, window, place);
  const Pixels<kRows, kColumns> pixels(image_view(x, window, place), -INFINITY);
  const Patch<kRows, kColumns, COLUMNS, Y_VECTOR> gradients(output, 0);

  // Gradients are routed by multiplying with 0 or 1: that runs on the FMA units, at twice the rate
  // of selects. It needs finite gradients, and equality with the maximum needs that to be neither
  // NaN nor the padding's -inf. `probe` turns NaN at the first value that is not finite.
  float probe = 0;
  float sums[kHeight][kWidth] = {};
#pragma unroll
  for (int row = kRows.first; row <= kRows.last; ++row) {
#pragma unroll
    for (int column = kColumns.first; column <= kColumns.last; ++column) {
      const float best = window_max(pixels, row, column);
      float unclaimed = gradients(row, column);
      probe = fmaf(unclaimed, 0, probe);
      if (output.has(row, column & -Y_VECTOR)) probe = fmaf(best, 0, probe);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int i = row * STRIDE_H - BEFORE_H + tap / SIZE_W;
        const int j = column * STRIDE_W - BEFORE_W + tap % SIZE_W;
        // If no other tap has claimed the gradient, the last one holds the maximum.
        const float wins = tap == kTaps - 1 || pixels(i, j) == best ? 1.f : 0.f;
        if (i >= 0 && i < kHeight && j >= 0 && j < kWidth)
          sums[i][j] = fmaf(wins, unclaimed, sums[i][j]);
        unclaimed = fmaf(wins, -unclaimed, unclaimed);
      }
    }
  }

  const auto result = image_view(dx, window, place);
#pragma unroll
  for (int row = 0; row < kHeight; ++row) result.store<X_VECTOR>(row, sums[row]);
  // Asked any earlier, this would keep every pixel in a register until the answer came.
  if (probe != 0) write_by_scanning(x, dy, dx, window, place);
}
