// Attention on Hopper's tensor cores, for keys that fit one tile.
//
// The formula, the layouts and the consumers are those of forward.cu. With one tile there is
// nothing to pass through a ring, so a block is only its one or two consumers and takes one work
// tile. In float32 they split K and V themselves. That is small enough for several blocks to share
// a multiprocessor, where some compute while others wait for memory.
//
// Each block brings into L2 the inputs of the one that will take its place; otherwise blocks that
// start together would also wait together.
//
// Macros: as in forward.cu, within the assertions below. Bound by memory.
#include "attention/hopper/forward_mainloop.cuh"
#include "ptx/grid.cuh"

static_assert(!kPresplit && kQueryInRegisters && kHeadDim == kValueDim);
static_assert(kConsumers <= 2 && kStages == 2, "the stages are K and V");

constexpr int kThreads = kConsumers * kWarpgroup;
constexpr ptx::Reuse kReuse = ptx::Reuse::kUnlikely;

struct ShortParams {
  Params common;
  int resident;  // So many blocks run at once.
};

struct SharedStorage : Ring {
  StageBarriers<kConsumers> queries_full;
};

// The queries go last, so that they travel while K and V are split.
__device__ __forceinline__ void load(SharedStorage& shared, const Params& params,
                                     const Work& work) {
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    ptx::Mbarrier* full = shared.full.at({i});
    ptx::mbarrier_arrive_expect(full, sizeof(KeyTile));
    load_tile<kReuse>(shared.stages[i], i ? params.v : params.k, work.keys(params.shape, 0), full);
  }
#pragma unroll
  for (int i = 0; i < kConsumers; ++i) {
    ptx::Mbarrier* full = shared.queries_full.at({i});
    const bool wanted = work.first_row + i * kSlabRows < work.sequence.queries.count;
    ptx::mbarrier_arrive_expect(full, wanted * sizeof(OwnTile));
    if (wanted) load_tile<kReuse>(shared.own[i], params.q, work.queries(i * kSlabRows), full);
  }
}

// Prefetches one consumer's share of a work tile that may lie past the last.
__device__ __forceinline__ void prefetch(const Params& params, int index, int consumer) {
  if (Work work; !kRagged && work.find_at(params, index)) {
#pragma unroll
    for (int i = 0; i < kStages / kConsumers; ++i)
      prefetch_tile<KeyTile, kReuse>(consumer + i ? params.v : params.k,
                                     work.keys(params.shape, 0));
    prefetch_tile<OwnTile, kReuse>(params.q, work.queries(consumer * kSlabRows));
  }
}

template <class Storage>  // As a template, it does not compile the split for 16-bit tiles.
__device__ __forceinline__ void await_keys(Storage& shared, int consumer) {
#pragma unroll
  for (int i = 0; i < kStages / kConsumers; ++i) {
    const State state = {consumer + i};
    shared.full.wait(state);
    if constexpr (kSplit) {
      split_tile(shared.stages[state.stage], shared.metadata(state), shared.exchanges[state.stage],
                 kSplitBarrier + consumer);
      shared.split.arrive(state);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4 / kConsumers)
    attention_forward_short(const __grid_constant__ ShortParams all) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(ptx::dynamic_shared());
  const Params& params = all.common;
  ptx::wait_for_prior_grid();
  Work work;
  work.find_at(params, blockIdx.x);
  if (threadIdx.x == 0) {
    shared.full.init(1);
    shared.queries_full.init(1);
    ptx::fence_async_proxy();
    load(shared, params, work);
  } else if (threadIdx.x == kWarp) {
    ptx::tma_prefetch_map(&params.v);
    ptx::tma_prefetch_map(&params.q);
    ptx::tma_prefetch_map(&params.o);
    shared.split.init(kWarpgroup / kWarp);
    shared.empty.init(kThreads / kWarp);
  }
  __syncthreads();
  ptx::launch_dependents();

  // The shuffle tells the compiler that the index is the same across the warp.
  const int consumer = kConsumers > 1 ? __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0) : 0;
  await_keys(shared, consumer);
  shared.queries_full.wait({consumer});
  if (threadIdx.x % kWarpgroup == 0) prefetch(params, blockIdx.x + all.resident, consumer);
  __syncwarp();
  State state;
  Consumer(shared, params, state, consumer, work).run_short();
  wait_for_output();
}
