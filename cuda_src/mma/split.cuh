// float32 as two float16 pieces, for the tensor cores.
//
// Scaled by a power of two that brings the largest magnitude into [2^14, 2^15), x is hi + lo to
// within 2^-23 |x| or 2^-25, whichever is larger. Then a * b is lo*hi + hi*lo + hi*hi to about 22
// bits. The second bound is the method's floor: values more than 17 binades below the largest lose
// bits, and a kernel must hand data for which that matters to its portable twin.
//
// Tensor cores truncate as they add. So issue the small products first, keep chains short, and add
// each chain's result to the running sum with an ordinary FMA.
#pragma once

#include "common/numeric.cuh"

constexpr int kSplitTop = 14;            // The binade of the largest scaled magnitude.
constexpr float kSplitRange = 0x1p-17f;  // Full accuracy reaches this far below the largest.

struct SplitScale {
  float scale;    // It multiplies values before the split.
  float descale;  // 1 / scale: the true size of a scaled 1.
};

// Both factors are normal powers of two for any `largest`, be it zero, subnormal or infinite.
__device__ __forceinline__ SplitScale split_scale(float largest) {
  constexpr int kBias = 127, kFractionBits = 23;
  const int exponent = max((bit_cast<int>(largest) >> kFractionBits) - kSplitTop, 1);
  return {bit_cast<float>((2 * kBias - exponent) << kFractionBits),
          bit_cast<float>(exponent << kFractionBits)};
}

// Splits two scaled values into a packed pair of high pieces and a packed pair of low ones.
__device__ __forceinline__ void split(float first, float second, uint32_t& hi, uint32_t& lo) {
  hi = pack<__half>(first, second);
  const float2 rounded = unpack<__half>(hi);
  lo = pack<__half>(first - rounded.x, second - rounded.y);
}

// The same for eight values, which this scales.
__device__ __forceinline__ void split_eight(const float* x, float scale, uint4& hi, uint4& lo) {
  uint4 high, low;
  split(x[0] * scale, x[1] * scale, high.x, low.x);
  split(x[2] * scale, x[3] * scale, high.y, low.y);
  split(x[4] * scale, x[5] * scale, high.z, low.z);
  split(x[6] * scale, x[7] * scale, high.w, low.w);
  hi = high, lo = low;
}

// The power of two that brings `largest` into [1, 2). For zero, the descale is zero.
__device__ __forceinline__ SplitScale level_scale(float largest) {
  const SplitScale top = split_scale(largest);
  return {top.scale / (1 << kSplitTop), largest == 0 ? 0 : top.descale * (1 << kSplitTop)};
}

// What those who multiply a split tile must know about it.
struct alignas(16) ScaleMetadata {
  SplitScale scale;
  float largest;  // The largest magnitude before scaling.
  int underflow;  // Not zero if its channels underflow.
};

// A channel is weak if it is not zero but lies wholly below the split's range, and strong if it
// reaches the range. In a tile of one row, a few weak ones are chance: among thousands of heads,
// some single value is that small.
__device__ __forceinline__ bool channels_underflow(int weak, int strong, bool one_row) {
  return 4 * weak > (one_row ? strong : 0);
}
