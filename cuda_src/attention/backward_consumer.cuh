// A consumer warpgroup of backward_hopper.cu: 64 own rows of one item, from inputs to gradients.
#pragma once

#include "attention/backward_layout.cuh"
#include "attention/backward_mask.cuh"
#include "common/opaque.cuh"
#include "common/reduce.cuh"
#include "ptx/math.cuh"

using Operand = OperandOf<Element>;
using Rotation = Turns<kConsumers, kTurnBarrier>;
using Scores = float[kStep / 2];
using Note = std::conditional_t<kByKey, StepNote, SlabNote>;  // Of the streamed rows.
using ptx::Major;
#ifndef EARLY
#define EARLY (DEPTH < 128 ? 4 : 0)
#endif

__host__ __device__ constexpr int byte_of(int piece, int channel) {
  return (piece * kDepth + channel) * sizeof(Operand);
}

// The own rows of one tensor, as the left factor of products with streamed rows.
template <int kHeld>
struct OwnRows {
  Tile<kWgmmaRows, kRowBytes>& tile;
  Fragments<Element, kDepth> fragments;

  __device__ __forceinline__ void load() {
    {
      const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp % 4 * 16 + lane % 16;
#pragma unroll
      for (int i = 0; i < kHeld * fragments.kSteps; ++i) {
        const int piece = i / fragments.kSteps, step = i % fragments.kSteps;
        const int byte = byte_of(piece, step * kWgmmaDepth) + lane / 16 * 16;
        ptx::load_matrices(fragments.pieces[piece][step], &tile.at<uint4>(row, byte));
      }
    }
  }

  // dots = own * transpose(the rows of `other` from `first` on).
  template <int kCount>
  __device__ __forceinline__ void start_dots(float (&dots)[kCount],
                                             const Tile<kStep, kRowBytes>& other, int first = 0,
                                             bool onto = false) {
    const auto& own = (&tile)[opaque(0)];
    issue_product<Element, kDepth / kWgmmaDepth>(
        [&](Piece query, Piece key, int step, bool accumulate) {
          accumulate |= onto;
          // Every kernel adds the same terms in the same order, and so finds the same scores.
          const Piece a = kByKey ? key : query, b = kByKey ? query : key;
          const uint64_t right = other.operand(first, byte_of(b, step * kWgmmaDepth));
          if (a < kHeld) {
            ptx::wgmma<Operand, Major::K>(dots, fragments.pieces[a][step], right, accumulate);
          } else {
            const uint64_t left = own.operand(0, byte_of(a, step * kWgmmaDepth));
            ptx::wgmma<Operand, Major::K, Major::K>(dots, left, right, accumulate);
          }
        });
  }
};

// One gradient of the own rows: the sum, over the steps, of weights times streamed rows.
//
// In 16 bits the tensor cores add to the sums. In float32 their truncation would build up, so each
// product starts from zero, in a Part, and fold() adds it. Wide sums leave registers for narrow
// parts.
struct Gradient {
  static constexpr int kPartColumns = kSplit && kDepth > 64 ? (kByKey ? 32 : 64) : kDepth;
  static constexpr int kParts = kDepth / kPartColumns;
  using Part = float[kPartColumns / 2];

  Part sums[kParts] = {};
  Fragments<Element, kStep> weights;
  float units[2];  // float32 only: the true size of 1 in each row's product.

  __device__ __forceinline__ void set_weights(const Scores& x, float unit) {
    units[0] = units[1] = unit;
#pragma unroll
    for (int i = 0; i < kStep / 2; i += 2) weights.set(i, x[i], x[i + 1]);
    weights.pin();
  }

  // Scales each row first, given a bound on this thread's part of it.
  __device__ __forceinline__ void set_weights(Scores& x, float unit, const float (&bounds)[2]) {
    const SplitScale scales[2] = {split_scale(lanes_max<kQuad>(bounds[0])),
                                  split_scale(lanes_max<kQuad>(bounds[1]))};
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) x[i] *= scales[row_of(i)].up;
    set_weights(x, unit);
    for (int r = 0; r < 2; ++r) units[r] *= scales[r].down;
  }

  __device__ __forceinline__ void start(int index, Part& part, const Tile<kStep, kRowBytes>& rows) {
    issue_product<Element, kStep / kWgmmaDepth>([&](Piece a, Piece b, int step, bool accumulate) {
      const uint64_t right = rows.operand(step * kWgmmaDepth, byte_of(b, index * kPartColumns));
      ptx::wgmma<Operand, Major::MN>(kSplit ? part : sums[index], weights.pieces[a][step], right,
                                     accumulate || !kSplit);
    });
  }

  // Follows the wait for the product that start() issued.
  __device__ __forceinline__ void fold(int index, Part& part) {
    if constexpr (kSplit) {
      ptx::pin_registers(part);
#pragma unroll
      for (int i = 0; i < kPartColumns / 2; ++i)
        sums[index][i] = fmaf(part[i], units[row_of(i)], sums[index][i]);
    }
    ptx::pin_registers(sums[index]);
  }

  __device__ __forceinline__ void write(Tile<kWgmmaRows, kRowBytes>& tile,
                                        const float (&factors)[2]) const {
#pragma unroll
    for (int i = 0; i < kDepth / 2; i += 2) {
      const float* pair = &sums[i / (kPartColumns / 2)][i % (kPartColumns / 2)];
      const float first = pair[0] * factors[row_of(i)], second = pair[1] * factors[row_of(i)];
      const int row = thread_row(row_of(i)),
                byte = (thread_column() + column_of(i)) * sizeof(Element);
      if constexpr (kSplit) {
        tile.at<float2>(row, byte) = make_float2(first, second);
      } else {
        tile.at<uint32_t>(row, byte) = pack<Operand>(first, second);
      }
    }
  }
};

class Consumer {
 public:
  __device__ __forceinline__ Consumer(Shared& shared, const Shape& shape, const Buffers& buffers,
                                      Rotation turns, Place& cursor, OwnPlace own_place, Item item)
      : shared_(shared),
        shape_(shape),
        buffers_(buffers),
        turns_(turns),
        cursor_(cursor),
        own_place_(own_place),
        item_(item),
        first_row_(item.first_row + turns.consumer * kWgmmaRows),
        scored_{shared.own[turns.consumer][own_place.stage].scored},
        weighted_{shared.own[turns.consumer][own_place.stage].weighted} {}

  __device__ __forceinline__ void run() {
    begin();
    const StepRange all = item_.steps(shape_), own = steps_met(shape_, first_row_, kWgmmaRows);
#pragma unroll 1
    for (int index = 0; index < streamed_heads(shape_); ++index) {
      if (own.first < own.end) {
        skip(own.first - all.first);
        sweep(own, streamed_head(shape_, item_.head, index));
        skip(all.end - own.end);
      } else {
        skip(all.end - all.first);
        turns_.take();
        turns_.pass();
      }
    }
    end();
  }

 private:
  static constexpr int kGradients = kByKey ? 2 : 1;  // dQ; or dV and then dK.
  static constexpr int kProducts = kGradients * Gradient::kParts;
  // Whether a step's weights must be used up before the next step's products have their registers.
  static constexpr bool kTight = kSplit ||
                                 sizeof(Gradient::Part) * kGradients + sizeof(Scores) * 3 >
                                     190 * sizeof(float);
  // Beyond this offset, its rounding alone could take a weight out of float32's range.
  static constexpr float kLargestOffset = 0x1p22f;
  // Beyond this unit, a dP whose weight is zero could overflow, and leave NaN.
  static constexpr float kLargestUnit = 0x1p80f;

  // A turn holds the gradient products of one step and the dot products of the next. The other
  // consumer's turn then covers this one's work on each element.
  __device__ __forceinline__ void sweep(StepRange steps, int head) {
    const Note* notes = kSplit ? streamed_notes() + int64_t(head) * shape_.streamed_slabs : nullptr;
    Place place = cursor_.take();
    {
      Scores s, dp;
      const Note note = note_of(notes, steps.first);
      shared_.landed.wait(place);
      turns_.take();
      scored_.start_dots(s, stage(place).scored);
      weighted_.start_dots(dp, stage(place).weighted);
      turns_.pass();
      ptx::wgmma_wait<1>();
      differentiate(s, dp, place, steps.first, note);
    }
#pragma unroll 1
    for (int step = steps.first + 1; step < steps.end; ++step) {
      Scores fresh[2];
      Gradient::Part parts[2];
      // ptxas would sink the folds below the dot products, and spill. It cannot if these seem to
      // add to the parts, on a condition that never holds.
      constexpr bool kReuseLast = kSplit && sizeof(Scores) == sizeof(Gradient::Part);
      constexpr bool kReuseBoth = kReuseLast && kProducts > 1;
      const bool never = shape_.batch_heads == 0;
      Scores& s = kReuseBoth ? reinterpret_cast<Scores&>(parts[kProducts % 2]) : fresh[0];
      Scores& dp = kReuseLast ? reinterpret_cast<Scores&>(parts[(kProducts - 1) % 2]) : fresh[1];
      const Note note = note_of(notes, step);
      const Place before = place;
      place = cursor_.take();
      turns_.take();
      start_gradients(parts, before);
      if constexpr (kTight) fold_all_but_last(parts);
      shared_.landed.wait(place);
      scored_.start_dots(s, stage(place).scored, 0, kReuseBoth && never);
      if constexpr (kTight) {
        ptx::wgmma_wait<1>();
        fold(kProducts - 1, parts);
      }
      weighted_.start_dots(dp, stage(place).weighted, 0, kReuseLast && never);
      turns_.pass();
      ptx::wgmma_wait<1>();
      if constexpr (!kTight) {
#pragma unroll
        for (int product = 0; product < kProducts; ++product) fold(product, parts);
      }
      shared_.freed.arrive(before);
      differentiate(s, dp, place, step, note);
    }
    Gradient::Part parts[2];
    turns_.take();
    start_gradients(parts, place);
    turns_.pass();
    fold_all_but_last(parts);
    ptx::wgmma_wait<0>();
    fold(kProducts - 1, parts);
    shared_.freed.arrive(place);
  }

  // Lets pass the steps that only the other consumer needs.
  __device__ __forceinline__ void skip(int steps) {
#pragma unroll 1
    for (int i = 0; i < steps; ++i) {
      const Place place = cursor_.take();
      turns_.take();
      turns_.pass();
      shared_.landed.wait(place);
      shared_.freed.arrive(place);
    }
  }

  // The products use the two parts by turns. The last two are left in flight.
  __device__ __forceinline__ void start_gradients(Gradient::Part (&parts)[2], Place place) {
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      if (product >= 2) {
        ptx::wgmma_wait<1>();
        fold(product - 2, parts);
      }
      const int which = product / Gradient::kParts;
      gradients_[which].start(
          product % Gradient::kParts, parts[product % 2],
          which == kGradients - 1 ? stage(place).scored : stage(place).weighted);
    }
  }

  __device__ __forceinline__ void fold_all_but_last(Gradient::Part (&parts)[2]) {
    if constexpr (kProducts > 1) {
      ptx::wgmma_wait<1>();
      fold(kProducts - 2, parts);
    }
  }

  __device__ __forceinline__ void fold(int product, Gradient::Part (&parts)[2]) {
    gradients_[product / Gradient::kParts].fold(product % Gradient::kParts, parts[product % 2]);
  }

  // From S, which is ready, and dP, which is still in flight, to the gradients' weights.
  __device__ __forceinline__ void differentiate(Scores& s, Scores& dp, Place place, int step,
                                                Note note) {
    const Terms* streamed = shared_.terms[place.stage] + thread_column() / 2;
    // The terms of element i's query are entry `half(i)` of `terms(i)`.
    const auto terms = [&](int i) -> const Terms& {
      return kByKey ? streamed[column_of(i) / 2] : own_terms_;
    };
    const auto half = [](int i) { return kByKey ? i % 2 : row_of(i); };
    const float gain =
        kSplit ? own_note_.scored_unit * note.scored_unit * shape_.gain : shape_.gain;
    const float dp_unit = kSplit ? own_note_.weighted_unit * note.weighted_unit : 1;
    // This many exponentials overlap dP. The rest are faster interleaved with other work.
    constexpr int kEarly = SOFTCAP ? 0 : kStep / 2 * EARLY / 4;

    ptx::pin_registers(s);
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) {
      s[i] = SOFTCAP ? tanhf(s[i] * gain) : fmaf(s[i], gain, terms(i).offset[half(i)]);
      if (i < kEarly) s[i] = ptx::exp2(s[i]);
    }
    mask<kEarly>(s, step * kStep);

    await(dp);
    float totals[2] = {-0.f, -0.f}, excesses[2] = {-0.f, -0.f}, sizes[2] = {-0.f, -0.f};
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) {
      const float slope = SOFTCAP ? fmaxf(fmaf(-s[i], s[i], 1), 0) : 1;
      if constexpr (SOFTCAP) s[i] = fmaf(s[i], shape_.cap, terms(i).offset[half(i)]);
      if (i >= kEarly) s[i] = ptx::exp2(s[i]);
      if constexpr (kSplit && kByKey) s[i] *= terms(i).weight[half(i)];
      dp[i] = s[i] * fmaf(dp[i], dp_unit, -terms(i).delta[half(i)]);
      totals[row_of(i)] += s[i];
      excesses[row_of(i)] += dp[i];
      dp[i] *= slope;
      sizes[row_of(i)] += fabsf(dp[i]);  // As good a bound as the maximum, at half the cost.
    }
#if BY_KEY
    largest_dp_unit_ = fmaxf(largest_dp_unit_, dp_unit);
    gradients_[0].set_weights(s, note.dv_unit);
    gradients_[1].set_weights(dp, note.dk_unit);
#else
    if constexpr (kSplit) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        totals_[r] += totals[r];
        excesses_[r] += excesses[r];
        p_bounds_[r] = fmaxf(p_bounds_[r], totals[r]);
        ds_bounds_[r] = fmaxf(ds_bounds_[r], sizes[r]);
      }
      gradients_[0].set_weights(dp, note.scored_unit, sizes);
    } else {
      gradients_[0].set_weights(dp, 1);
    }
#endif
  }

  template <int kCount>
  static __device__ __forceinline__ void await(float (&dots)[kCount]) {
    ptx::wgmma_wait<0>();
    ptx::pin_registers(dots);
  }

  // Hides what lies outside the band, or past the last streamed row.
  template <int kEarly>
  __device__ __forceinline__ void mask(Scores& p, int first) const {
    const int last = first + kStep - 1;
    if (last < shape_.streamed_rows && last - first_row_ <= shape_.highest &&
        first - (first_row_ + kWgmmaRows - 1) >= shape_.lowest)
      return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = first_row_ + thread_row(r), streamed = first + thread_column();
      const int from = own + shape_.lowest - streamed;
      const int to = min(own + shape_.highest, shape_.streamed_rows - 1) - streamed;
      hide_outside<kEarly>(p, r, from, to);
    }
  }

  __device__ __forceinline__ void begin() {
    if constexpr (kSplit) own_note_ = buffers_.own_notes[slab()];
    if constexpr (!kByKey) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int query = first_row_ + thread_row(r);
        const float lse = query < shape_.own_rows
                              ? buffers_.lse[int64_t(item_.head) * shape_.own_rows + query]
                              : 0;
        own_terms_.offset[r] = lse == -INFINITY ? 0 : lse * -kLog2e;
        if constexpr (kSplit) {
          own_terms_.delta[r] = stored_terms(r).delta[thread_row(r) % 2];
          own_terms_.weight[r] = stored_terms(r).weight[thread_row(r) % 2];
        }
      }
    }
    shared_.own_landed[turns_.consumer].wait(own_place_);
    scored_.load();
    weighted_.load();
    if constexpr (kStreamsO) find_delta();
  }

  // delta is the diagonal of dO O^T. That product costs a third of a step, and less than any other
  // way to bring the two together.
  __device__ __forceinline__ void find_delta() {
    const Place place = cursor_.take();
    const int first = turns_.consumer * kWgmmaRows;
    float dots[kWgmmaRows / 2];
    shared_.landed.wait(place);
    weighted_.start_dots(dots, first < kStep ? stage(place).scored : stage(place).weighted,
                         first % kStep);
    await(dots);
    shared_.freed.arrive(place);
    float diagonal[2] = {};
#pragma unroll
    for (int i = 0; i < kWgmmaRows / 2; ++i)
      if (column_of(i) == thread_row(row_of(i)) - thread_column()) diagonal[row_of(i)] = dots[i];
#pragma unroll
    for (int r = 0; r < 2; ++r) own_terms_.delta[r] = lanes_sum<kQuad>(diagonal[r]);
  }

  __device__ __forceinline__ void end() {
    float factors[2] = {shape_.scale, shape_.scale};
    bool redo = kSplit && (own_note_.faint || largest_dp_unit_ > kLargestUnit);
    if constexpr (kSplit && !kByKey) {
      correct_terms();
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        factors[r] *= own_terms_.weight[r];
        redo |= fabsf(own_terms_.offset[r]) > kLargestOffset;
      }
    }
    if (redo) buffers_.redo[kByKey ? item_.head : item_.head / shape_.group] = 1;

    // No product of another warp may still be reading the own rows.
    ptx::named_sync(kStoreBarrier + turns_.consumer, kWarpgroup);
    if constexpr (kSplit && !kByKey) scale_terms();
    if constexpr (!kByKey) store_terms();
    gradients_[kGradients - 1].write(scored_.tile, factors);
    if constexpr (kByKey) gradients_[0].write(weighted_.tile, {1, 1});
    ptx::fence_async_proxy();
    shared_.own_written[turns_.consumer].arrive(own_place_);
  }

  // A row of P sums to 1 and one of dS to 0. What they miss by is the rounding of lse, and the
  // tensor cores' bias in dP: both would add up over the queries in dK and dV.
  __device__ __forceinline__ void correct_terms() {
    float w_top = 0, ds_top = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = lanes_sum<kQuad>(totals_[r]), inverse = total == 0 ? 0 : 1 / total;
      const float delta = own_terms_.delta[r] + lanes_sum<kQuad>(excesses_[r]) * inverse;
      const float shift = fabsf(delta - own_terms_.delta[r]);
      own_terms_.delta[r] = delta;
      own_terms_.weight[r] *= inverse;
      w_top = fmaxf(w_top, p_bounds_[r] * own_terms_.weight[r]);
      ds_top = fmaxf(ds_top, fmaf(p_bounds_[r], shift, ds_bounds_[r]) * own_terms_.weight[r]);
    }
    const float2 tops = make_float2(lanes_max(w_top), lanes_max(ds_top));
    if (threadIdx.x % kWarp == 0) shared_.tops[turns_.consumer][threadIdx.x / kWarp % 4] = tops;
  }

  // The kernel by key meets the same P and dP, so the bounds found here spare it any search.
  __device__ __forceinline__ void scale_terms() {
    float w_top = 0, ds_top = 0;
#pragma unroll
    for (const float2 tops : shared_.tops[turns_.consumer])
      w_top = fmaxf(w_top, tops.x), ds_top = fmaxf(ds_top, tops.y);
    const SplitScale w = split_scale(w_top), ds = split_scale(ds_top);
    const float ratio = ds_top == 0 ? 0 : ds.up * w.down;
#pragma unroll
    for (int r = 0; r < 2; ++r) own_terms_.weight[r] *= w.up, own_terms_.delta[r] *= ratio;
    if (threadIdx.x % kWarpgroup == 0)
      buffers_.step_notes[slab()] = {own_note_.scored_unit, own_note_.weighted_unit * ratio,
                                     own_note_.scored_unit * ds.down,
                                     own_note_.weighted_unit * w.down};
  }

  __device__ __forceinline__ void store_terms() const {
    if (thread_column() != 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Terms& terms = stored_terms(r);
      const int half = thread_row(r) % 2;
      terms.offset[half] = own_terms_.offset[r];
      terms.delta[half] = own_terms_.delta[r];
      if constexpr (kSplit) terms.weight[half] = own_terms_.weight[r];
    }
  }

  __device__ __forceinline__ const Note* streamed_notes() const {
#if BY_KEY
    return buffers_.step_notes;
#else
    return buffers_.key_notes;
#endif
  }
  static __device__ __forceinline__ Note note_of(const Note* notes, int step) {
    return kSplit ? notes[step * kStep / kWgmmaRows] : Note{};
  }
  __device__ __forceinline__ const Stage& stage(Place place) const {
    return shared_.stages[place.stage];
  }
  __device__ __forceinline__ int64_t slab() const {
    return int64_t(item_.head) * shape_.order.items.value * kConsumers + first_row_ / kWgmmaRows;
  }
  // In global memory, the terms that hold those of this thread's row r.
  __device__ __forceinline__ Terms& stored_terms(int r) const {
    return buffers_.terms[slab() * (kWgmmaRows / 2) + thread_row(r) / 2];
  }

  Shared& shared_;
  const Shape& shape_;
  const Buffers& buffers_;
  const Rotation turns_;
  Place& cursor_;
  const OwnPlace own_place_;
  const Item item_;
  const int first_row_;

  OwnRows<(HELD + 1) / 2> scored_;
  OwnRows<HELD / 2> weighted_;
  Gradient gradients_[kGradients];
  Terms own_terms_;                          // By query: of this thread's two rows.
  SlabNote own_note_;                        // float32 only.
  float totals_[2] = {}, excesses_[2] = {};  // float32 by query: partial row sums of P and dS,
  float p_bounds_[2] = {}, ds_bounds_[2] = {};  // and bounds on their elements.
  float largest_dp_unit_ = 0;  // float32 by key.
};
