// Patches that pass through the loaders' registers, for 16-bit sources of any shape.
//
// A lane reads all the channels of one pixel, or of a pair, so reads coalesce and the turn to
// channels-last is free. The consumers pick each tap's rows with ldmatrix, padding being a row of
// zeros.
#pragma once

#include "conv/schedule.cuh"

static_assert(!kSplit);

// The odd count of 16-byte cells in a pixel's row spreads consecutive rows over all banks.
constexpr int kCell = sizeof(uint4), kCells = kPanelBytes / kCell, kRowBytes = kPanelBytes + kCell;

// Row 0 holds the zeros. For paired stores a consumer's two rows are adjacent pixels and ldmatrix
// reads every other slot, so odd slots are then kept apart, and half the banks out of step.
__device__ __forceinline__ int row_offset(const Schedule& s, int slot) {
  constexpr int kSkewRows = 4;
  const int paired = s.writing == Writing::kPaired, odd = slot & paired;
  return (1 + (slot >> paired) + odd * (s.slots / 2 + kSkewRows)) * kRowBytes;
}

// Every thread calls this before the block's first barrier.
__device__ __forceinline__ void prepare_patches(Shared& shared, const Schedule& s) {
  if (threadIdx.x == 0) shared.patch_full.init(s.slots / (max(s.run, 1) * kWarp));
  if (threadIdx.x >= kPatchStages * kCells) return;
  reinterpret_cast<uint4*>(patch_at(shared, s, threadIdx.x / kCells))[threadIdx.x % kCells] = {};
}

// Stores the low or the high 16 bits of each value.
template <class Bits>
__device__ __forceinline__ void store_row(unsigned char* row, const Bits (&values)[kChunk],
                                          bool high) {
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    uint32_t x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      x[i] = __byte_perm(values[8 * cell + 2 * i], values[8 * cell + 2 * i + 1],
                         high ? 0x7632 : 0x5410);
    reinterpret_cast<uint4*>(row)[cell] = make_uint4(x[0], x[1], x[2], x[3]);
  }
}

template <class Bits>
__device__ __forceinline__ void read_channels(Bits (&values)[kChunk], const Word* start,
                                              const Planes& planes, int chunk) {
  const Bits* from = reinterpret_cast<const Bits*>(start);
  const int left = planes.count - chunk * kChunk;
  if (left >= kChunk) {
#pragma unroll
    for (int c = 0; c < kChunk; ++c) values[c] = planes_on(from, c, planes.size());
  } else {
#pragma unroll
    for (int c = 0; c < kChunk; ++c)
      values[c] = c < left ? planes_on(from, c, planes.size()) : Bits{};
  }
}

// The warps deal the units of successive patches among themselves.
template <int kRun>
__device__ __forceinline__ void turn_patches(Shared& shared, const Word* source, const Schedule& s,
                                             const Geometry& geometry, int warp) {
  constexpr int kEach = kRun == 2 ? 2 : 1, kUnit = kEach * kWarp;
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
            if constexpr (kRun == kFolded) {
              const Window window = Window::of(source, geometry, s.raster[pixel]);
              const Term* terms = folded_terms(shared, s) + chunk * kChunk;
#pragma unroll
              for (int c = 0; c < kChunk; ++c) values[c] = window[terms[c]];
            } else {
              read_channels(values, find_source(source, s, group, pixel, chunk), s.source, chunk);
            }
            shared.patch_free.wait_previous_lap(place);
            unsigned char* patch = patch_at(shared, s, place.stage);
            store_row(patch + row_offset(s, slot), values, false);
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

__device__ __forceinline__ void load_patches(Shared& shared, const Word* source, const Schedule& s,
                                             const Geometry& geometry, int warp) {
  if (s.run == 2) {
    turn_patches<2>(shared, source, s, geometry, warp);
  } else if (s.run == 1) {
    turn_patches<1>(shared, source, s, geometry, warp);
  } else {
    turn_patches<kFolded>(shared, source, s, geometry, warp);
  }
}

// A consumer's view of an item's patches. Lanes r and 16 + r name row r to ldmatrix.
struct PatchReader {
  const Schedule& s;
  int named;    // The tile's pixel.
  Pixel pixel;  // The same in the raster.
  int offset;

  __device__ __forceinline__ PatchReader(const Schedule& s, Item item, int warp)
      : s(s),
        named(tile_pixel(s, warp, threadIdx.x / 8 % 2, threadIdx.x % 8)),
        pixel(s.raster[item.first_pixel + named]) {}

  __device__ __forceinline__ void aim(const Tap& tap) {
    offset = tap.reaches(pixel) * row_offset(s, named + tap.slot) + threadIdx.x / 16 % 2 * kCell;
  }

  __device__ __forceinline__ void read(Fragments& fragments, const unsigned char* patch) const {
#pragma unroll
    for (int k = 0; k < kChunkSteps; ++k)
      ptx::load_matrices(fragments.pieces[0][k], patch + offset + 2 * k * kCell);
  }
};
