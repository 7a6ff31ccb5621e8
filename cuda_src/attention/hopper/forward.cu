// Attention on Hopper's tensor cores, in float32, float16 and bfloat16.
//
//   s = mask + cap(scale * Q K^T),   lse = log(sum(exp(s))),   O = dropout(exp(s - lse)) V
//
// Q, K, V and O are [batch, head, row, channel], with rows that start on 16-byte boundaries. TMA
// supplies zeros past the last row and channel, so any lengths will do.
//
// The kernel is persistent and warp-specialized, after FlashAttention 3. A work tile is 64 queries
// for each consumer, against all their keys or, under split-KV, a part of them. Tiles pass from
// role to role through a ring in shared memory:
//
//   producer   one warp      copies in Q, then K and V a tile at a time, with TMA
//   splitter   a warpgroup   float32 only: rewrites K and V in place as float16 pieces
//   consumers  2 to 4 more   S = Q K^T, the online softmax, O += P V, with wgmma
//
// Where many blocks read the same keys, those are split once, through scratch memory, and there is
// no splitter. The other three warps of the producer's warpgroup then do most of that work.
//
// In float32 each product is three, as mma/split.cuh explains. Where that lost something, or a
// value is not finite, a fallback flag hands those 64 queries to portable/forward.cu.
//
// Macros, beside those of config.cuh:
//   KEYS, STAGES        the rows of a tile, and the tiles of the ring
//   CONSUMERS           2 to 4
//   QUERY_IN_REGISTERS  or else in shared memory, where registers are short
//   PRESPLIT            split_kv.cu has done the splitter's work, once for all blocks
//   AHEAD_LOADS         unless 0, it may leave the later heads to split_ahead.cuh
//
// Memory bounds it up to about 128 keys. Past that, the tensor cores and the softmax compete for
// the register file's ports, so their costs partly add, and every instruction for a score counts.
#include "attention/hopper/forward_mainloop.cuh"
#include "attention/hopper/forward_producer.cuh"
#include "ptx/grid.cuh"

static_assert(kStages >= 3, "a consumer may hold two stages while it waits for a third");

constexpr int kAheadLoads = AHEAD_LOADS;

struct PersistentParams {
  Params common;
  SplitJob split_job;  // With AHEAD_LOADS.
};

struct SharedStorage : Ring {};

// The roles go by warpgroup. Registers move from the producer and the splitter to the consumers.
constexpr int kProducer = kConsumers, kSplitter = kConsumers + 1;
constexpr int kWarpgroups = kConsumers + 1 + kSplitsHere;
constexpr int kThreads = kWarpgroups * kWarpgroup;
constexpr int kAllRegisters = 65536 / kThreads / 8 * 8 * kWarpgroups;
constexpr bool kLeanProducer = !kMasked && !kRagged && kAheadLoads <= 2;
constexpr int kProducerRegisters = kLeanProducer ? 24 : kConsumers == 2 ? 40 : 32;
constexpr int kSplitterValues = kKeys * stored_dim(kHeadDim) / kWarpgroup;
constexpr int kSplitterRegisters = kSplitsHere ? kSplitterValues + 40 : 0;
constexpr int kConsumerRegisters =
    (kAllRegisters - kProducerRegisters - kSplitterRegisters) / kConsumers / 8 * 8;

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_forward_hopper(const __grid_constant__ PersistentParams all) {
  const Params& params = all.common;
  Ring& ring = *reinterpret_cast<SharedStorage*>(ptx::dynamic_shared());
  if (threadIdx.x == 0) {
    ring.full.init(1);
    ring.split.init(kWarpgroup / kWarp);
    ring.empty.init(kConsumers * kWarpgroup / kWarp);
    ptx::fence_async_proxy();
  } else if (threadIdx.x == kWarp) {
    prefetch(params);
  }
  __syncthreads();
  ptx::wait_for_prior_grid();
  ptx::launch_dependents();

  // The shuffle tells the compiler that the role is the same across the warp.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == kProducer) {
    ptx::release_registers<kProducerRegisters>();
    if (__all_sync(kAllLanes, threadIdx.x % kWarpgroup < kWarp)) {
      produce(ring, params, all.split_job);
    } else if constexpr (kAheadLoads > 0) {
      split_late_heads<kKeys, stored_dim(kHeadDim), kAheadLoads>(all.split_job, params.shape);
    }
  } else if (warpgroup == kSplitter) {
    if constexpr (kSplitsHere) {
      ptx::release_registers<kSplitterRegisters>();
      split_tiles(ring, params);
    }
  } else {
    ptx::claim_registers<kConsumerRegisters>();
    State state;
    Work work;
    // The increment gives the loop one end. Without that, ptxas takes it for divergent.
    for (int n = 0; work.find(params, n); ++n) Consumer(ring, params, state, warpgroup, work).run();
    wait_for_output();
  }
}
