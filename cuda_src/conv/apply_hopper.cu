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
#include "conv/hopper.cuh"
#include "ptx/compare.cuh"
#include "ptx/tma.cuh"

constexpr int kTilePixels = 2 * kWgmmaRows, kColumns = COLUMNS;
constexpr int kWeightStages = WEIGHT_STAGES, kPatchStages = kSplit ? 2 : 4, kFinishStages = 2;
constexpr int kPatchWarps = 7;
constexpr int kMostTaps = 64, kMostPhases = 16, kMostFoldedTerms = 256;

// A pixel's row holds its pieces and then its scale. The odd count of 16-byte cells spreads
// consecutive rows over all banks.
constexpr int kCell = sizeof(uint4), kCells = kPanelBytes / kCell;
constexpr int kScaleByte = kPieces * kPanelBytes, kRowBytes = kScaleByte + kCell;

// float32 takes a tile's columns a span at a time, to leave registers for each chunk's own sum.
constexpr int kWidestSpan = kSplit ? 64 : 128;
constexpr int kSpan = kColumns < kWidestSpan ? kColumns : kWidestSpan, kSpans = kColumns / kSpan;

struct Tap {
  int index;                     // In the packed weights.
  int slot;                      // Where the tile's first pixel reads the patch.
  int top, height, left, width;  // The raster's pixels for which it lies inside the source.
  int closes;                    // Whether it is the last of its group.
};

struct Group {
  int y, x;   // The phase of the source.
  int start;  // Of the patch, from the tile's first pixel.
  int slots;
};

struct Phase {
  int y, x;  // Of the target.
  int first_group, end_group;
  int first_tap, end_tap;
};

// Raster pixel (y, x) of a phase is at (y * step_y + phase.y, x * step_x + phase.x).
struct Planes {
  int count, height, width, step_y, step_x;
};

enum class Reading : int { kSingle, kPaired, kFolded };

struct Schedule {
  Raster raster;
  Planes source, target;
  Divisor phase_count, column_tiles;
  int items, chunks;
  int slots;  // In a patch: a whole number of units, each of which one warp fills.
  Reading reading;
  int paired_stores;  // 1 if pixels 2i and 2i + 1 are adjacent and aligned in the target.
  Phase phases[kMostPhases];
  Group groups[kMostTaps];
  Tap taps[kMostTaps + 1];
};

struct Item {
  int first_pixel, first_column, phase;
};

// Phases differ in cost, so their order turns from tile to tile and each block meets them all.
__device__ __forceinline__ Item find_item(const Schedule& s, int index) {
  int turned = peel(index, s.phase_count);
  turned += index;
  const int column_tile = peel(index, s.column_tiles);
  return {index * kTilePixels, column_tile * kColumns, peel(turned, s.phase_count)};
}

struct Finish {
  float scale, bias;
};

struct Shared {
  Tile<kPieces * kColumns, kPanelBytes> weights[kWeightStages];
  Finish finish[kFinishStages][kColumns];
  Term terms[kMostFoldedTerms];
  Signal<kWeightStages> weights_full, weights_free;
  Signal<kPatchStages> patch_full, patch_free;
  Signal<kFinishStages> finish_full, finish_free;
  int votes[kConsumerWarps];
};
static_assert(sizeof(Shared) <= sizeof(Shared::weights) + 7 * 1024, "the plan reserves this much");

// The patches follow Shared, and each opens with a row of zeros.
constexpr int kSkewRows = 4;

__device__ __forceinline__ unsigned char* patch_at(Shared& shared, const Schedule& s, int stage) {
  return reinterpret_cast<unsigned char*>(&shared + 1) +
         stage * (1 + s.slots + kSkewRows) * kRowBytes;
}

// For paired stores a consumer's two rows are adjacent pixels and ldmatrix reads every other slot.
// So odd slots are then kept apart from even ones, and half the banks out of step.
__device__ __forceinline__ int row_offset(const Schedule& s, int slot) {
  const int odd = slot & s.paired_stores;
  return (1 + (slot >> s.paired_stores) + odd * (s.slots / 2 + kSkewRows)) * kRowBytes;
}

__device__ __forceinline__ void store_cell(unsigned char* row, int cell, const uint32_t (&x)[4]) {
  reinterpret_cast<uint4*>(row)[cell] = make_uint4(x[0], x[1], x[2], x[3]);
}

__device__ __forceinline__ void store_row(unsigned char* row, const float (&values)[kChunk]) {
  float largest[4] = {};
#pragma unroll
  for (int c = 0; c < kChunk; ++c) largest[c % 4] = fmaxf(largest[c % 4], fabsf(values[c]));
  const SplitScale scale =
      split_scale(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
  *reinterpret_cast<float*>(row + kScaleByte) = scale.down;
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    uint32_t hi[4], lo[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      split(values[8 * cell + 2 * i] * scale.up, values[8 * cell + 2 * i + 1] * scale.up, hi[i],
            lo[i]);
    store_cell(row, cell, hi);
    store_cell(row, kCells + cell, lo);
    __syncwarp();  // Keeps the compiler from interleaving the cells, which spills.
  }
}

// Stores the low or the high 16 bits of each value.
template <class Bits>
__device__ __forceinline__ void store_row(unsigned char* row, const Bits (&values)[kChunk],
                                          bool high = false) {
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = __byte_perm(values[8 * cell + 2 * i], values[8 * cell + 2 * i + 1],
                             high ? 0x7632 : 0x5410);
    store_cell(row, cell, words);
  }
}

// Reads one chunk of a pixel, or of a pair. No tap picks a slot outside the source, so those may
// hold any real pixel.
template <class Bits>
__device__ __forceinline__ void read_channels(Bits (&values)[kChunk], const Word* source,
                                              const Schedule& s, const Group& group, int index,
                                              int chunk) {
  constexpr int kEach = sizeof(Bits) / sizeof(Word);
  const Planes& planes = s.source;
  const Pixel pixel = s.raster[min(max(index, 0), s.raster.pixels - kEach)];
  const int y = min(pixel.y * planes.step_y + group.y, planes.height - 1);
  const int x = min(pixel.x * planes.step_x + group.x, planes.width - 1);
  const int plane = planes.height * planes.width, left = planes.count - chunk * kChunk;
  const Bits* from =
      reinterpret_cast<const Bits*>(source + int64_t(pixel.image) * (planes.count * plane) +
                                    (chunk * kChunk * plane + y * planes.width + x));
  if (left >= kChunk) {
#pragma unroll
    for (int c = 0; c < kChunk; ++c) values[c] = planes_on(from, c, plane);
  } else {
#pragma unroll
    for (int c = 0; c < kChunk; ++c) values[c] = c < left ? planes_on(from, c, plane) : Bits{};
  }
}

// The warps deal the units of successive patches among themselves.
template <Reading kReading>
__device__ __forceinline__ void load_patches(Shared& shared, const Word* source, const Schedule& s,
                                             const Geometry& geometry, int warp) {
  constexpr int kEach = kReading == Reading::kPaired ? 2 : 1, kUnit = kEach * kWarp;
  static_assert(kPatchWarps * kUnit <= kPatchStages * kTilePixels, "a warp must not skip a lap");
  Cursor<kPatchStages> ring;
  int unit = warp * kUnit;
  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, index);
    const Phase& phase = s.phases[item.phase];
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      for (int g = phase.first_group; g < phase.end_group; ++g, unit -= s.slots) {
        const Group& group = s.groups[g];
        const auto place = ring.take();
        for (; unit < s.slots; unit += kPatchWarps * kUnit) {
          if (unit < group.slots) {
            const int slot = unit + threadIdx.x % kWarp * kEach;
            const int pixel = item.first_pixel + group.start + slot;
            std::conditional_t<kEach == 2, uint32_t, Word> values[kChunk];
            if constexpr (kReading == Reading::kFolded) {
              const Window window = Window::of(source, geometry, s.raster[pixel]);
#pragma unroll
              for (int c = 0; c < kChunk; ++c) values[c] = window[shared.terms[chunk * kChunk + c]];
            } else {
              read_channels(values, source, s, group, pixel, chunk);
            }
            shared.patch_free.wait_previous_lap(place);
            unsigned char* patch = patch_at(shared, s, place.stage);
            store_row(patch + row_offset(s, slot), values);
            if constexpr (kEach == 2) store_row(patch + row_offset(s, slot + 1), values, true);
          } else {
            shared.patch_free.wait_previous_lap(place);
          }
          shared.patch_full.arrive(place);
        }
      }
    }
  }
}

__device__ __forceinline__ void load_weights(Shared& shared, const ptx::TensorMap* weights,
                                             const float* scales, const T* bias,
                                             const Schedule& s) {
  const int lane = threadIdx.x % kWarp;
  Cursor<kWeightStages> ring;
  Cursor<kFinishStages> finish_ring;
  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, index);
    const Phase& phase = s.phases[item.phase];
    Finish finish[kColumns / kWarp];
#pragma unroll
    for (int i = 0; i < kColumns / kWarp; ++i) {
      const int column = min(item.first_column + i * kWarp + lane, s.target.count - 1);
      finish[i] = {kSplit ? scales[column] : 1.0f, bias ? widen(bias[column]) : 0.0f};
    }

    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      for (int t = phase.first_tap; t < phase.end_tap; ++t) {
        const auto place = ring.take();
        if (lane > 0) continue;
        shared.weights_free.wait_previous_lap(place);
        ptx::mbarrier_arrive_expect(shared.weights_full.at(place), sizeof(shared.weights[0]));
        ptx::tma_load(&shared.weights[place.stage], weights, shared.weights_full.at(place),
                      chunk * kChunk, item.first_column, 0, s.taps[t].index);
      }
    }
    __syncwarp();

    const auto place = finish_ring.take();
    shared.finish_free.wait_previous_lap(place);
#pragma unroll
    for (int i = 0; i < kColumns / kWarp; ++i)
      shared.finish[place.stage][i * kWarp + lane] = finish[i];
    shared.finish_full.arrive(place);
  }
}

// A warp's 16 pixels by the tile's columns, as wgmma lays them out.
struct Sums {
  float values[kSpans][kSpan / 2] = {};
  float largest_scale[2] = {};

  // The sum in row 8h + lane / 4 and column 8j + 2(lane % 4) + e.
  __device__ __forceinline__ float at(int h, int j, int e) const {
    return values[j / (kSpan / 8)][j % (kSpan / 8) * 4 + 2 * h + e];
  }
};

// One tap and chunk of a warp's pixels.
struct Fragments {
  uint32_t pieces[kPieces][kChunkSteps][4];
  float scales[2];

  // Lanes r and 16 + r name row r.
  __device__ __forceinline__ void load(const unsigned char* row) {
    const int lane = threadIdx.x % kWarp;
    const unsigned char* own = row + lane / 16 * kCell;
#pragma unroll
    for (int cell = 0; cell < kPieces * kCells; cell += 2)
      ptx::load_matrices(pieces[cell / kCells][cell % kCells / 2], own + cell * kCell);
    if constexpr (kSplit) {
      const float scale = *reinterpret_cast<const float*>(row + kScaleByte);
#pragma unroll
      for (int h = 0; h < 2; ++h) scales[h] = __shfl_sync(kAllLanes, scale, 8 * h + lane / 4);
    }
  }

  // `meanwhile` runs while the tensor cores work.
  template <class Weights, class Meanwhile>
  __device__ __forceinline__ void multiply(Sums& sums, const Weights& weights,
                                           Meanwhile&& meanwhile) {
    const auto issue = [&](float (&d)[kSpan / 2], int piece, int weight_row, bool accumulate) {
#pragma unroll
      for (int k = 0; k < kChunkSteps; ++k)
        ptx::wgmma<Piece, ptx::Major::K>(
            d, pieces[piece][k], weights.operand(weight_row, k * kWgmmaDepth * sizeof(Piece)),
            accumulate || k > 0);
    };
    if constexpr (kSplit) {
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        float own[kSpan / 2];
        ptx::wgmma_fence();
        issue(own, kPieces - 1, span * kSpan, false);
        issue(own, 0, kColumns + span * kSpan, true);
        issue(own, 0, span * kSpan, true);
        ptx::wgmma_commit();
        if (span == 0) meanwhile();
        ptx::wgmma_wait<0>();
        ptx::pin_registers(own);
#pragma unroll
        for (int i = 0; i < kSpan / 2; ++i)
          sums.values[span][i] = fmaf(own[i], scales[i / 2 % 2], sums.values[span][i]);
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) sums.largest_scale[h] = fmaxf(sums.largest_scale[h], scales[h]);
    } else {
      for (auto& d : sums.values) ptx::pin_registers(d);
      ptx::wgmma_fence();
#pragma unroll
      for (int span = 0; span < kSpans; ++span) issue(sums.values[span], 0, span * kSpan, true);
      ptx::wgmma_commit();
      meanwhile();
      ptx::wgmma_wait<0>();
      for (auto& d : sums.values) ptx::pin_registers(d);
    }
  }
};

// The tile's pixel in row 8h + r of a warp's sums.
__device__ __forceinline__ int tile_pixel(const Schedule& s, int warp, int h, int r) {
  return 16 * warp + (s.paired_stores ? 2 * r + h : 8 * h + r);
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
    to[h] = target + (int64_t(pixel.image) * planes.count + item.first_column + own) * plane +
            (y * planes.width + x);
    columns[h] = real ? planes.count - item.first_column - own : 0;
    if constexpr (kSplit) {
      float largest = 0.0f;
#pragma unroll
      for (int c = 0; c < kColumns / 4; ++c)
        largest = ptx::max_or_nan(largest, fabsf(sums.at(h, c / 2, c % 2)));
      RowCheck check;
      check.add(largest, sums.largest_scale[h], 1.0f);
      failed |= check.failed() && real;
    }
  }

  const auto store_columns = [&](auto&& store) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const auto pair = Vector<float>::load(&finish[8 * j + own].scale);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float values[2] = {fmaf(sums.at(0, j, e), pair[2 * e], pair[2 * e + 1]),
                                 fmaf(sums.at(1, j, e), pair[2 * e], pair[2 * e + 1])};
        store(8 * j + e, values);
      }
    }
  };
  if (s.paired_stores) {
    store_columns([&](int column, const float (&values)[2]) {
      if (column < columns[0]) Vector<T, 2>::of(values).store(&planes_on(to[0], column, plane));
    });
  } else {
    store_columns([&](int column, const float (&values)[2]) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        if (column < columns[h]) planes_on(to[h], column, plane) = narrow<T>(values[h]);
    });
  }
  return failed;
}

__device__ __forceinline__ void consume(Shared& shared, T* target, int* flags, const Schedule& s,
                                        int warp) {
  const int lane = threadIdx.x % kWarp, named = tile_pixel(s, warp, lane / 8 % 2, lane % 8);
  Cursor<kPatchStages> patch_ring;
  Cursor<kWeightStages> weight_ring;
  Cursor<kFinishStages> finish_ring;
  bool failed = false;
  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, index);
    const Phase& phase = s.phases[item.phase];
    const Pixel pixel = s.raster[item.first_pixel + named];
    const auto find_row = [&](const Tap& tap) -> uint32_t {
      const bool inside =
          within(pixel.y - tap.top, tap.height) & within(pixel.x - tap.left, tap.width);
      return inside * row_offset(s, named + tap.slot);
    };

    Sums sums;
    int tap = phase.first_tap;
    uint32_t row[1] = {find_row(s.taps[tap])};
    bool opens = true;
    for (int steps = s.chunks * (phase.end_tap - phase.first_tap); steps > 0; --steps) {
      if (opens) shared.patch_full.wait(patch_ring);
      Fragments fragments;
      fragments.load(patch_at(shared, s, patch_ring.stage) + row[0]);
      const auto weights = weight_ring.take();
      shared.weights_full.wait(weights);
      fragments.multiply(sums, shared.weights[weights.stage], [&] {
        opens = s.taps[tap].closes;
        if (opens) shared.patch_free.arrive(patch_ring.take());
        if (++tap == phase.end_tap) tap = phase.first_tap;
        row[0] = find_row(s.taps[tap]);
        ptx::pin_registers(row);
      });
      shared.weights_free.arrive(weights);
    }
    const auto finish = finish_ring.take();
    shared.finish_full.wait(finish);
    failed |= store_tile(sums, shared.finish[finish.stage], target, s, item, warp);
    shared.finish_free.arrive(finish);
  }
  if constexpr (kSplit) publish_flag(failed, shared.votes, flags);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    conv_apply_hopper(const __grid_constant__ ptx::TensorMap weights, const Word* source,
                      const float* scales, const T* bias, T* target, int* flags,
                      const __grid_constant__ Geometry geometry,
                      const __grid_constant__ Schedule s) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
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
