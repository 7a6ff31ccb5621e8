// A consumer warpgroup of forward_hopper.cu: 64 queries of one item, from Q to O.
#pragma once

#include "attention/forward_layout.cuh"
#include "attention/online_softmax.cuh"

using Operand = OperandOf<Element>;
using Output = std::conditional_t<PARTIAL, float, Element>;

struct Results {
  Output* o;        // [part][head][query][value_depth]
  float* lse;       // [head][query], or null.
  RowState* rows;   // With PARTIAL, in place of lse: [part][head][query].
  uint8_t* redo;    // [part][head][64 queries][warp]
};

__host__ __device__ constexpr int byte_of(int piece, int channel) { return (piece * kDepth + channel) * sizeof(Operand); }

class Consumer {
 public:
  using Scores = float[kKeys / 2];
  using Sums = float[kDepth / 2];

  __device__ __forceinline__ Consumer(Shared& shared, const Shape& shape, Place& cursor, int index, const Item& item)
      : shared_(shared), shape_(shape), cursor_(cursor), index_(index), first_query_(item.first_query + index * kWgmmaRows) {}

  __device__ __forceinline__ void run(const Item& item, const Results& results) {
    take_queries();
    TileRange own = visible_tiles(shape_, first_query_, kWgmmaRows);
    own = {max(own.first, item.tiles.first), min(own.end, item.tiles.end)};
    if (own.first < own.end) {
      skip(own.first - item.tiles.first);
      if constexpr (OVERLAP) attend_overlapped(own); else attend_in_turn(own);
      skip(item.tiles.end - own.end);
    } else {
      skip(item.tiles.end - item.tiles.first);
      take_turn();
      pass_turn();
    }
    if (first_query_ < shape_.queries) store(item, results, own);
  }

 private:
  // The tensor cores and the softmax overlap only across warpgroups.
  __device__ __forceinline__ void attend_in_turn(TileRange tiles) {
    take_turn();
#pragma unroll 1
    for (int tile = tiles.first; tile < tiles.end; ++tile) {
      Scores s;
      const Place keys = cursor_.take(), values = cursor_.take();
      start_scores(s, keys);
      pass_turn();
      ptx::wgmma_wait<0>();
      weigh(s, keys, tile, decay_);
      keep_weights(s);
      Sums sums;
      take_turn();
      start_values(sums, values);
      ptx::wgmma_wait<0>();
      end_values(sums, values);
    }
    pass_turn();
  }

  // One tile's softmax runs while the tensor cores weigh the values of the tile before.
  __device__ __forceinline__ void attend_overlapped(TileRange tiles) {
    {
      Scores s;
      const Place keys = cursor_.take();
      take_turn();
      start_scores(s, keys);
      pass_turn();
      ptx::wgmma_wait<0>();
      weigh(s, keys, tiles.first, decay_);
      keep_weights(s);
    }
#pragma unroll 1
    for (int tile = tiles.first + 1; tile < tiles.end; ++tile) {
      Scores s;
      Sums sums;
      float decay[2];
      const Place values = cursor_.take(), keys = cursor_.take();
      take_turn();
      start_scores(s, keys);
      start_values(sums, values);
      pass_turn();
      ptx::wgmma_wait<1>();
      weigh(s, keys, tile, decay);
      ptx::pin_registers(s);
      // This passes at once, but its loop keeps ptxas from lifting the wait above the softmax.
      shared_.ready().wait(values);
      ptx::wgmma_wait<0>();
      end_values(sums, values);
      keep_weights(s);
      decay_[0] = decay[0];
      decay_[1] = decay[1];
    }
    Sums sums;
    const Place values = cursor_.take();
    take_turn();
    start_values(sums, values);
    pass_turn();
    ptx::wgmma_wait<0>();
    end_values(sums, values);
  }

  // Consumers issue their products in rotation, so that one's softmax meets another's products.
  __device__ __forceinline__ void take_turn() {
    if constexpr (TURNS) ptx::named_sync(kTurnBarrier + index_, 2 * kWarpgroup);
  }
  __device__ __forceinline__ void pass_turn() {
    if constexpr (TURNS) ptx::named_arrive(kTurnBarrier + (index_ + 1) % kConsumers, 2 * kWarpgroup);
  }

  // Lets pass the tiles that only other consumers need.
  __device__ __forceinline__ void skip(int tiles) {
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      take_turn();
      pass_turn();
      pass_stages(2);
    }
  }

  __device__ __forceinline__ void pass_stages(int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Place place = cursor_.take();
      shared_.ready().wait(place);
      shared_.freed.arrive(place);
    }
  }

  __device__ __forceinline__ void take_queries() {
    const int first_row = index_ * kWgmmaRows;
    if constexpr (kQueryStages > 1) pass_stages(first_row / kKeys);
    const Place place = cursor_.take();
    shared_.ready().wait(place);
    read_queries(shared_.stages[place.stage], first_row % kKeys);
    ptx::fence_async_proxy();  // Or the next copy into the stage can overtake the reads.
    shared_.freed.arrive(place);
    if constexpr (kQueryStages > 1) pass_stages(kQueryStages - 1 - first_row / kKeys);
#if !QREGS
    ptx::named_sync(kQueryBarrier + index_, kWarpgroup);
#pragma unroll
    for (int piece = 0; piece < q_.kPieces; ++piece) {
#pragma unroll
      for (int i = 0; i < kDepth / 2; i += 2) {
        shared_.queries[index_].at<uint32_t>(thread_row(row_of(i)), byte_of(piece, thread_column() + column_of(i))) = q_.pair(piece, i);
      }
    }
    ptx::fence_async_proxy();
    ptx::named_sync(kQueryBarrier + index_, kWarpgroup);
#endif
  }

  // A float32 query is split with a scale of its own.
  __device__ __forceinline__ void read_queries(KeyTile& tile, int first_row) {
    using Pair = std::conditional_t<kSplit, float2, uint32_t>;
    const auto pair = [&](int i) -> auto {
      return tile.at<Pair>(first_row + thread_row(row_of(i)), (thread_column() + column_of(i)) * sizeof(Element));
    };
    if constexpr (kSplit) {
      float2 x[kDepth / 4];
      float top[2] = {0, 0};
#pragma unroll
      for (int i = 0; i < kDepth / 2; i += 2) {
        x[i / 2] = bit_cast_pair(pair(i));
        top[row_of(i)] = fmaxf(top[row_of(i)], fmaxf(fabsf(x[i / 2].x), fabsf(x[i / 2].y)));
      }
      const SplitScale scales[2] = {split_scale(lanes_max<kQuad>(top[0])), split_scale(lanes_max<kQuad>(top[1]))};
#pragma unroll
      for (int i = 0; i < kDepth / 2; i += 2) {
        const float up = scales[row_of(i)].up;
        q_.set(i, x[i / 2].x * up, x[i / 2].y * up);
      }
      query_unit_[0] = scales[0].down;
      query_unit_[1] = scales[1].down;
    } else {
#pragma unroll
      for (int i = 0; i < kDepth / 2; i += 2) q_.pair(kHi, i) = as_word(pair(i));
    }
  }
  static __device__ __forceinline__ float2 bit_cast_pair(float2 x) { return x; }
  static __device__ __forceinline__ float2 bit_cast_pair(uint32_t) { return {}; }
  static __device__ __forceinline__ uint32_t as_word(float2) { return 0; }
  static __device__ __forceinline__ uint32_t as_word(uint32_t x) { return x; }

  // S = Q K^T.
  __device__ __forceinline__ void start_scores(Scores& s, Place keys) {
    shared_.ready().wait(keys);
    const KeyTile& k = shared_.stages[keys.stage];
    issue_product<Element, kDepth / kWgmmaDepth>([&](Piece a, Piece b, int step, bool accumulate) {
      const uint64_t key_operand = k.operand(0, byte_of(b, step * kWgmmaDepth));
#if QREGS
      ptx::wgmma<Operand, ptx::Major::K>(s, q_.pieces[a][step], key_operand, accumulate);
#else
      ptx::wgmma<Operand, ptx::Major::K, ptx::Major::K>(s, shared_.queries[index_].operand(0, byte_of(a, step * kWgmmaDepth)), key_operand, accumulate);
#endif
    });
  }

  // Turns finished scores into weights, and frees their keys.
  __device__ __forceinline__ void weigh(Scores& s, Place keys, int tile, float (&decay)[2]) {
    ptx::pin_registers(s);
    float gain[2] = {shape_.gain, shape_.gain};
    if constexpr (kSplit) {
      const float unit = shared_.note(keys).scale.down;
      largest_key_unit_ = fmaxf(largest_key_unit_, unit);
      // Never zero: masked scores are -inf.
#pragma unroll
      for (int r = 0; r < 2; ++r) gain[r] = fmaxf(query_unit_[r] * unit * shape_.gain, FLT_MIN);
    }
    shared_.freed.arrive(keys);
    if constexpr (SOFTCAP) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) s[i] = tanhf(s[i] * gain[row_of(i)]);
      gain[0] = gain[1] = shape_.cap;
    }
    mask(s, tile * kKeys);
    softmax_.update(s, gain, decay);
  }

  __device__ __forceinline__ void mask(Scores& s, int first_key) const {
    const int last_key = first_key + kKeys - 1;
    if (last_key < shape_.keys && last_key - first_query_ <= shape_.highest &&
        first_key - (first_query_ + kWgmmaRows - 1) >= shape_.lowest) {
      return;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = first_query_ + thread_row(r), key = first_key + thread_column();
      const int from = query + shape_.lowest - key, to = min(query + shape_.highest, shape_.keys - 1) - key;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (row_of(i) == r && (column_of(i) < from || column_of(i) > to)) s[i] = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void keep_weights(const Scores& s) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) p_.set(i, s[i], s[i + 1]);
    p_.pin();
  }

  // O = decay O + P V. In 16 bits the tensor cores add to O. In float32 their truncation would
  // build up, so the tile's `sums` start from zero and end_values() adds them.
  __device__ __forceinline__ void start_values(Sums& sums, Place values) {
    if constexpr (!kSplit) {
#pragma unroll
      for (int i = 0; i < kDepth / 2; ++i) o_[i] *= decay_[row_of(i)];
      ptx::pin_registers(o_);
    }
    shared_.ready().wait(values);
    const KeyTile& v = shared_.stages[values.stage];
    issue_product<Element, kKeys / kWgmmaDepth>([&](Piece a, Piece b, int step, bool accumulate) {
      ptx::wgmma<Operand, ptx::Major::MN>(kSplit ? sums : o_, p_.pieces[a][step], v.operand(step * kWgmmaDepth, byte_of(b, 0)), accumulate || !kSplit);
    });
  }

  __device__ __forceinline__ void end_values(Sums& sums, Place values) {
    ptx::pin_registers(kSplit ? sums : o_);
    if constexpr (kSplit) {
      const TileNote note = shared_.note(values);
      shared_.freed.arrive(values);
      largest_value_ = note.faint_channel ? INFINITY : fmaxf(largest_value_, note.largest);
      // O moves to the unit of the newest tile, in the multiplication that it needs anyway. A tile
      // of zeros has no unit worth the name.
      const float change = note.largest > 0 ? value_unit_ * note.scale.up : 1;
      value_unit_ = note.largest > 0 ? note.scale.down : value_unit_;
      const float keep[2] = {decay_[0] * change, decay_[1] * change};
#pragma unroll
      for (int i = 0; i < kDepth / 2; ++i) o_[i] = fmaf(o_[i], keep[row_of(i)], sums[i]);
    } else {
      shared_.freed.arrive(values);
    }
  }

  // Whether row r came out with full accuracy. Every test fails on NaN.
  __device__ __forceinline__ bool trusted(int r, int keys) const {
    float size = 0;
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) size += row_of(i) == r ? fabsf(o_[i]) : -0.f;
    size = lanes_sum<kQuad>(size);
    const RowState& state = softmax_.rows[r];
    const bool saw_keys = state.offset < FLT_MAX;
    // Past 2^22, the offset's own rounding could push a weight out of float16's range.
    bool good = size < INFINITY && (!saw_keys || fabsf(state.offset) < 0x1p22f);
    if constexpr (kSplit) {
      // The split's floor, 2^-25 units of Q and of K, must not show in a score...
      good &= query_unit_[r] * largest_key_unit_ * shape_.gain * (SOFTCAP ? shape_.cap : 1) * sqrtf(kDepth) < 0x1p-13f;
      // ...nor the floors of P and V, which add up over the keys, in the output.
      good &= !saw_keys || size * value_unit_ >= largest_value_ * (kSplitRange * (1 << kSplitTop)) * sqrtf(keys);
    }
    return good;
  }

  __device__ __forceinline__ void store(const Item& item, const Results& results, TileRange tiles) {
    softmax_.finish();
    const int64_t head = int64_t(item.part) * shape_.batch_heads + item.head;
    bool good = true;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool row_good = trusted(r, max(tiles.end - tiles.first, 0) * kKeys);
      if (first_query_ + thread_row(r) >= shape_.queries) continue;
      good &= row_good;
      const int64_t query = head * shape_.queries + first_query_ + thread_row(r);
      const float normalizer = softmax_.rows[r].normalizer();
      Output* o = results.o + query * shape_.value_depth + thread_column();
#pragma unroll
      for (int i = 2 * r; i < kDepth / 2; i += 4) {
        if (thread_column() + column_of(i) >= shape_.value_depth) continue;
        const float first = o_[i] * normalizer * (kSplit ? value_unit_ : 1), second = o_[i + 1] * normalizer * (kSplit ? value_unit_ : 1);
        if constexpr (std::is_same_v<Output, float>) {
          reinterpret_cast<float2&>(o[column_of(i)]) = make_float2(first, second);
        } else {
          reinterpret_cast<uint32_t&>(o[column_of(i)]) = pack<Operand>(first, second);
        }
      }
      if (thread_column() > 0) continue;
      if constexpr (PARTIAL) {
        results.rows[query] = softmax_.rows[r];
      } else if (results.lse) {
        results.lse[query] = softmax_.rows[r].log_sum_exp();
      }
    }
    const int64_t slab = head * ceil_div(shape_.queries, kWgmmaRows) + first_query_ / kWgmmaRows;
    good = __all_sync(kAllLanes, good);
    if (threadIdx.x % kWarp == 0) results.redo[slab * 4 + threadIdx.x / kWarp % 4] = !good;
  }

  Shared& shared_;
  const Shape& shape_;
  Place& cursor_;
  const int index_;
  const int first_query_;

  Fragments<Element, kDepth> q_;
  Fragments<Element, kKeys> p_;
  Sums o_ = {};
  OnlineSoftmax softmax_;
  float decay_[2];  // That goes with p_.

  // float32 only. A unit is the true size of a scaled 1.
  float query_unit_[2];
  float value_unit_ = 0;
  float largest_key_unit_ = 0;
  float largest_value_ = 0;
};
