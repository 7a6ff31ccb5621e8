// The special function unit, without the range handling that the math library wraps around it.
#pragma once

namespace ptx {

// 2^x to 2 ulp. Results below 2^-126 are flushed to zero.
__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1/x to 1 ulp, with subnormal arguments and results flushed to zero.
__device__ __forceinline__ float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace ptx
