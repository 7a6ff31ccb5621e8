// How a consumer of apply_hopper.cu finishes its sums and writes them to NCHW.
#pragma once

#include "conv/schedule.cuh"

constexpr bool kMayMerge = kColumns == 32;

// A warp's 16 pixels by the tile's columns, as wgmma lays them out.
struct Sums {
  float values[kSpans][kSpan / 2] = {};
  float largest_scale[2] = {};

  // The sum in row 8h + lane / 4 and column 8j + 2(lane % 4) + e.
  __device__ __forceinline__ float& at(int h, int j, int e) {
    return values[j / (kSpan / 8)][j % (kSpan / 8) * 4 + 2 * h + e];
  }

  __device__ __forceinline__ void add(int span, const float (&d)[kSpan / 2],
                                      const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < kSpan / 2; ++i)
      values[span][i] = fmaf(d[i], scales[i / 2 % 2], values[span][i]);
    ptx::pin_registers(values[span]);
#pragma unroll
    for (int h = 0; h < 2; ++h) largest_scale[h] = fmaxf(largest_scale[h], scales[h]);
  }

  __device__ __forceinline__ void finish(const Finish& finish) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const auto two = Vector<float>::load(&finish.columns[8 * j + threadIdx.x % 4 * 2].scale);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        at(i / 2, j, i % 2) = fmaf(at(i / 2, j, i % 2), two[i % 2 * 2], two[i % 2 * 2 + 1]);
    }
  }
};

// Returns whether the sums need the fallback.
__device__ __forceinline__ bool store_tile(Sums& sums, const Finish& finish, T* target,
                                           const Schedule& s, Item item, int warp) {
  const Planes& planes = s.target;
  const int lane = threadIdx.x % kWarp, own = 2 * (lane % 4);
  const int plane = planes.size();
  sums.finish(finish);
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
      RowCheck check;
#pragma unroll
      for (int c = 0; c < kColumns / 4; ++c) check.add(sums.at(h, c / 2, c % 2));
      failed |= check.failed(sums.largest_scale[h], finish.largest_scale) && real;
    }
  }

  // `store` takes the address of sums.at(h, j, e), and those three.
  const auto store_columns = [&](int rows, int planes_apart, auto&& store) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j)
#pragma unroll
      for (int i = 0; i < 2 * rows; ++i) {
        const int h = i % rows, e = i / rows;
        T* at = to[h] + int64_t(plane) * (planes_apart * j + e);
        if (8 * j + e < columns[h]) store(at, h, j, e);
      }
  };
  const auto store_pair = [](T* at, float first, float second) {
    const float pair[2] = {first, second};
    Vector<T, 2>::of(pair).store(at);
  };
  if (s.writing == Writing::kPaired) {
    store_columns(1, 8, [&](T* at, int, int j, int e) {
      store_pair(at, sums.at(0, j, e), sums.at(1, j, e));
    });
  } else if (s.writing == Writing::kSingle) {
    store_columns(2, 8, [&](T* at, int h, int j, int e) { *at = narrow<T>(sums.at(h, j, e)); });
  } else if (s.writing == Writing::kSpread) {
    store_columns(2, 8, [&](T* at, int h, int j, int e) {
      store_pair(at, sums.at(h, j, e), 0.0f);
      store_pair(at + planes.width, 0.0f, 0.0f);
    });
  } else if (kMayMerge) {
    store_columns(2, 2, [&](T* at, int h, int j, int e) {
      if (e == 0) store_pair(at, sums.at(h, j, 0), sums.at(h, j, 1));
    });
  }
  return failed;
}
