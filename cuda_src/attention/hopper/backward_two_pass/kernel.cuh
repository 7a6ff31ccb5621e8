// Attention's gradients on Hopper's tensor cores, in two passes.
//
//   P = exp(s - lse),   delta = sum(dO * O),   dS = P * (dropout(dO V^T) - delta)
//   dQ = scale * (dS * cap') K,   dK = scale * (dS * cap')^T Q,   dV = dropout(P)^T dO
//
// dq.cu owns a tile of queries at a time, streams the keys that they see past them, and writes dQ
// and each query's terms. dkdv.cu follows: it owns a tile of keys, streams the queries of every
// head in their group, and writes dK and dV. Both recompute S and dP, which makes seven products of
// five. But every sum then has one owner and one order: the result is the same in every run, dS
// never leaves the registers, and no block waits for another. What the first pass learns of each
// row also makes the second more accurate.
//
// This file is the frame of both: a persistent, warp-specialized block. One producer warp fills a
// ring of stages with TMA. Two consumer warpgroups ping-pong on the tensor cores. Narrow float32
// heads leave registers for three, which need no schedule to keep each other's waits covered. For
// each slab one more warp stores the last work tile's gradients and loads the next one's own rows
// in their place.
//
// Tensors are [batch, head, row, channel], with strides that TMA accepts. In float32,
// backward_prepare.cu has split K and V. Key heads that fail their HeadCheck go to the portable
// kernels.
//
// Macros, beside those of config.cuh: CONSUMERS; STEP streamed rows in each of STAGES stages;
// OWN_STAGES; HELD pieces of the own rows in registers; SLICES of the channels; SPLITS_QUERIES;
// DMASK. The tensor cores and the work on each element bound its speed, or memory where heads have
// few rows.
#pragma once

#include "attention/hopper/backward_two_pass/mainloop.cuh"
#include "attention/hopper/backward_two_pass/producer.cuh"
#include "common/thread.cuh"
#include "ptx/grid.cuh"

constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kProducerRegisters = kMasked || kRagged || kSlices > 1 ? 40 : 24;
constexpr int kConsumerRegisters = (504 - kProducerRegisters) / kConsumers / 8 * 8;

// Calls consume(consumer, work) in each consumer for each of the block's work tiles.
template <class Consume>
__device__ __forceinline__ void run_block(const Params& params, Consume consume) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(ptx::dynamic_shared());
  constexpr int kWarps = kWarpgroup / kWarp;
  if (threadIdx.x == 0) {
    shared.full.init(1);
    shared.empty.init(kConsumers * kWarps);
    for (int slab = 0; slab < kSlabs; ++slab) {
      shared.own_full[slab].init(1);
      shared.own_written[slab].init(kSlices * kWarps);
    }
    ptx::fence_async_proxy();
  }
  __syncthreads();
  ptx::wait_for_prior_grid();
  ptx::launch_dependents();

  const int warp = warp_index();
  if (warp < kWarps) {
    ptx::release_registers<kProducerRegisters>();
    if (warp == 0) {
      stream_rows(shared, params);
    } else if (warp <= kSlabs) {
      exchange_own(shared, params, warp - 1);
    } else if (!kByKey && !kSplit && warp == kWarps - 1) {
      // In 16 bits there is no pre-pass to clear the checks, which only the next kernel raises.
      const int count = params.shape.batch * params.shape.kv_heads.value;
      for (int i = blockIdx.x * kWarp + threadIdx.x % kWarp; i < count; i += gridDim.x * kWarp)
        params.buffers.checks[i] = {};
    }
  } else {
    ptx::claim_registers<kConsumerRegisters>();
    Consumer consumer = {shared, params, {warp / kWarps - 1}};
    consumer.ping_pong.begin();
    for (Work work; work.advance(params);) {
      if (consumer.overhangs(work)) {
        consumer.sit_out(work);
      } else {
        consume(consumer, work);
      }
    }
    consumer.ping_pong.end();
  }
}
