// The loaders of apply_hopper.cu: patches of the source, and weights.
#pragma once

#include "conv/schedule.cuh"
#include "ptx/tma.cuh"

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
      const int column = min(item.first_column + i * kWarp + lane, s.columns - 1);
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
