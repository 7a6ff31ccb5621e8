// From S and dP to P and dS, in the fragment layout, for rows of queries or of keys.
//
//   P = exp(score - lse),   dS = P * (dropout(dP) - delta),   d(q.k) = dS * scale * cap'
#pragma once

#include "attention/backward_terms.cuh"
#include "attention/mask.cuh"
#include "common/reduce.cuh"
#include "ptx/math.cuh"
#include "ptx/warp.cuh"

// Whether the pass by query sums each row of P and dS, to correct the terms with.
constexpr bool kCorrects = kSplit || kBiased;

// The terms of a thread's two rows, where those are queries.
struct RowTerms {
  float offsets[2], deltas[2], weights[2];

  __device__ __forceinline__ float offset(int i) const { return offsets[row_of(i)]; }
  __device__ __forceinline__ float delta(int i) const { return deltas[row_of(i)]; }
  // dQ is multiplied by the weight at the end.
  __device__ __forceinline__ float weighted(int, float p) const { return p; }
};

// The terms of a tile's columns in shared memory, where those are queries.
struct ColumnTerms {
  const QueryTerms* terms;

  __device__ __forceinline__ float offset(int i) const { return term(&QueryTerms::offset, i); }
  __device__ __forceinline__ float delta(int i) const { return term(&QueryTerms::delta, i); }
  __device__ __forceinline__ float weighted(int i, float p) const {
    return kCorrects ? p * term(&QueryTerms::weight, i) : p;
  }

 private:
  __device__ __forceinline__ float term(float (QueryTerms::*kind)[QueryTerms::kQueries],
                                        int i) const {
    const float* all = terms[column_of(i) / QueryTerms::kQueries].*kind;
    const float4 x = reinterpret_cast<const float4*>(all)[threadIdx.x % kQuad];
    const int place = QueryTerms::place(column_of(i));
    return place == 0 ? x.x : place == 1 ? x.y : place == 2 ? x.z : x.w;
  }
};

// The work on each element comes in two halves, so that the first can overlap the product dP. The
// first kEarly exponentials belong to the first half.
template <int kEarly, class Mask, class Terms>
struct Differentiation {
  static constexpr int kCount = Mask::kCount;
  static_assert(!kSoftcap || kEarly == 0);

  const Shape& shape;
  const Mask& mask;
  const Terms terms;

  // Leaves an exponent in s or, under a soft cap, tanh's result.
  __device__ __forceinline__ void begin(float (&s)[kCount], float gain, const Band& band) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s[i] = kSoftcap ? tanhf(s[i] * gain) : exponent(i, s[i], gain);
      if (i < kEarly) s[i] = ptx::exp2(s[i]);
    }
    mask.template hide<kEarly>(s, band);
  }

  // Calls use(i, P, dS, cap') for each element.
  template <class Use>
  __device__ __forceinline__ void finish(const float (&s)[kCount], const float (&dp)[kCount],
                                         float dp_descale, Use use) const {
    const float factor = kDropout ? dp_descale * shape.dropout.rescale : dp_descale;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float slope = kSoftcap ? fmaxf(fmaf(-s[i], s[i], 1), 0) : 1;
      const float x = kSoftcap ? exponent(i, s[i], shape.cap) : s[i];
      const float p = terms.weighted(i, i < kEarly ? x : ptx::exp2(x));
      use(i, p, p * fmaf(mask.kept(i, dp[i]), factor, -terms.delta(i)), slope);
    }
  }

 private:
  // Under a bias the score is rounded as in the forward pass, before the offset meets it.
  __device__ __forceinline__ float exponent(int i, float x, float gain) const {
    if constexpr (kBiased) return (fmaf(x, gain, mask.bias(i)) + terms.offset(i)) * kLog2e;
    return fmaf(x, gain, terms.offset(i));
  }
};

// kColumns channels of one gradient of a slab: the sum, over the steps, of weights times the kStep
// streamed rows.
//
// In 16 bits the tensor cores add to the sums. In float32 their truncation would build up, so each
// product starts from zero, a part of the channels at a time, and fold() adds it.
template <int kColumns, int kStep>
struct Gradient {
  static constexpr int kCount = kColumns / 2;

  float sums[kCount] = {};
  OperandA<Element, kStep> weights;
  float descales[2];  // In float32, this is the true size of 1 in each row's product.

  // In float32, x must lie in the split's range.
  __device__ __forceinline__ void set_weights(const float (&x)[kStep / 2], float descale) {
    descales[0] = descales[1] = descale;
    weights.set_all(x);
    weights.pin();
  }

  // dS spans far more binades than the split holds. This gives each row its own scale, from a bound
  // on this thread's part of it.
  __device__ __forceinline__ void set_weights(float (&x)[kStep / 2], float descale,
                                              const float (&bounds)[2]) {
    const SplitScale scales[2] = {split_scale(lanes_max<kQuad>(bounds[0])),
                                  split_scale(lanes_max<kQuad>(bounds[1]))};
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) x[i] *= scales[row_of(i)].scale;
    set_weights(x, descale);
#pragma unroll
    for (int r = 0; r < 2; ++r) descales[r] *= scales[r].descale;
  }

  template <int kPart>
  __device__ __forceinline__ void fold(int index, const float (&part)[kPart]) {
#pragma unroll
    for (int i = 0; i < kPart; ++i)
      sums[index * kPart + i] = fmaf(part[i], descales[row_of(i)], sums[index * kPart + i]);
  }

  // The mean magnitude of this thread's sums. It is not finite if one of them is not.
  __device__ __forceinline__ float magnitude() const {
    float totals[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i % 4] += fabsf(sums[i]);
    return ((totals[0] + totals[1]) + (totals[2] + totals[3])) * (1.f / kCount);
  }
};
