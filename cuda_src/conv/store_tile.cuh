// How a consumer of apply_hopper.cu finishes its sums and writes them to NCHW.
#pragma once

#include "conv/schedule.cuh"
#include "ptx/compare.cuh"

constexpr bool kMayMerge = kColumns == 32;

// A warp's 16 pixels by the tile's columns, as wgmma lays them out.
struct Sums {
  float values[kSpans][kSpan / 2] = {};
  float largest_scale[2] = {};

  // The sum in row 8h + lane / 4 and column 8j + 2(lane % 4) + e.
  __device__ __forceinline__ float at(int h, int j, int e) const {
    return values[j / (kSpan / 8)][j % (kSpan / 8) * 4 + 2 * h + e];
  }
};

// Returns whether the sums need the fallback.
__device__ __forceinline__ bool store_tile(const Sums& sums, const Finish* finish, T* target,
                                           const Schedule& s, Item item, int warp) {
  const Planes& planes = s.target;
  const int lane = threadIdx.x % kWarp, own = 2 * (lane % 4);
  const int plane = planes.height * planes.width;
  T* to[2];
  int columns[2];  // How many lie at or after this thread's first.
  bool failed = false;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int index = item.first_pixel + tile_pixel(s, warp, h, lane / 4);
    const Pixel pixel = s.raster[index];
    const int y = pixel.y * planes.step_y + s.phases[item.phase].y;
    const int x = pixel.x * planes.step_x + s.phases[item.phase].x;
    const bool real = index < s.raster.pixels && y < planes.height && x < planes.width;
    // Merged columns are dealt as (plane, row of the square, place in that row).
    const bool merged = kMayMerge && s.writing == Writing::kMerged;
    const int first_plane = merged ? own / 4 : item.first_column + own;
    to[h] = target + (int64_t(pixel.image) * planes.count + first_plane) * plane +
            ((y + (merged ? lane % 2 : 0)) * planes.width + x);
    columns[h] = real ? s.columns - item.first_column - own : 0;
    // A merged phase has zeros for the taps that miss it, and would make NaN of an infinity.
    if (kSplit || merged) {
      float largest = 0.0f;
#pragma unroll
      for (int c = 0; c < kColumns / 4; ++c)
        largest = ptx::max_or_nan(largest, fabsf(sums.at(h, c / 2, c % 2)));
      RowCheck check;
      check.add(largest, sums.largest_scale[h], 1.0f);
      failed |= check.failed() && real;
    }
  }

  // `store` takes the address in row h and column 8j + own + e, and both rows of the two columns.
  using Values = const float (&)[2][2];
  const auto store_columns = [&](int rows, int planes_apart, auto&& store) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const auto pair = Vector<float>::load(&finish[8 * j + own].scale);
      float values[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i / 2][i % 2] = fmaf(sums.at(i / 2, j, i % 2), pair[i % 2 * 2], pair[i % 2 * 2 + 1]);
#pragma unroll
      for (int i = 0; i < 2 * rows; ++i) {
        const int h = i % rows, e = i / rows;
        T* at = to[h] + int64_t(plane) * (planes_apart * j + e);
        if (8 * j + e < columns[h]) store(at, h, e, values);
      }
    }
  };
  const auto store_pair = [](T* to, float first, float second) {
    const float pair[2] = {first, second};
    Vector<T, 2>::of(pair).store(to);
  };
  if (s.writing == Writing::kPaired) {
    store_columns(1, 8, [&](T* at, int, int e, Values x) { store_pair(at, x[0][e], x[1][e]); });
  } else if (s.writing == Writing::kSingle) {
    store_columns(2, 8, [&](T* at, int h, int e, Values x) { *at = narrow<T>(x[h][e]); });
  } else if (s.writing == Writing::kSpread) {
    store_columns(2, 8, [&](T* at, int h, int e, Values x) {
      store_pair(at, x[h][e], 0.0f);
      store_pair(at + planes.width, 0.0f, 0.0f);
    });
  } else if (kMayMerge) {
    store_columns(2, 2, [&](T* at, int h, int e, Values x) {
      if (e == 0) store_pair(at, x[h][0], x[h][1]);
    });
  }
  return failed;
}
