// A warpgroup of backward_short.cu: 64 queries up to dQ, and then 64 keys for dK and dV.
#pragma once

#include "attention/hopper/backward_short_layout.cuh"
#include "common/reduce.cuh"
#include "common/thread.cuh"
#include "mma/exponent.cuh"
#include "ptx/math.cuh"

using Descale = WideDescale<kSplit>;

// The sum, and the maximum, of term(i) along each of the thread's two rows.
template <int kCount, class Term>
__device__ __forceinline__ void row_sums(float (&sums)[2], Term term) {
  float chains[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) chains[i % 4] += term(i);
#pragma unroll
  for (int r = 0; r < 2; ++r) sums[r] = lanes_sum<kQuad>(chains[2 * r] + chains[2 * r + 1]);
}

template <int kCount, class Term>
__device__ __forceinline__ void row_maxima(float (&maxima)[2], Term term) {
  float chains[4] = {term(0), term(1), term(2), term(3)};
#pragma unroll
  for (int i = 4; i < kCount; ++i) chains[i % 4] = fmaxf(chains[i % 4], term(i));
#pragma unroll
  for (int r = 0; r < 2; ++r) maxima[r] = lanes_max<kQuad>(fmaxf(chains[2 * r], chains[2 * r + 1]));
}

class Consumer {
 public:
  __device__ __forceinline__ Consumer(SharedStorage& shared, const Params& params, Head head,
                                      const Sequence& sequence, int phase)
      : shared_(shared), params_(params), head_(head), sequence_(sequence), phase_(phase) {}

  // Calls refill() once it is done with K, V and Q. Returns whether this thread found that the
  // head cannot be trusted.
  template <class Refill>
  __device__ __forceinline__ bool run(Refill refill) {
    Scores p, ds;
    differentiate(p, ds);
    Weights ds_pieces;
    find_dq(ds, ds_pieces);
    const int2 largest = share_weights(p, ds_pieces);

    Sums dk[kChains], dv[kChains];
    start_sums(dk, shared_.ds, shared_.q);
    start_sums(dv, shared_.p, shared_.d_o);
    const Descale of_dk(largest.x + v_exponent_, params_.shape.scale);
    const Descale of_dv(largest.y, kDropout ? params_.shape.dropout.rescale : 1);
    ptx::wgmma_wait<kChains>();
    refill();
    store(params_.dk, total(dk), sequence_.keys, params_.shape.head_dim, {of_dk, of_dk});
    ptx::wgmma_wait<0>();
    store(params_.dv, total(dv), sequence_.keys, params_.shape.value_dim, {of_dv, of_dv});
    return failed_;
  }

 private:
  // Reads the consumer's rows of Q or dO. In float32 their pieces also replace them in the tile.
  __device__ __forceinline__ void take_rows(OperandA<Element, kHeadDim>& rows, Input& tile,
                                            int (&exponents)[2]) const {
    if constexpr (kSplit) {
      float largest[2];
      rows.split_rows(tile, top_, largest);
      __syncwarp();
      rows.store<kStored>(tile, top_);
#pragma unroll
      for (int r = 0; r < 2; ++r) exponents[r] = exponent_of(largest[r]);
    } else {
      rows.load<kStored>(tile, top_);
    }
  }

  // dots = rows * transpose(other).
  static __device__ __forceinline__ void start_dots(Scores& dots,
                                                    const OperandA<Element, kHeadDim>& rows,
                                                    const Input& other) {
    issue_product<Element, kHeadDim / kMmaK>([&](Piece a, Piece b, int step, bool onto) {
      ptx::wgmma<Operand, Major::K>(dots, rows.pieces[a][step],
                                    other.operand(0, byte_of<kHeadDim>(b, step * kMmaK)), onto);
    });
  }

  // sums = this consumer's keys of transpose(weights), times the rows.
  __device__ __forceinline__ void start_sums(Sums (&sums)[kChains], const WeightTile& weights,
                                             const Input& rows) const {
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain) {
      issue_product<Element, kRows / kChains / kMmaK>([&](Piece a, Piece b, int step, bool onto) {
        const int query = chain * kSlabRows + step * kMmaK;
        ptx::wgmma<Operand, Major::MN, Major::MN>(
            sums[chain], weights.operand(query, operand_byte<kRows>(a, top_)),
            rows.operand(query, byte_of<kHeadDim>(b, 0)), onto);
      });
    }
  }

  static __device__ __forceinline__ Sums& total(Sums (&sums)[kChains]) {
#pragma unroll
    for (Sums& chain : sums) ptx::pin_registers(chain);
#pragma unroll
    for (int i = 0; i < kHeadDim / 2 && kChains > 1; ++i) sums[0][i] += sums[kChains - 1][i];
    return sums[0];
  }

  // Leaves P after dropout in p, and dS in ds. In float32, dS still lacks the descales of dO and V.
  __device__ __forceinline__ void differentiate(Scores& p, Scores& ds) {
    const Shape& shape = params_.shape;
    TileWalk<kConsumers, kRows, false, false> walk(shape, head_, 0, {0, 1});
    walk.advance();
    const Mask mask(shape, Dropout(shape.dropout, head_.entry), head_, top_, 0,
                    walk.kinds(top_ / kSlabRows));
    OperandA<Element, kHeadDim> q, d_o;
    ptx::mbarrier_wait(&shared_.q_full, phase_);
    take_rows(q, shared_.q, q_exponents_);
    float gain[2] = {shape.scale, shape.scale};
    if constexpr (kSplit) {
      __syncthreads();  // K and V are split.
      k_exponent_ = exponent_of(shared_.metadata[0].largest);
      v_exponent_ = exponent_of(shared_.metadata[1].largest);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        gain[r] = Descale(q_exponents_[r] + k_exponent_, shape.scale)(1);
        // The split's floor is 2^-25 of a scaled 1, and must not show in a score.
        failed_ |= !(fabsf(gain[r]) * sqrtf(kHeadDim) < 0x1p-13f);
      }
    }
    start_dots(p, q, shared_.keys_and_values[0]);
    ptx::mbarrier_wait(&shared_.do_full, phase_);
    take_rows(d_o, shared_.d_o, do_exponents_);
    ptx::wgmma_wait<0>();
    ptx::pin_registers(p);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      p[i] = kBiased ? fmaf(p[i], gain[row_of(i)], mask.bias(i)) : __fmul_rn(p[i], gain[row_of(i)]);
    mask.hide(p, sequence_.band());
    start_dots(ds, d_o, shared_.keys_and_values[1]);
    softmax(p);
    ptx::wgmma_wait<0>();
    ptx::pin_registers(ds);

    if constexpr (kSplit) {
      float sizes[2];
      row_sums<kRows / 2>(sizes, [&](int i) { return p[i] * fabsf(ds[i]); });
      const auto matters = [&](int r) { return do_exponents_[r] != kNothing && sees_key_[r]; };
      check_floor(fmaxf(sizes[0], sizes[1]), v_exponent_ != kNothing && (matters(0) || matters(1)));
    }
    float deltas[2];
#pragma unroll
    for (int i = 0; i < kRows / 2 && kDropout; ++i)
      ds[i] = mask.kept(i, ds[i] * shape.dropout.rescale);
    row_sums<kRows / 2>(deltas, [&](int i) { return p[i] * ds[i]; });
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      ds[i] = p[i] * (ds[i] - deltas[row_of(i)]);
      p[i] = mask.kept(i, p[i]);
    }
    if constexpr (DMASK) store_ds(ds);
  }

  // A key that takes all the weight gets exactly 1, and so a dS of exactly 0.
  __device__ __forceinline__ void softmax(Scores& s) {
    float largest[2], totals[2];
    row_maxima<kRows / 2>(largest, [&](int i) { return s[i]; });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      sees_key_[r] = largest[r] != -INFINITY;
      largest[r] = sees_key_[r] ? largest[r] : 0;
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) s[i] = ptx::exp2((s[i] - largest[row_of(i)]) * kLog2e);
    row_sums<kRows / 2>(totals, [&](int i) { return s[i]; });
#pragma unroll
    for (float& total : totals) total = total == 0 ? 0 : ptx::reciprocal(total);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) s[i] *= totals[row_of(i)];
  }

  __device__ __forceinline__ void find_dq(Scores& ds, Weights& pieces) {
    if constexpr (kSplit) {
      float largest[2];
      row_maxima<kRows / 2>(largest, [&](int i) { return fabsf(ds[i]); });
      const float scales[2] = {split_scale(largest[0]).scale, split_scale(largest[1]).scale};
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) ds[i] *= scales[row_of(i)];
#pragma unroll
      for (int r = 0; r < 2; ++r) ds_exponents_[r] = exponent_of(largest[r]) + do_exponents_[r];
    }
    pieces.set_all(ds);
    pieces.pin();
    Sums dq;
    issue_product<Element, kRows / kMmaK>([&](Piece a, Piece b, int step, bool onto) {
      const uint64_t k = shared_.keys_and_values[0].operand(step * kMmaK, byte_of<kHeadDim>(b, 0));
      ptx::wgmma<Operand, Major::MN>(dq, pieces.pieces[a][step], k, onto);
    });
    const auto descale = [&](int r) {
      return Descale(ds_exponents_[r] + v_exponent_ + k_exponent_, params_.shape.scale);
    };
    ptx::wgmma_wait<0>();
    pieces.pin();
    const float size =
        store(params_.dq, dq, sequence_.queries, params_.shape.head_dim, {descale(0), descale(1)});
    const bool matters =
        k_exponent_ != kNothing && max(ds_exponents_[0], ds_exponents_[1]) > kNothing / 2;
    if constexpr (kSplit) check_floor(size / kHeadDim, matters);
  }

  // Writes P and dS to shared memory. Returns the exponents of the descales of dK and of dV.
  __device__ __forceinline__ int2 share_weights(Scores& p, Weights& ds) {
    int2 largest = {}, own[2];
    if constexpr (kSplit) {
      float weights[2];
      row_maxima<kRows / 2>(weights, [&](int i) { return p[i]; });
#pragma unroll
      for (int r = 0; r < 2; ++r)
        own[r] = {ds_exponents_[r] + q_exponents_[r], exponent_of(weights[r]) + do_exponents_[r]};
      largest = {__reduce_max_sync(kAllLanes, max(own[0].x, own[1].x)),
                 __reduce_max_sync(kAllLanes, max(own[0].y, own[1].y))};
      if (threadIdx.x % kWarp == 0) shared_.exponents[threadIdx.x / kWarp] = largest;
    }
    __syncthreads();  // Every warp is done with K and V, whose place dS takes.
    if constexpr (kSplit) {
#pragma unroll
      for (const int2& other : shared_.exponents)
        largest = {max(largest.x, other.x), max(largest.y, other.y)};
      const auto of_p = [&](int r) {
        return do_exponents_[r] == kNothing ? 0 : power_of_two(do_exponents_[r] - largest.y);
      };
      const float factors[2] = {of_p(0), of_p(1)};
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) p[i] *= factors[row_of(i)];
      ds.multiply_rows({power_of_two(own[0].x - largest.x), power_of_two(own[1].x - largest.x)});
    }
    ds.store<kRows>(shared_.ds, top_);
    Weights pieces;
    pieces.set_all(p);
    pieces.store<kRows>(shared_.p, top_);
    ptx::fence_async_proxy();
    __syncthreads();
    return largest;
  }

  // A sum of products of pieces has a floor of about 2^-9, and ordinary ones are above 2^22.
  __device__ __forceinline__ void check_floor(float size, bool matters) {
    failed_ |= __any_sync(kAllLanes, matters) & __all_sync(kAllLanes, size < 0x1p13f);
  }

  // Stores the consumer's rows of a gradient. Returns the sum of this thread's magnitudes.
  __device__ __forceinline__ float store(const Tensor<Element>& to, Sums& sums, const Rows& rows,
                                         int channels, const Descale (&descales)[2]) {
    ptx::pin_registers(sums);
    const FragmentLayout layout;
    float size = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = top_ + layout.row(r);
      Element* line = to.at(head_.entry, head_.index, rows.start + row) + layout.column();
      const int width = row < rows.extent() ? channels - layout.column() : 0;
#pragma unroll
      for (int i = 2 * r; i < kHeadDim / 2; i += 4) {
        const float pair[2] = {descales[r](sums[i]), descales[r](sums[i + 1])};
        if (column_of(i) < width) Vector<Element, 2>::of(pair).store(line + column_of(i));
        size += fabsf(sums[i]) + fabsf(sums[i + 1]);
      }
    }
    __syncwarp();
    failed_ |= !(size < INFINITY);
    return size;
  }

  __device__ __forceinline__ void store_ds(const Scores& ds) const {
    const Shape& shape = params_.shape;
    const FragmentLayout layout;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = top_ + layout.row(r);
      const int width = query < shape.queries ? shape.keys - layout.column() : 0;
      const Descale descale(do_exponents_[r] + v_exponent_);
      const int64_t row = int64_t(head_.among(shape.heads)) * shape.queries + query;
      Bias* line = params_.ds + row * shape.keys + layout.column();
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i)
        if (row_of(i) == r && column_of(i) < width)
          line[column_of(i)] = narrow<Bias>(descale(ds[i]));
    }
    __syncwarp();
  }

  SharedStorage& shared_;
  const Params& params_;
  const Head head_;
  const Sequence& sequence_;
  const int phase_;  // Of the barriers at which the tiles arrive.
  const int top_ = kConsumers > 1 ? warp_index() / 4 * kSlabRows : 0;
  bool sees_key_[2];

  // The rest is for float32. Each exponent is that of a descale, and those of dS include dO's.
  int q_exponents_[2] = {}, do_exponents_[2] = {}, ds_exponents_[2] = {};
  int k_exponent_ = 0, v_exponent_ = 0;
  bool failed_ = false;
};
