// One slab of 64 keys in the backward pass, but for its products. A main loop drives it as it does
// dq_rows.cuh, with tiles of queries, and finds the weights of both dK and dV in it.
#pragma once

#include "attention/backward_scores.cuh"

// The pass by key finds channels of dK and dV. With kStoresDs it writes dS too, for dmask.
template <int kStep, int kKeyColumns, int kValueColumns, bool kStoresDs = false>
class DkDvRows {
 public:
  using Scores = float[kStep / 2];

  struct Step {
    TileMask<kStep, true> mask;
    QueryScales queries;
    Head head;
    int first_query;
  };

  Gradient<kKeyColumns, kStep> dk;
  Gradient<kValueColumns, kStep> dv;
  bool stores_ds = kStoresDs;  // Where several share a slab's channels, one of them does.

  __device__ __forceinline__ DkDvRows(const Shape& shape, const BackwardBuffers& buffers,
                                      const Sequence& sequence, Head head, int first_key)
      : shape_(shape),
        buffers_(buffers),
        sequence_(sequence),
        head_(head),
        first_(first_key),
        dropout_(shape.dropout, head.entry) {
    const unsigned row = sequence.keys.scratch_row(head, shape.kv_heads) + first_key;
    if constexpr (kSplit) scales_ = buffers.key_scales[row / kSlabRows];
  }

  __device__ __forceinline__ Step step(Head head, int first_query, unsigned kinds) const {
    const unsigned row = sequence_.queries.scratch_row(head, shape_.heads) + first_query;
    return {{shape_, dropout_, head, first_, first_query, kinds},
            kSplit ? buffers_.query_scales[row / kSlabRows] : QueryScales{},
            head,
            first_query};
  }

  template <int kEarly>
  __device__ __forceinline__ void begin(Scores& s, const Step& step,
                                        const QueryTerms* terms) const {
    const float descale = kSplit ? scales_.scored_descale * step.queries.scored_descale : 1;
    Of<kEarly>{shape_, step.mask, {terms}}.begin(s, descale * shape_.gain, sequence_.band<true>());
  }

  template <int kEarly>
  __device__ __forceinline__ void finish(Scores& s, Scores& dp, const Step& step,
                                         const QueryTerms* terms) {
    const QueryScales& queries = step.queries;
    const float descale = kSplit ? scales_.weighted_descale * queries.weighted_descale : 1;
    const float ds_descale = kSplit && kStoresDs ? queries.dk_descale / queries.scored_descale : 1;
    const DsWriter writer = ds_writer(step);
    Of<kEarly>{shape_, step.mask, {terms}}.finish(s, dp, descale,
                                                  [&](int i, float w, float ds, float slope) {
                                                    s[i] = step.mask.kept(i, w), dp[i] = ds * slope;
                                                    if constexpr (kStoresDs)
                                                      writer.store(i, ds * ds_descale);
                                                  });
    dv.set_weights(s, queries.dv_descale);
    dk.set_weights(dp, queries.dk_descale);
    dk_descale_ = fmaxf(dk_descale_, queries.dk_descale);
    dv_descale_ = fmaxf(dv_descale_, queries.dv_descale);
  }

  __device__ __forceinline__ float dk_output(int i) const { return dk.sums[i] * shape_.scale; }
  __device__ __forceinline__ float dv_output(int i) const {
    return dv.sums[i] * (kDropout ? shape_.dropout.rescale : 1);
  }

  // Adds the warp's findings to its head's check, after the last step.
  __device__ __forceinline__ void report() const {
    HeadCheck& check = buffers_.checks[head_.among(shape_.kv_heads)];
    const float dk_size = dk.magnitude(), dv_size = dv.magnitude();
    if (!(dk_size + dv_size < INFINITY) || (kSplit && scales_.underflow))
      atomicMax(&check.raised, 1);
    if constexpr (kSplit) {
      const float values[] = {ptx::warp_largest(dk_size), dk_descale_, ptx::warp_largest(dv_size),
                              dv_descale_};
      const int lane = threadIdx.x % kWarp;
      const float mine = lane < 2    ? (lane ? values[1] : values[0])
                         : lane == 2 ? values[2]
                                     : values[3];
      if (lane < 4) atomicMax(&check.dk_size + lane, bit_cast<int>(mine));
    }
    __syncwarp();
  }

 private:
  template <int kEarly>
  using Of = Differentiation<kEarly, TileMask<kStep, true>, ColumnTerms>;

  // Writes a thread's elements of dS, whose rows in memory are this tile's columns.
  struct DsWriter {
    Bias* corner;
    unsigned keys;
    int columns[2];  // In each of its rows, the elements left of this lie within dS.

    __device__ __forceinline__ void store(int i, float ds) const {
      if (column_of(i) < columns[row_of(i)])
        corner[uint64_t(column_of(i)) * keys + 8 * row_of(i)] = narrow<Bias>(ds);
    }
  };

  __device__ __forceinline__ DsWriter ds_writer(const Step& step) const {
    if constexpr (!kStoresDs) return {};
    const FragmentLayout layout;
    const int key = first_ + layout.row(0), query = step.first_query + layout.column();
    const int64_t row = int64_t(step.head.among(shape_.heads)) * shape_.queries + query;
    const int columns = stores_ds ? shape_.queries - query : 0;
    return {static_cast<Bias*>(buffers_.ds) + row * shape_.keys + key,
            opaque(shape_.keys),
            {key < shape_.keys ? columns : 0, key + 8 < shape_.keys ? columns : 0}};
  }

  const Shape& shape_;
  const BackwardBuffers& buffers_;
  const Sequence& sequence_;
  const Head head_;
  const int first_;
  const Dropout dropout_;
  SlabScales scales_;                      // Of K and V.
  float dk_descale_ = 0, dv_descale_ = 0;  // The largest that any step had.
};
