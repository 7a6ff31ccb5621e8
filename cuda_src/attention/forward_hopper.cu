// O = softmax(scale Q K^T) V on Hopper's tensor cores.
#include "attention/forward_consumer.cuh"
#include "attention/forward_producer.cuh"
#include "ptx/grid.cuh"

constexpr int kThreads = (1 + LOADERWG + kConsumers) * kWarpgroup;
constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
constexpr int kProducerRegisters = PREGS;
constexpr int kConsumerRegisters = (kLaunchRegisters * (1 + LOADERWG + kConsumers) - kProducerRegisters - 24 * LOADERWG) / kConsumers / 8 * 8;

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_forward_hopper(const __grid_constant__ ptx::TensorMap q, const __grid_constant__ ptx::TensorMap k,
                   const __grid_constant__ ptx::TensorMap v, const KeyTile* split_tiles, const TileNote* split_notes,
                   const __grid_constant__ Shape shape, const __grid_constant__ Results results) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  if (threadIdx.x == 0) {
    ptx::tma_prefetch_map(&q);
    ptx::tma_prefetch_map(&k);
    ptx::tma_prefetch_map(&v);
    shared.landed.init(1);
    shared.split.init(kWarpgroup / kWarp);
    shared.freed.init(kConsumers * kWarpgroup / kWarp);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  // The shuffle tells the compiler that the role is the same across the warp.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    ptx::release_registers<LOADERWG ? 24 : kProducerRegisters>();
    produce(shared, shape, {&q, &k, &v, split_tiles, split_notes});
  } else if (LOADERWG && warpgroup == kConsumers + 1) {
    ptx::release_registers<kProducerRegisters>();
    ::split_tiles(shared, shape);
  } else {
    ptx::claim_registers<kConsumerRegisters>();
    if (TURNS && warpgroup == kConsumers) ptx::named_arrive(kTurnBarrier, 2 * kWarpgroup);
    Place cursor;
    Item item;
    for (int n = 0; item.find(shape, n); ++n) {
      Consumer(shared, shape, cursor, warpgroup - 1, item).run(item, results);
    }
    if (TURNS && warpgroup == 1) ptx::named_sync(kTurnBarrier, 2 * kWarpgroup);
  }
}
