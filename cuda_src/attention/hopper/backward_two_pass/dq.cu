// The pass by query of kernel.cuh: dQ, and the terms for the pass by key.
//
// Unless they are prepared, it finds each query's first terms itself, from a slab of O that leads
// its stream. In float32 it then also splits Q and dO where they lie, and stores a copy.
constexpr bool kByKey = false;

#include "attention/hopper/backward_two_pass/half_row.cuh"
#include "attention/hopper/backward_two_pass/kernel.cuh"

static_assert(SPLITS_QUERIES == (kSplit && !kPrepared));

using DqProduct = GradientProduct<kHeadDim>;

struct Pass : DqRows<kStep, DqProduct::kColumns> {
  using DqRows::DqRows;
  static constexpr int kProducts = DqProduct::kParts;
  static constexpr int kSums = DqProduct::kColumns / 2;

  __device__ __forceinline__ void issue(int product, Part& part, const Stage& stage, int slice) {
    DqProduct::issue(dq, product, part, stage.scored, slice);
    if constexpr (kSplit) {
#pragma unroll
      for (int step = 0; step < kStep / kMmaK; ++step) {
        const uint64_t keys =
            DqProduct::operand(stage.scored, kHi, step, slice, product * kPartColumns);
        ptx::wgmma<__half, Major::MN>(mean_part(product), mean_key.weights.pieces[kHi][step], keys,
                                      true);
      }
    }
  }

  __device__ __forceinline__ void fold(int product, Part& part) {
    DqProduct::fold(dq, product, part);
    if constexpr (kSplit) ptx::pin_registers(mean_part(product));
  }

  __device__ __forceinline__ Part& mean_part(int product) {
    return part_of<kPartColumns / 2>(mean_key.sums, product);
  }
};

// Returns the stage that holds this consumer's rows of O.
__device__ __forceinline__ State await_output(Consumer& consumer) {
  State own;
#pragma unroll
  for (int i = 0; i < kOutputStages; ++i) {
    const State state = consumer.state.next();
    consumer.shared.full.wait(state);
    if (kOutputStages == 1 || i == consumer.slab()) {
      own = state;
    } else {
      consumer.shared.empty.arrive(state);
    }
  }
  return own;
}

#if SPLITS_QUERIES

// Scales each row of dO into [1, 2), finds its delta and weight, and splits Q and dO.
__device__ __forceinline__ void find_deltas(Consumer& consumer, Pass& pass, OwnOperand<kValueDim>&,
                                            State output) {
  using Row = HalfRow<sizeof(OutputTile) / kSlabRows>;
  SharedStorage& shared = consumer.shared;
  Own& own = consumer.own();
  const int slab = consumer.slab();
  const float q_largest = Row(own.scored).largest();
  {
    Row d_o(own.weighted);
    const SplitScale level = level_scale(d_o.largest());
    d_o.multiply(level.scale);
    d_o.store(own.weighted);
    const float delta = d_o.dot(Row(shared.output(output, slab)));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int lane = FragmentLayout::hoisted().row(r) % kFragmentRows;
      pass.terms.deltas[r] = __shfl_sync(kAllLanes, delta, lane);
      pass.terms.weights[r] = __shfl_sync(kAllLanes, level.descale, lane);
    }
  }
  // The barrier in this split also stands between the stores above and the next split's loads, and
  // its fence lets the producer overwrite O.
  ScaleMetadata(&metadata)[2] = shared.metadata[slab];
  split_tile(own.scored, metadata[0], shared.exchanges[slab][0], kSlabBarrier + slab);
  shared.empty.arrive(output);
  split_tile(own.weighted, metadata[1], shared.exchanges[slab][1], kSlabBarrier + slab);
  consumer.sync_slab();
  pass.scales = SlabScales::of(metadata[0], metadata[1]);
  pass.scales.underflow |= q_largest > 0 && q_largest < metadata[0].largest * kSplitRange;
  if (threadIdx.x % kWarpgroup == 0) {
    const Corner at = Corner::in_scratch(pass.scratch_row());
    store_tile<stored_dim(kHeadDim)>(consumer.params.split_q, at, own.scored);
    store_tile<stored_dim(kValueDim)>(consumer.params.split_do, at, own.weighted);
    ptx::tma_store_commit();
  }
  __syncwarp();
}

#else

// In 16 bits, delta is the diagonal of dO O^T. That product costs a third of a step, and less than
// any other way to bring the two together.
__device__ __forceinline__ void find_deltas(Consumer& consumer, Pass& pass,
                                            OwnOperand<kValueDim>& d_o, State output) {
  float dots[kSlabRows / 2], diagonal[2] = {};
  d_o.start_dots<1>(dots, consumer.shared.output(output, consumer.slab()), output, 0);
  await(dots);
  consumer.shared.empty.arrive(output);
  const FragmentLayout layout = FragmentLayout::hoisted();
#pragma unroll
  for (int i = 0; i < kSlabRows / 2; ++i)
    if (column_of(i) == layout.row(row_of(i)) - layout.column()) diagonal[row_of(i)] = dots[i];
#pragma unroll
  for (int r = 0; r < 2; ++r) pass.terms.deltas[r] = lanes_sum<kQuad>(diagonal[r]);
}

#endif

__device__ __forceinline__ void find_dq(Consumer& consumer, const Work& work) {
  const Params& params = consumer.params;
  const int first_query = work.first_row + consumer.slab() * kSlabRows;
  Pass pass(params.shape, params.buffers, work.sequence, work.head, first_query);
  Mainloop<Pass> mainloop(consumer, work, pass);
  if constexpr (kPrepared) {
    pass.load_prepared();
    consumer.shared.own_full[consumer.slab()].wait(consumer.own_state);
  } else {
    const float* lse = params.buffers.lse + work.sequence.lse_row(params.shape, work.head);
    float own_lse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = first_query + FragmentLayout::hoisted().row(r);
      own_lse[r] = query < work.own().count ? lse[query] : -INFINITY;
    }
    consumer.shared.own_full[consumer.slab()].wait(consumer.own_state);
    find_deltas(consumer, pass, mainloop.weighted, await_output(consumer));
#pragma unroll
    for (int r = 0; r < 2; ++r)
      pass.terms.offsets[r] = offset_of<Element>(own_lse[r], params.shape);
  }
  mainloop.run();

  auto& bounds = consumer.shared.bounds[consumer.ping_pong.consumer];
  const Bounds of_warp = pass.correct();
  if (kSplit && threadIdx.x % kWarp == 0) bounds[threadIdx.x / kWarp % 4] = of_warp;
  if constexpr (SPLITS_QUERIES) ptx::tma_store_wait<0>();
  consumer
      .sync_slab();  // No store, and no other warp's product, may still be reading the own rows.
  write_fragments<Element, DqProduct::kColumns, true>(consumer.own().scored, 0,
                                                      consumer.slice() * DqProduct::kColumns,
                                                      [&](int i) { return pass.output(i); });
  Bounds of_slab = {};
  if constexpr (kSplit) of_slab = Bounds::of(bounds);
  consumer.send_own();
  if (consumer.slice() == 0) pass.store_terms(of_slab);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward_dq_hopper(const __grid_constant__ Params params) {
  run_block(params, [](Consumer& consumer, const Work& work) { find_dq(consumer, work); });
}
