// Splits a float32 tile of keys or values where it lies in shared memory.
//
// A row of d floats becomes d high pieces followed by d low ones, in the same 4d bytes. The tile
// has its own scale, so no pass over the whole tensor has to come first.
#pragma once

#include "common/split.cuh"
#include "common/tile.cuh"
#include "ptx/barrier.cuh"

// What a consumer must know about a split tile.
struct alignas(16) TileNote {
  SplitScale scale;
  float largest;      // Before scaling.
  int faint_channel;  // Whether a channel that is not zero lies wholly below the split's range.
};

// Where the four warps pool their findings. Magnitudes are compared by their bits.
struct alignas(16) SplitExchange {
  unsigned largest[4];
  unsigned faintest[4];  // The least channel maximum, minus one so that zero never wins.
};

// A whole warpgroup calls this. `exchange` must differ from that of the call before.
//
// A warp takes a quarter of the channels and a lane takes every 32nd row: the swizzle then keeps
// 16-byte accesses free of bank conflicts, and a channel's maximum is one warp reduction.
template <int kRows, int kRowBytes>
__device__ __forceinline__ void split_tile(Tile<kRows, kRowBytes>& tile, TileNote& note, SplitExchange& exchange, int barrier) {
  constexpr int kChannels = kRowBytes / sizeof(float) / 4;
  constexpr int kLaneRows = kRows / kWarp;
  static_assert(kChannels % 8 == 0 && kRows % kWarp == 0);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp % 4;
  const int first = warp * kChannels;

  // Rows 32 apart swizzle alike. Saying so saves an address register for each.
  const auto chunk = [&](int r, int byte) -> uint4& {
    return (&tile.template at<uint4>(lane, byte))[r * kWarp * kPanelBytes / sizeof(uint4)];
  };

  float x[kLaneRows][kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; c += 4) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const uint4 four = chunk(r, (first + c) * sizeof(float));
      memcpy(&x[r][c], &four, sizeof(four));
    }
  }

  unsigned largest = 0, faintest = ~0u;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    float own = fmaxf(fabsf(x[0][c]), fabsf(x[1][c]));
#pragma unroll
    for (int r = 2; r < kLaneRows; ++r) own = fmaxf(own, fabsf(x[r][c]));
    const unsigned channel = __reduce_max_sync(kAllLanes, bit_cast<unsigned>(own));
    largest = max(largest, channel);
    faintest = min(faintest, channel - 1);
  }
  if (lane == 0) {
    exchange.largest[warp] = largest;
    exchange.faintest[warp] = faintest;
  }
  ptx::named_sync(barrier, kWarpgroup);  // From here on the floats may be overwritten.

  const uint4 tops = reinterpret_cast<const uint4&>(exchange.largest);
  const float top = bit_cast<float>(max(max(tops.x, tops.y), max(tops.z, tops.w)));
  const SplitScale scale = split_scale(top);
#pragma unroll
  for (int c = 0; c < kChannels; c += 8) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float* v = &x[r][c];
      uint4 hi, lo;
      split(v[0] * scale.up, v[1] * scale.up, hi.x, lo.x);
      split(v[2] * scale.up, v[3] * scale.up, hi.y, lo.y);
      split(v[4] * scale.up, v[5] * scale.up, hi.z, lo.z);
      split(v[6] * scale.up, v[7] * scale.up, hi.w, lo.w);
      const int byte = (first + c) * sizeof(__half);
      chunk(r, byte) = hi;
      chunk(r, byte + kRowBytes / 2) = lo;
    }
  }
  // The last warp, because the first has the loads to issue.
  if (warp == 3 && lane == 0) {
    const uint4 least = reinterpret_cast<const uint4&>(exchange.faintest);
    note = {scale, top, min(min(least.x, least.y), min(least.z, least.w)) < bit_cast<unsigned>(top * kSplitRange)};
  }
  ptx::fence_async_proxy();
}
