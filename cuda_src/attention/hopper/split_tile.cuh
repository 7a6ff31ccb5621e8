// Splits a float32 tile of keys or values where it lies in shared memory.
//
// A row of d floats becomes d high pieces followed by d low ones, in the same 4d bytes. The tile
// has its own scale, so no pass over the whole tensor has to come first.
#pragma once

#include "common/opaque.cuh"
#include "mma/split.cuh"
#include "mma/tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/warp.cuh"

// Where the four warps pool their findings.
struct alignas(16) SplitExchange {
  float largest[4];
};

// A whole warpgroup calls this. `exchange` must differ from that of the call before.
//
// A warp takes a quarter of the channels and a lane takes every 32nd row: the swizzle then keeps
// 16-byte accesses free of bank conflicts, and keeps each channel within one warp.
template <int kRows, int kRowBytes>
__device__ __forceinline__ void split_tile(Tile<kRows, kRowBytes>& tile, ScaleMetadata& metadata,
                                           SplitExchange& exchange, int barrier) {
  constexpr int kChannels = kRowBytes / sizeof(float) / 4;
  constexpr int kLaneRows = kRows / kWarp;
  static_assert(kChannels % 8 == 0 && kChannels <= 32 && kRows % kWarp == 0);
  const unsigned thread = opaque(threadIdx.x), lane = thread % kWarp, warp = thread / kWarp % 4;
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

  float largest = 0, least = INFINITY;  // These range over this lane's maxima of its channels.
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    float channel = fabsf(x[0][c]);
#pragma unroll
    for (int r = 1; r < kLaneRows; ++r) channel = fmaxf(channel, fabsf(x[r][c]));
    largest = fmaxf(largest, channel);
    least = fminf(least, channel);
  }
  largest = ptx::warp_largest(largest);
  if (lane == 0) exchange.largest[warp] = largest;
  ptx::named_sync(barrier, kWarpgroup);  // From here on the floats may be overwritten.

  const float4 tops = reinterpret_cast<const float4&>(exchange.largest);
  const float top = fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
  const SplitScale scale = split_scale(top);

  // Nearly always, some lane's rows alone show that no channel underflows.
  bool underflow = false;
  if (!__any_sync(kAllLanes, least >= top * kSplitRange)) {
    unsigned nonzero = 0, strong = 0;  // A bit for each channel.
#pragma unroll
    for (int i = 0; i < kLaneRows * kChannels; ++i) {
      const int r = i / kChannels, c = i % kChannels;
      if (x[r][c] != 0) nonzero |= 1u << c;
      if (fabsf(x[r][c]) >= top * kSplitRange) strong |= 1u << c;
    }
    const bool one_row = __popc(__ballot_sync(kAllLanes, nonzero != 0)) == 1;
    strong = __reduce_or_sync(kAllLanes, strong);
    const unsigned weak = __reduce_or_sync(kAllLanes, nonzero) & ~strong;
    underflow = channels_underflow(__popc(weak), __popc(strong), one_row);
  }
  if (lane == 0) {
    // Each warp has a byte of the flag.
    reinterpret_cast<uint8_t*>(&metadata.underflow)[warp] = underflow;
    if (warp == 0) {
      metadata.scale = scale;
      metadata.largest = top;
    }
  }

#pragma unroll
  for (int c = 0; c < kChannels; c += 8) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int byte = (first + c) * sizeof(__half);
      split_eight(&x[r][c], scale.scale, chunk(r, byte), chunk(r, byte + kRowBytes / 2));
    }
  }
  ptx::fence_async_proxy();
}
