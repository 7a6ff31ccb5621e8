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
// Macros: ELEMENT; PATCHES (see schedule.cuh); COLUMNS; WEIGHT_STAGES; PATCH_STAGES.
#if PATCHES == 0
#include "conv/copied_patch.cuh"
#else
#include "conv/turned_patch.cuh"
#endif
#include "conv/store_tile.cuh"
#include "ptx/tma.cuh"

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

// A consumer's way through the patches: for each chunk, every tap of the item's phase.
struct Walk {
  Shared& shared;
  const Schedule& s;
  Cursor<kPatchStages>& ring;
  const Phase& phase;
  PatchReader reader;
  int tap = phase.first_tap;
  int opens = 1;

  __device__ __forceinline__ void fetch(Fragments& fragments) {
    reader.aim(s.taps[tap]);
    if (opens) shared.patch_full.wait(ring);
    reader.read(fragments, patch_at(shared, s, ring.stage));
  }

  // For when the last fetch has arrived.
  __device__ __forceinline__ void advance() {
    opens = s.taps[tap].closes;
    if (opens) shared.patch_free.arrive(ring.take());
    if (++tap == phase.end_tap) tap = phase.first_tap;
  }
};

// Issues one piece of the source times the weights from this row on.
__device__ __forceinline__ void multiply(float (&d)[kSpan / 2], const uint32_t (&a)[kChunkSteps][4],
                                         const Weights& weights, int row, bool accumulate) {
#pragma unroll
  for (int k = 0; k < kChunkSteps; ++k)
    ptx::wgmma<Piece, ptx::Major::K>(d, a[k], weights.operand(row, k * kWgmmaDepth * sizeof(Piece)),
                                     accumulate || k > 0);
}

#ifndef PP
#define PP 0
#endif
struct Turns {
  int own;
  __device__ __forceinline__ void take() const { ptx::named_sync(2 + own, 2 * kWarpgroup); }
  __device__ __forceinline__ void pass() const { ptx::named_arrive(2 + (own == kConsumerWarps / 4 - 1 ? 0 : own + 1), 2 * kWarpgroup); }
};

// float32: each step's three products start from zero, and are scaled as they join the sums.
__device__ __forceinline__ void add_split_steps(Sums& sums, Walk walk, int steps,
                                                Cursor<kWeightStages>& ring, Turns turns) {
  for (; steps > 0; --steps) {
    Fragments a;
    if (PP == 3) turns.take();
    walk.fetch(a);
    if (kPatches == Patches::kCopied) walk.advance();
    const auto place = ring.take();
    const Weights& weights = walk.shared.weights[place.stage];
    walk.shared.weights_full.wait(place);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      float d[kSpan / 2];
#pragma unroll
      for (auto& piece : a.pieces)
#pragma unroll
        for (auto& step : piece) ptx::pin_registers(step);
      if (PP == 3 && span == 0) turns.pass();
      if ((PP == 1 || PP == 2) && span == 0) turns.take();
      ptx::wgmma_fence();
      multiply(d, a.pieces[kPieces - 1], weights, span * kSpan, false);
      multiply(d, a.pieces[0], weights, kColumns + span * kSpan, true);
      multiply(d, a.pieces[0], weights, span * kSpan, true);
      ptx::wgmma_commit();
      if (kPatches != Patches::kCopied && span == 0) walk.advance();
      if ((PP == 1 && span == 0) || (PP == 2 && span == kSpans - 1)) turns.pass();
      ptx::wgmma_wait<0>();
      ptx::pin_registers(d);
      if (span == kSpans - 1) walk.shared.weights_free.arrive(place);
#pragma unroll
      for (int i = 0; i < kSpan / 2; ++i)
        sums.values[span][i] = fmaf(d[i], a.scales[i / 2 % 2], sums.values[span][i]);
      ptx::pin_registers(sums.values[span]);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) sums.largest_scale[h] = fmaxf(sums.largest_scale[h], a.scales[h]);
  }
}

// 16-bit types: one product a step, during which the next step's fragments are fetched.
__device__ __forceinline__ void add_plain_steps(Sums& sums, Walk walk, int steps,
                                                Cursor<kWeightStages>& ring) {
  const auto step = [&](Fragments& current, Fragments& next) {
    const auto place = ring.take();
    walk.shared.weights_full.wait(place);
#pragma unroll
    for (auto& registers : current.pieces[0]) ptx::pin_registers(registers);
    ptx::pin_registers(sums.values[0]);
    ptx::wgmma_fence();
    multiply(sums.values[0], current.pieces[0], walk.shared.weights[place.stage], 0, true);
    ptx::wgmma_commit();
    walk.advance();
    if (--steps > 0) walk.fetch(next);
    ptx::wgmma_wait<0>();
    ptx::pin_registers(sums.values[0]);
    walk.shared.weights_free.arrive(place);
    return steps > 0;
  };

  if (steps == 0) return;
  Fragments even, odd;
  walk.fetch(even);
  while (step(even, odd) && step(odd, even)) continue;
}

__device__ __forceinline__ void consume(Shared& shared, T* target, int* flags, const Schedule& s,
                                        int warp) {
  Cursor<kPatchStages> patch_ring;
  Cursor<kWeightStages> weight_ring;
  Cursor<kFinishStages> finish_ring;
  bool failed = false;
  const Turns turns{warp / 4};
  if (PP && turns.own == kConsumerWarps / 4 - 1) turns.pass();
  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, index);
    const Phase& phase = s.phases[item.phase];
    const Walk walk{shared, s, patch_ring, phase, PatchReader(s, item, warp)};
    const int steps = s.chunks * (phase.end_tap - phase.first_tap);
    Sums sums;
    if constexpr (kSplit) {
      add_split_steps(sums, walk, steps, weight_ring, turns);
    } else {
      add_plain_steps(sums, walk, steps, weight_ring);
    }
    const auto finish = finish_ring.take();
    shared.finish_full.wait(finish);
    failed |= store_tile(sums, shared.finish[finish.stage], target, s, item, warp);
    shared.finish_free.arrive(finish);
  }
  if (PP && turns.own == 0) turns.take();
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
    shared.patch_free.init(kConsumerWarps);
    shared.finish_full.init(1);
    shared.finish_free.init(kConsumerWarps);
    ptx::fence_async_proxy();
  }
  prepare_patches(shared, s, geometry);
  __syncthreads();
  ptx::release_next_grid();
  ptx::overlap_prior_grid();  // Only those who read what it writes wait for it.

  if (warp < kConsumerWarps) {
    ptx::claim_registers<kConsumerRegisters>();
    consume(shared, target, flags, s, warp);
  } else {
    ptx::release_registers<kLoaderRegisters>();
    const int loader = warp - kConsumerWarps;
    if (loader == kPatchWarps) {
      ptx::wait_for_prior_grid();
      load_weights(shared, &weights, scales, bias, s);
    } else {
      load_patches(shared, source, s, geometry, loader);
    }
  }
}
