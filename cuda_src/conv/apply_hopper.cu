// Convolution and its transpose on Hopper's tensor cores, straight from and to NCHW.
//
//   target[b, n, p] = bias[n] + sum over c, t of source[b, c, p + shift(t)] * weights[t, n, c]
//
// The plan brings any stride, padding and dilation to this form (see kernels/conv_schedule.py): p
// runs over one raster of pixels, and each tap is a constant shift along it. A block takes, in
// turn, tiles of 128 pixels by COLUMNS targets of one output phase.
//
// Seven warps read a patch: 64 channels of the tile's pixels and of the halo that a group of taps
// needs. A lane takes all the channels of one pixel, so reads coalesce, the turn to channels-last
// is free, and float32 gets a scale for each pixel and chunk with no pass over the tensor. One warp
// brings weights by TMA. Two warpgroups pick each tap's rows out of the patch with ldmatrix,
// padding being a row of zeros, so a value is converted once however many taps use it. With few
// channels the loaders gather whole windows instead ("folded"), and there is one tap.
//
// Needs one group, and under 2^31 pixels in the raster and elements in an image. 1x1 layers on
// large images are bound by memory, and the rest by the tensor cores.
//
// Macros: ELEMENT; COLUMNS; WEIGHT_STAGES.
#include "conv/patch.cuh"
#include "ptx/compare.cuh"

#ifndef PINGPONG
#define PINGPONG 1
#endif
constexpr int kFirstTurn = kConsumerBarrier + 1;
constexpr bool kMayMerge = kColumns == 32;
// Whether there are registers for two steps' fragments.
constexpr bool kFetchesAhead = !kSplit || kSpans == 1;

// A warp's 16 pixels by the tile's columns, as wgmma lays them out.
struct Sums {
  float values[kSpans][kSpan / 2] = {};
  float largest_scale[2] = {};

  // The sum in row 8h + lane / 4 and column 8j + 2(lane % 4) + e.
  __device__ __forceinline__ float at(int h, int j, int e) const {
    return values[j / (kSpan / 8)][j % (kSpan / 8) * 4 + 2 * h + e];
  }
};

// One tap and chunk of a warp's pixels. Lanes r and 16 + r name row r.
struct Fragments {
  uint32_t pieces[kPieces][kChunkSteps][4];
  float scale;  // Of the row that this lane names.

  __device__ __forceinline__ void load(const unsigned char* row) {
    const unsigned char* own = row + threadIdx.x % kWarp / 16 * kCell;
#pragma unroll
    for (int piece = kPieces - 1; piece >= 0; --piece)
#pragma unroll
      for (int k = 0; k < kChunkSteps; ++k)
        ptx::load_matrices(pieces[piece][k], own + piece * kPanelBytes + 2 * k * kCell);
    if constexpr (kSplit) scale = *reinterpret_cast<const float*>(row + kScaleByte);
  }

  __device__ __forceinline__ void multiply(float (&d)[kSpan / 2], int piece, const Weights& weights,
                                           int weight_row, bool accumulate) const {
#pragma unroll
    for (int k = 0; k < kChunkSteps; ++k)
      ptx::wgmma<Piece, ptx::Major::K>(d, pieces[piece][k],
                                       weights.operand(weight_row, k * kWgmmaDepth * sizeof(Piece)),
                                       accumulate || k > 0);
  }
};

// The tile's pixel in row 8h + r of a warp's sums.
__device__ __forceinline__ int tile_pixel(const Schedule& s, int warp, int h, int r) {
  return 16 * warp + (s.writing == Writing::kPaired ? 2 * r + h : 8 * h + r);
}

// Returns whether the sums need the fallback.
__device__ __forceinline__ bool store_tile(const Sums& sums, const Finish* finish, T* target,
                                           const Schedule& s, Item item, int warp) {
  const Planes& planes = s.target;
  const int lane = threadIdx.x % kWarp, own = 2 * (lane % 4);
  const int plane = planes.height * planes.width;
  T* to[2];
  int columns[2];  // How many lie at or after this thread's first.
  bool failed = false;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int index = item.first_pixel + tile_pixel(s, warp, h, lane / 4);
    const Pixel pixel = s.raster[index];
    const int y = pixel.y * planes.step_y + s.phases[item.phase].y;
    const int x = pixel.x * planes.step_x + s.phases[item.phase].x;
    const bool real = index < s.raster.pixels && y < planes.height && x < planes.width;
    // Merged columns are dealt as (plane, row of the square, place in that row).
    const bool merged = kMayMerge && s.writing == Writing::kMerged;
    const int first_plane = merged ? own / 4 : item.first_column + own;
    to[h] = target + (int64_t(pixel.image) * planes.count + first_plane) * plane +
            ((y + (merged ? lane % 2 : 0)) * planes.width + x);
    columns[h] = real ? s.columns - item.first_column - own : 0;
    // A merged phase has zeros for the taps that miss it, and would make NaN of an infinity.
    if (kSplit || merged) {
      float largest = 0.0f;
#pragma unroll
      for (int c = 0; c < kColumns / 4; ++c)
        largest = ptx::max_or_nan(largest, fabsf(sums.at(h, c / 2, c % 2)));
      RowCheck check;
      check.add(largest, sums.largest_scale[h], 1.0f);
      failed |= check.failed() && real;
    }
  }

  // `store` takes a column of this thread's and the values at [row][that column or the next].
  const auto store_columns = [&](auto&& store) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const auto pair = Vector<float>::load(&finish[8 * j + own].scale);
      float values[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i / 2][i % 2] = fmaf(sums.at(i / 2, j, i % 2), pair[i % 2 * 2], pair[i % 2 * 2 + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) store(8 * j + i % 2, i / 2, i % 2, values);
    }
  };
  const auto store_pair = [](T* to, float first, float second) {
    const float pair[2] = {first, second};
    Vector<T, 2>::of(pair).store(to);
  };
  using Values = const float (&)[2][2];
  if (s.writing == Writing::kPaired) {
    store_columns([&](int column, int h, int e, Values values) {
      if (h == 0 && column < columns[0])
        store_pair(&planes_on(to[0], column, plane), values[0][e], values[1][e]);
    });
  } else if (s.writing == Writing::kSingle) {
    store_columns([&](int column, int h, int e, Values values) {
      if (column < columns[h]) planes_on(to[h], column, plane) = narrow<T>(values[h][e]);
    });
  } else if (s.writing == Writing::kSpread) {
    store_columns([&](int column, int h, int e, Values values) {
      if (column < columns[h]) store_pair(&planes_on(to[h], column, plane), values[h][e], 0.0f);
    });
    store_columns([&](int column, int h, int, Values) {
      if (column < columns[h]) store_pair(&planes_on(to[h] + planes.width, column, plane), 0.0f, 0.0f);
    });
  } else if (kMayMerge) {
    store_columns([&](int column, int h, int e, Values values) {
      if (e == 0 && column < columns[h])
        store_pair(&planes_on(to[h], column / 4, plane), values[h][0], values[h][1]);
    });
  }
  return failed;
}

// A consumer's way through the patches: for each chunk, every tap of the item's phase.
struct Walk {
  Shared& shared;
  const Schedule& s;
  Cursor<kPatchStages>& ring;
  const Phase& phase;
  int named;    // The tile's pixel whose row this lane names.
  Pixel pixel;  // The same in the raster.
  int tap = phase.first_tap, row = find_row();
  int opens = 1;

  __device__ __forceinline__ int find_row() const {
    const Tap& t = s.taps[tap];
    const bool inside = within(pixel.y - t.top, t.height) & within(pixel.x - t.left, t.width);
    return inside * row_offset(s, named + t.slot);
  }

  __device__ __forceinline__ void fetch(Fragments& fragments) {
    if (opens) shared.patch_full.wait(ring);
    fragments.load(patch_at(shared, s, ring.stage) + row);
  }

  // For when the last fetch has been used.
  __device__ __forceinline__ void advance() {
    opens = s.taps[tap].closes;
    if (opens) shared.patch_free.arrive(ring.take());
    if (++tap == phase.end_tap) tap = phase.first_tap;
    row = find_row();
  }
};

// The warpgroups take turns to issue products, so that one works while the other fetches and adds.
struct Turns {
  int own;

  __device__ __forceinline__ void take() const { if (PINGPONG) ptx::named_sync(kFirstTurn + own, kConsumers); }
  __device__ __forceinline__ void pass() const { if (PINGPONG) ptx::named_arrive(kFirstTurn + 1 - own, kConsumers); }
};

__device__ __forceinline__ void add_taps(Sums& sums, Walk walk, Cursor<kWeightStages>& ring,
                                         Turns turns) {
  Shared& shared = walk.shared;
  int steps = walk.s.chunks * (walk.phase.end_tap - walk.phase.first_tap);

  // Multiplies one step's fragments, and fetches those of the next if there is one.
  const auto step = [&](const Fragments& current, Fragments& next) {
    const auto place = ring.take();
    const Weights& weights = shared.weights[place.stage];
    shared.weights_full.wait(place);
    --steps;
    float scales[2];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const bool last = span == kSpans - 1;
      float own[kSpan / 2];
      float (&d)[kSpan / 2] = kSplit ? own : sums.values[span];
      if (PINGPONG != 2 || span == 0) turns.take();
      if constexpr (!kSplit) ptx::pin_registers(d);
      ptx::wgmma_fence();
      if constexpr (kSplit) {
        current.multiply(d, kPieces - 1, weights, span * kSpan, false);
        current.multiply(d, 0, weights, kColumns + span * kSpan, true);
      }
      current.multiply(d, 0, weights, span * kSpan, true);
      ptx::wgmma_commit();
      if (PINGPONG != 2 || span == 0) turns.pass();
      if (span == 0) {
        walk.advance();
        if constexpr (kSplit) {
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            scales[h] = __shfl_sync(kAllLanes, current.scale, 8 * h + threadIdx.x % kWarp / 4);
            sums.largest_scale[h] = fmaxf(sums.largest_scale[h], scales[h]);
          }
        }
      }
      if (last && kFetchesAhead && steps > 0) walk.fetch(next);
      ptx::wgmma_wait<0>();
      ptx::pin_registers(d);
      if (last) shared.weights_free.arrive(place);
      if (last && !kFetchesAhead && steps > 0) walk.fetch(next);
      if constexpr (kSplit) {
#pragma unroll
        for (int i = 0; i < kSpan / 2; ++i)
          sums.values[span][i] = fmaf(d[i], scales[i / 2 % 2], sums.values[span][i]);
      }
    }
    return steps > 0;
  };

  if (steps == 0) return;
  Fragments even, odd;
  walk.fetch(even);
  if constexpr (kFetchesAhead) {
    while (step(even, odd) && step(odd, even)) continue;
  } else {
    while (step(even, even)) continue;
  }
}

__device__ __forceinline__ void consume(Shared& shared, T* target, int* flags, const Schedule& s,
                                        int warp) {
  const int lane = threadIdx.x % kWarp, named = tile_pixel(s, warp, lane / 8 % 2, lane % 8);
  Cursor<kPatchStages> patch_ring;
  Cursor<kWeightStages> weight_ring;
  Cursor<kFinishStages> finish_ring;
  const Turns turns{warp / 4};
  if (turns.own == 1) turns.pass();
  bool failed = false;
  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, index);
    const Pixel pixel = s.raster[item.first_pixel + named];
    Sums sums;
    add_taps(sums, {shared, s, patch_ring, s.phases[item.phase], named, pixel}, weight_ring, turns);
    const auto finish = finish_ring.take();
    shared.finish_full.wait(finish);
    failed |= store_tile(sums, shared.finish[finish.stage], target, s, item, warp);
    shared.finish_free.arrive(finish);
  }
  if (turns.own == 0) turns.take();
  if (flags) publish_flag(failed, shared.votes, flags);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    conv_apply_hopper(const __grid_constant__ ptx::TensorMap weights, const Word* source,
                      const float* scales, const T* bias, T* target, int* flags,
                      const __grid_constant__ Geometry geometry,
                      const __grid_constant__ Schedule s) {
  Shared& shared = block_shared<Shared>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    ptx::tma_prefetch_map(&weights);
    shared.weights_full.init(1);
    shared.weights_free.init(kConsumerWarps);
    shared.patch_full.init(s.slots / (s.reading == Reading::kPaired ? 2 * kWarp : kWarp));
    shared.patch_free.init(kConsumerWarps);
    shared.finish_full.init(1);
    shared.finish_free.init(kConsumerWarps);
    ptx::fence_async_proxy();
  }
  if (warp < kPatchStages && threadIdx.x % kWarp < kRowBytes / kCell)
    store_cell(patch_at(shared, s, warp), threadIdx.x % kWarp, {0, 0, 0, 0});
  if (s.reading == Reading::kFolded && threadIdx.x < kMostFoldedTerms)
    shared.terms[threadIdx.x] = Term::of(geometry, threadIdx.x);
  __syncthreads();
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  if (warp < kConsumerWarps) {
    ptx::claim_registers<kConsumerRegisters>();
    consume(shared, target, flags, s, warp);
  } else {
    ptx::release_registers<kLoaderRegisters>();
    const int loader = warp - kConsumerWarps;
    if (loader == kPatchWarps) {
      load_weights(shared, &weights, scales, bias, s);
    } else if (s.reading == Reading::kFolded) {
      load_patches<Reading::kFolded>(shared, source, s, geometry, loader);
    } else if (kSplit || s.reading == Reading::kSingle) {
      load_patches<Reading::kSingle>(shared, source, s, geometry, loader);
    } else {
      load_patches<kSplit ? Reading::kSingle : Reading::kPaired>(shared, source, s, geometry,
                                                                 loader);
    }
  }
}
