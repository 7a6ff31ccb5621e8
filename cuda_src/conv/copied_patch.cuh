// Patches that cp.async brings as they lie in the source, for float32 and for 16-bit 1x1 layers.
//
// The consumers gather each tap's values with plain loads. They split float32 in their registers,
// with a scale for each pixel and chunk, so the pieces never pass through shared memory, whose
// bandwidth wgmma needs. While one warpgroup splits, the other two keep the tensor cores busy.
#pragma once

#include "common/reduce.cuh"
#include "conv/schedule.cuh"
#include "ptx/copy.cuh"

// A patch is a run of panels, each 128 bytes of pixels by 64 channels. The four lanes of a
// consumer's row take channels 2t and 2t + 1 of every eight, which the XOR puts in different banks.
__device__ __forceinline__ unsigned patch_offset(unsigned slot, unsigned channel) {
  const unsigned byte = slot * sizeof(T);
  return byte / kPanelBytes * (kChunk * kPanelBytes) + channel * kPanelBytes +
         (byte % kPanelBytes ^ channel / 2 % 4 * 32);
}

// Every thread calls this before the block's first barrier.
__device__ __forceinline__ void prepare_patches(Shared& shared, const Schedule&) {
  if (threadIdx.x == 0) shared.patch_full.init(kPatchWarps * kWarp);
}

// Copies kBytes from each of the chunk's channels `first`, `first` + kStep, ..., of which those
// from `count` on do not exist.
template <int kBytes, int kStep>
__device__ __forceinline__ void copy_channels(unsigned char* patch, int slot, const Word* start,
                                              int plane, int first, int count) {
  constexpr int kWays = 8 / kStep;
  const Word* from = start + first * plane;
#pragma unroll 2
  for (int c = 0; c < kChunk; c += 8, patch += 8 * kPanelBytes, from += 8 * plane) {
#pragma unroll
    for (int i = 0; i < kWays; ++i)
      ptx::copy_async<kBytes>(patch + patch_offset(slot, first + i * kStep),
                              &planes_on(from, i * kStep, plane), i * kStep < count - first - c);
  }
}

__device__ __forceinline__ void copy_terms(unsigned char* patch, int slot, Window window,
                                           const Term* terms) {
#pragma unroll 1
  for (int first = 0; first < kChunk; first += 8) {
    Term own[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) own[c] = terms[first + c];
#pragma unroll
    for (int c = 0; c < 8; ++c)
      ptx::copy_async<4>(patch + patch_offset(slot, c) + first * kPanelBytes, window.at(own[c]),
                         window.has(own[c]));
  }
}

// The warps take a patch's units of pixels in turn. kLanes adjacent lanes share a channel.
template <int kRun>
__device__ __forceinline__ void copy_patches(Shared& shared, const Word* source, const Schedule& s,
                                             const Geometry& geometry, int warp) {
  constexpr int kEach = kRun == kFolded ? 1 : kRun;
  constexpr int kUnit = kEach == 1 ? kWarp : 2 * kWarp, kLanes = kUnit / kEach;
  const int first_slot = warp * kUnit + threadIdx.x % kLanes * kEach;
  Cursor<kPatchStages> ring;
  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, index);
    const Phase& phase = s.phases[item.phase];
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      for (int g = phase.first_group; g < phase.end_group; ++g) {
        const Group& group = s.groups[g];
        const auto place = ring.take();
        unsigned char* patch = patch_at(shared, s, place.stage);
        shared.patch_free.wait_previous_lap(place);
#pragma unroll 1
        for (int slot = first_slot; slot < group.slots; slot += kPatchWarps * kUnit) {
          const int pixel = item.first_pixel + group.start + slot;
          if constexpr (kRun == kFolded) {
            copy_terms(patch, slot, Window::of(source, geometry, s.raster[pixel]),
                       folded_terms(shared, s) + chunk * kChunk);
          } else {
            copy_channels<kRun * sizeof(T), kWarp / kLanes>(
                patch, slot, find_source(source, s, group, pixel, chunk), s.source.size(),
                threadIdx.x % kWarp / kLanes, s.source.count - chunk * kChunk);
          }
        }
        ptx::copy_arrive(shared.patch_full.at(place));
      }
    }
  }
}

__device__ __forceinline__ void load_patches(Shared& shared, const Word* source, const Schedule& s,
                                             const Geometry& geometry, int warp) {
  if (s.run == 4) {
    copy_patches<4>(shared, source, s, geometry, warp);
  } else if (!kSplit || s.run == 1) {
    copy_patches<kSplit ? 1 : 8>(shared, source, s, geometry, warp);
  } else {
    copy_patches<kSplit ? kFolded : 8>(shared, source, s, geometry, warp);
  }
}

// A consumer's view of an item's patches. Paired rows come only with a single tap that is always
// inside, and 16-bit rows are always paired.
struct PatchReader {
  static constexpr int kValues = kChunk / 4;  // Of each row, in a thread.

  const Schedule& s;
  int first;        // The tile's pixel in this thread's first row.
  Pixel pixels[2];  // Both rows in the raster.
  const Tap* tap;

  __device__ __forceinline__ PatchReader(const Schedule& s, Item item, int warp)
      : s(s),
        first(tile_pixel(s, warp, 0, threadIdx.x % kWarp / 4)),
        pixels{s.raster[item.first_pixel + first], s.raster[item.first_pixel + first + 8]} {}

  __device__ __forceinline__ void aim(const Tap& next) { tap = &next; }

  // Values 2i and 2i + 1 of row h make pieces[][i / 2][i % 2 * 2 + h].
  template <class Value>
  __device__ __forceinline__ void load(Value (&values)[kValues], const unsigned char* patch,
                                       int slot) const {
    const unsigned char* own = patch + patch_offset(slot, threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      values[i] = *reinterpret_cast<const Value*>(own + (i / 2 * 8 + i % 2) * kPanelBytes);
  }

  __device__ __forceinline__ void read(Fragments& fragments, const unsigned char* patch) const {
    if constexpr (kSplit) {
      float values[2][kValues];
      bool inside[2] = {true, true};
      if (s.writing == Writing::kPaired) {
        float2 pairs[kValues];
        load(pairs, patch, first);
#pragma unroll
        for (int i = 0; i < kValues; ++i) values[0][i] = pairs[i].x, values[1][i] = pairs[i].y;
      } else {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          load(values[h], patch, first + 8 * h + tap->slot);
          inside[h] = tap->reaches(pixels[h]);
        }
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) split_row(fragments, h, values[h], inside[h]);
    } else {
      uint32_t pairs[kValues];
      load(pairs, patch, first);
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        fragments.pieces[0][i / 4][i % 4] =
            __byte_perm(pairs[i / 2 * 2], pairs[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410);
    }
  }

  // A row in the padding holds some other pixel, and gets a scale of zero. If that pixel is not
  // finite, the sums become NaN and call the fallback.
  static __device__ __forceinline__ void split_row(Fragments& fragments, int h,
                                                   const float (&values)[kValues], bool inside) {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) largest[i % 2] = fmaxf(largest[i % 2], fabsf(values[i]));
    const SplitScale scale = split_scale(lanes_max<4>(fmaxf(largest[0], largest[1])));
    fragments.scales[h] = inside ? scale.down : 0.0f;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i)
      split(values[2 * i] * scale.up, values[2 * i + 1] * scale.up,
            fragments.pieces[0][i / 2][i % 2 * 2 + h],
            fragments.pieces[kPieces - 1][i / 2][i % 2 * 2 + h]);
  }
};
