// One slab of 64 queries in the backward pass, but for its products.
//
// A main loop makes a Step for each tile of keys, computes S and dP, and calls begin() and
// finish(). Those leave dS as the weights of dQ, which it then multiplies by the keys.
#pragma once

#include "attention/backward_scores.cuh"
#include "common/opaque.cuh"

// Bounds on the magnitudes of W and dS.
struct alignas(8) Bounds {
  float w, ds;

  __device__ __forceinline__ void widen(Bounds other) {
    w = fmaxf(w, other.w);
    ds = fmaxf(ds, other.ds);
  }

  static __device__ __forceinline__ Bounds of(const Bounds (&warps)[4]) {
    Bounds all = {};
#pragma unroll
    for (const Bounds& warp : warps) all.widen(warp);
    return all;
  }
};

// The keys' mean under P, to about three digits, in float32.
//
// A row of dS sums to 0, but for the error e of delta, which is known only after the last step.
// That leaves e times this mean in dQ. Where one key takes all the weight, or the keys share a
// large offset, it is far above float32's error. One product of high pieces takes it out again.
template <int kColumns, int kStep>
struct MeanKey {
  float sums[kColumns / 2] = {};
  OperandA<__half, kStep> weights;
  float descale = 0;  // The sums have the largest descale of the keys so far.

  __device__ __forceinline__ void set_weights(const float (&p)[kStep / 2], float key_descale) {
    weights.set_all(p);
    if (key_descale > descale) {
      const float keep = descale * ptx::reciprocal(key_descale);
#pragma unroll
      for (float& x : sums) x *= keep;
      descale = key_descale;
    } else if (key_descale < descale) {
      const float ratio = key_descale * ptx::reciprocal(descale);
      weights.multiply_rows({ratio, ratio});
    }
    weights.pin();
  }
};

// The pass by query finds kColumns channels of dQ, and corrects the terms for the pass by key.
template <int kStep, int kColumns>
class DqRows {
 public:
  using Scores = float[kStep / 2];

  struct Step {
    TileMask<kStep, false> mask;
    SlabScales keys;
  };

  RowTerms terms = {.weights = {1, 1}};
  SlabScales scales;  // Of Q and dO.
  Gradient<kColumns, kStep> dq;
  MeanKey<kColumns, kStep> mean_key;

  __device__ __forceinline__ DqRows(const Shape& shape, const BackwardBuffers& buffers,
                                    const Sequence& sequence, Head head, int first_query)
      : shape_(shape),
        buffers_(buffers),
        sequence_(sequence),
        head_(head),
        first_(first_query),
        key_row_(kSplit ? opaque(sequence.keys.scratch_row(head.of_keys(shape), shape.kv_heads))
                        : 0),
        dropout_(shape.dropout, head.entry) {}

  __device__ __forceinline__ int64_t scratch_row() const {
    return sequence_.queries.scratch_row(head_, shape_.heads) + first_;
  }

  // Takes the terms and scales from backward_prepare.cu.
  __device__ __forceinline__ void load_prepared() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = FragmentLayout::hoisted().row(r), at = QueryTerms::place(row);
      const QueryTerms& from =
          buffers_.prepared_terms[(scratch_row() + row) / QueryTerms::kQueries];
      terms.offsets[r] = from.offset[at], terms.deltas[r] = from.delta[at];
      terms.weights[r] = from.weight[at];
    }
    if constexpr (kSplit) scales = buffers_.prepared_scales[scratch_row() / kSlabRows];
  }

  __device__ __forceinline__ Step step(Head, int first_key, unsigned kinds) const {
    return {{shape_, dropout_, head_, first_, first_key, kinds},
            kSplit ? buffers_.key_scales[(key_row_ + first_key) / kSlabRows] : SlabScales{}};
  }

  template <int kEarly>
  __device__ __forceinline__ void begin(Scores& s, const Step& step, const QueryTerms*) const {
    const float descale = kSplit ? scales.scored_descale * step.keys.scored_descale : 1;
    differentiation<kEarly>(step).begin(s, descale * shape_.gain, sequence_.band());
  }

  template <int kEarly>
  __device__ __forceinline__ void finish(Scores& s, Scores& dp, const Step& step,
                                         const QueryTerms*) {
    // Adding to -0 costs no instruction. The last is a sum of magnitudes, and so a bound on each.
    float p_sums[2] = {-0.f, -0.f}, ds_sums[2] = {-0.f, -0.f}, ds_sizes[2] = {-0.f, -0.f};
    const float descale = kSplit ? scales.weighted_descale * step.keys.weighted_descale : 1;
    differentiation<kEarly>(step).finish(
        s, dp, descale, [&](int i, float p, float ds, float slope) {
          s[i] = p * slope, dp[i] = ds * slope;
          p_sums[row_of(i)] += p, ds_sums[row_of(i)] += ds, ds_sizes[row_of(i)] += fabsf(dp[i]);
        });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      totals_[r] += p_sums[r], excesses_[r] += ds_sums[r];
      p_bounds_[r] = fmaxf(p_bounds_[r], p_sums[r]);
      ds_bounds_[r] = fmaxf(ds_bounds_[r], ds_sizes[r]);
    }
    if constexpr (kSplit) {
      mean_key.set_weights(s, step.keys.scored_descale);
      dq.set_weights(dp, step.keys.scored_descale, ds_sizes);
    } else {
      dq.set_weights(dp, 1);
    }
  }

  // After the last step, a row of P sums to 1 and one of dS to 0. What they miss by is the rounding
  // of lse and of delta, which would add up over the queries in dK and dV.
  //
  // Returns this warp's bounds on the W and dS that follow from the corrected terms.
  __device__ __forceinline__ Bounds correct() {
    Bounds bounds = {};
    float errors[2];
#pragma unroll
    for (int r = 0; r < 2 && kCorrects; ++r) {
      const float total = lanes_sum<kQuad>(totals_[r]), inverse = total == 0 ? 0 : 1 / total;
      const bool lse_fits = terms.offsets[r] == -INFINITY || (total > 0x1p-8f && total < 0x1p32f);
      errors[r] = lanes_sum<kQuad>(excesses_[r]) * inverse;
      terms.deltas[r] += lse_fits ? errors[r] : NAN;
      terms.weights[r] *= inverse;
      const float ds_bound = fmaf(p_bounds_[r], fabsf(errors[r]), ds_bounds_[r]);
      bounds.widen({p_bounds_[r] * terms.weights[r], ds_bound * terms.weights[r]});
    }
    if constexpr (kSplit) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        dq.sums[i] = fmaf(-errors[row_of(i)] * mean_key.descale, mean_key.sums[i], dq.sums[i]);
      check_range();
      report_correction(errors);
      bounds = {ptx::warp_largest(bounds.w), ptx::warp_largest(bounds.ds)};
    }
    return bounds;
  }

  // There are two multiplications, because the product of their factors could underflow.
  __device__ __forceinline__ float output(int i) const {
    return dq.sums[i] * shape_.scale * (kCorrects ? terms.weights[row_of(i)] : 1);
  }

  // Leaves the terms for the pass by key. In float32 it takes the bounds of the whole slab.
  __device__ __forceinline__ void store_terms(Bounds bounds) {
    if constexpr (kSplit) fold_scales(bounds);
    const FragmentLayout layout;
#pragma unroll
    for (int r = 0; r < 2 && layout.column() == 0; ++r)
      QueryTerms::store(buffers_.terms, scratch_row() + layout.row(r), terms.offsets[r],
                        terms.deltas[r], terms.weights[r]);
    __syncwarp();
  }

 private:
  template <int kEarly>
  __device__ __forceinline__ auto differentiation(const Step& step) const {
    return Differentiation<kEarly, TileMask<kStep, false>, RowTerms>{shape_, step.mask, terms};
  }

  // The sums lack the scale of each row of dO, and so may leave float32's range where dQ does not.
  __device__ __forceinline__ void check_range() const {
    const float ds = ptx::warp_largest(fmaxf(ds_bounds_[0], ds_bounds_[1]));
    const bool vanishes = ds > 0 && mean_key.descale > FLT_MIN && ds * mean_key.descale < 0x1p-120f;
    if (vanishes || scales.underflow || !(dq.magnitude() < INFINITY)) atomicMax(&check().raised, 1);
    __syncwarp();
  }

  // The correction has only MeanKey's three digits, so it must be small beside the head's dQ.
  __device__ __forceinline__ void report_correction(const float (&errors)[2]) const {
    float size = 0, correction = 0, means[2] = {};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      size = fmaxf(size, fabsf(output(i)));
      means[row_of(i)] = fmaxf(means[row_of(i)], fabsf(mean_key.sums[i]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float largest = errors[r] * mean_key.descale * means[r];
      correction = fmaxf(correction, fabsf(largest * shape_.scale * terms.weights[r]));
    }
    const float values[] = {ptx::warp_largest(size), ptx::warp_largest(correction)};
    const int lane = threadIdx.x % kWarp;
    if (lane < 2) atomicMax(&check().dq_size + lane, bit_cast<int>(lane ? values[1] : values[0]));
    __syncwarp();
  }

  __device__ __forceinline__ HeadCheck& check() const {
    return buffers_.checks[head_.of_keys(shape_).among(shape_.kv_heads)];
  }

  // The pass by key meets the same P and dP. With the scales of its splits folded into the terms,
  // it has neither to search for them nor to apply them. All keys share these scales, so a key
  // whose weights all lie below the split's range gets gradients that are accurate only beside the
  // others'.
  __device__ __forceinline__ void fold_scales(Bounds bounds) {
    const SplitScale w = split_scale(bounds.w), ds = split_scale(bounds.ds);
    const float ratio = bounds.ds == 0 ? 0 : ds.scale * w.descale;
    const QueryScales folded = {scales.scored_descale, scales.weighted_descale * ratio,
                                bounds.ds == 0 ? 0 : scales.scored_descale * ds.descale,
                                bounds.w == 0 ? 0 : scales.weighted_descale * w.descale};
    const auto vanishes = [](float bound, float descale) {
      return bound > 0 && (bound < 0x1p-110f || descale < 0x1p-145f);
    };
    const bool lost = vanishes(bounds.w, folded.dv_descale) ||
                      (scales.scored_descale > FLT_MIN && vanishes(bounds.ds, folded.dk_descale));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      terms.weights[r] *= w.scale;
      terms.deltas[r] *= lost ? NAN : ratio;
    }
    if (threadIdx.x % kSlabThreads == 0) buffers_.query_scales[scratch_row() / kSlabRows] = folded;
  }

  const Shape& shape_;
  const BackwardBuffers& buffers_;
  const Sequence& sequence_;
  const Head head_;
  const int first_;
  const unsigned key_row_;  // In scratch memory. Made opaque, it is not found anew at each step.
  const Dropout dropout_;
  // These cover this thread's part of each row: the sums of P and dS, and bounds on their elements.
  float totals_[2] = {}, excesses_[2] = {}, p_bounds_[2] = {}, ds_bounds_[2] = {};
};
