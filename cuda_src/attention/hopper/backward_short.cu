// Attention's gradients on Hopper's tensor cores, for heads whose queries and keys each fit a tile.
//
//   P = softmax(s),   dS = P * (dP - sum(P * dP)),   dP = dropout(dO V^T)
//   dQ = scale * dS K,   dK = scale * dS^T Q,   dV = dropout(P)^T dO
//
// A block takes a whole head, with one or two warpgroups. Each has 64 queries, and with them whole
// rows of S and dP, so it needs neither O nor lse, and reads and writes every tensor once. It finds
// dQ, and leaves P and dS in shared memory. After a barrier it has 64 keys instead, and finds dK
// and dV.
//
// In float32, K and V have one scale each, and every row of Q, dO and dS has its own. The rows of P
// and dS that go to shared memory take on those scales, relative to the largest. Scales are kept as
// exponents, so no product of them can leave float32's range. A head where the split's floor could
// show fails its check, and goes to the portable kernels. In 16 bits nothing can fail.
//
// Where few blocks fit a multiprocessor, none covers another's start. Then a block is persistent,
// and each head's tiles arrive while the gradients of the one before are stored.
//
// Macros: those of config.cuh, with no soft cap; CONSUMERS; BLOCKS, how many should share a
// multiprocessor; PERSISTENT; DMASK. Memory and the latency of one head's steps bound its speed.
#include "attention/hopper/backward_short_consumer.cuh"
#include "ptx/grid.cuh"

constexpr bool kPersistent = PERSISTENT;
constexpr ptx::Reuse kReuse = ptx::Reuse::kUnlikely;

// Brings a head's inputs into L2.
__device__ __forceinline__ void prefetch(const Params& params, Head head) {
  const ptx::TensorMap* maps[] = {&params.k, &params.v, &params.q, &params.d_o};
#pragma unroll
  for (const ptx::TensorMap* map : maps)
    prefetch_tile<Input, kReuse>(*map, {0, head.index, head.entry});
}

// Starts the loads of the tiles that the product for dK frees.
__device__ __forceinline__ void load_kvq(SharedStorage& shared, const Params& params, Head head) {
  const Sequence sequence = Sequence::of<kRagged>(params.shape, head.entry);
  const Corner keys = Corner::of(sequence.keys, head, 0);
  ptx::mbarrier_arrive_expect(&shared.keys_full, 2 * sizeof(Input));
  load_tile<kReuse>(shared.keys_and_values[0], params.k, keys, &shared.keys_full);
  load_tile<kReuse>(shared.keys_and_values[1], params.v, keys, &shared.keys_full);
  ptx::mbarrier_arrive_expect(&shared.q_full, sizeof(Input));
  load_tile<kReuse>(shared.q, params.q, Corner::of(sequence.queries, head, 0), &shared.q_full);
}

__device__ __forceinline__ void load_do(SharedStorage& shared, const Params& params, Head head) {
  const Corner at = Corner::of(Sequence::of<kRagged>(params.shape, head.entry).queries, head, 0);
  ptx::mbarrier_arrive_expect(&shared.do_full, sizeof(Input));
  load_tile<kReuse>(shared.d_o, params.d_o, at, &shared.do_full);
}

template <class Storage>  // As a template, it is not compiled for 16-bit tiles.
__device__ __forceinline__ void split_keys_and_values(Storage& shared) {
  const int consumer = kConsumers > 1 ? warp_index() / 4 : 0;
#pragma unroll
  for (int i = 0; i < 2 / kConsumers; ++i)
    split_tile(shared.keys_and_values[consumer + i], shared.metadata[consumer + i],
               shared.exchanges[consumer + i], 1 + consumer);
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    attention_backward_short(const __grid_constant__ Params params) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(ptx::dynamic_shared());
  const Shape& shape = params.shape;
  const auto head_of = [&](int number) { return Head{number / shape.heads, number % shape.heads}; };
  const auto in_one_thread = [](auto action) {
    if (threadIdx.x == 0) action();
    __syncwarp();
  };
  ptx::wait_for_prior_grid();
  ptx::launch_dependents();
  in_one_thread([&] {
    ptx::mbarrier_init(&shared.keys_full, 1);
    ptx::mbarrier_init(&shared.q_full, 1);
    ptx::mbarrier_init(&shared.do_full, 1);
    ptx::fence_async_proxy();
    load_kvq(shared, params, head_of(blockIdx.x));
    load_do(shared, params, head_of(blockIdx.x));
  });
  __syncthreads();

  const int heads = shape.batch * shape.heads.value;
#pragma unroll 1
  for (int number = blockIdx.x, phase = 0;; number += gridDim.x, phase ^= 1) {
    const Head head = head_of(number);
    const int ahead = number + params.resident, next = number + gridDim.x;
    ptx::mbarrier_wait(&shared.keys_full, phase);
    if (ahead < heads) in_one_thread([&] { prefetch(params, head_of(ahead)); });
    if constexpr (kSplit) split_keys_and_values(shared);

    const Sequence sequence = Sequence::of<kRagged>(shape, head.entry);
    const bool failed = Consumer(shared, params, head, sequence, phase).run([&] {
      if (!kPersistent || next >= heads) return;
      __syncthreads();
      in_one_thread([&] { load_kvq(shared, params, head_of(next)); });
    });
    if constexpr (kSplit || kPersistent) {
      const int raised = __syncthreads_or(failed);
      if (kSplit && threadIdx.x == 0) params.checks[number] = {.raised = raised};
    }
    if (!kPersistent || next >= heads) return;
    in_one_thread([&] { load_do(shared, params, head_of(next)); });
  }
}
