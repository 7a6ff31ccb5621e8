// The main loop of a consumer warpgroup in a two-pass kernel: one slab against all its steps.
#pragma once

#include "attention/hopper/backward_two_pass/products.cuh"
#include "pipeline/ping_pong.cuh"

// What a consumer keeps from one work tile to the next.
struct Consumer {
  SharedStorage& shared;
  const Params& params;
  const PingPong<kConsumers, kPingPongBarrier, kPingPong> ping_pong;
  State state;
  OwnState own_state;

  __device__ __forceinline__ int slab() const { return kSlices > 1 ? 0 : ping_pong.consumer; }
  __device__ __forceinline__ int slice() const { return kSlices > 1 ? ping_pong.consumer : 0; }
  __device__ __forceinline__ int opaque_slice() const { return kSlices > 1 ? opaque(slice()) : 0; }
  __device__ __forceinline__ Own& own() const { return shared.own[slab()][own_state.stage]; }

  // Waits for every warp that works on the slab.
  __device__ __forceinline__ void sync_slab() const {
    ptx::named_sync(kSlabBarrier + slab(), kSlices * kWarpgroup);
  }

  // Hands the own tiles, which now hold gradients, to the producer.
  __device__ __forceinline__ void send_own() {
    ptx::fence_async_proxy();
    shared.own_written[slab()].arrive(own_state.next());
  }

  // Releases the stages that only other consumers need.
  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      ping_pong.acquire();
      ping_pong.release();
      const State passed = state.next();
      shared.full.wait(passed);
      shared.empty.arrive(passed);
    }
  }

  // Three slabs can reach past the padding of a head's rows in scratch memory, into the next
  // head's.
  __device__ __forceinline__ bool overhangs(const Work& work) const {
    return kScratchRows % kWorkRows != 0 &&
           work.first_row + slab() * kSlabRows >= work.own().extent();
  }

  // Such a slab only keeps the rings moving. TMA drops the store of its rows.
  __device__ __forceinline__ void sit_out(const Work& work) {
    const BlockRange steps = work.steps(work.first_row, kWorkRows);
    skip(kOutputStages);
#pragma unroll 1
    for (int member = 0; member < work.members(params.shape); ++member)
      skip(work.walk(params.shape, member, steps).count());
    shared.own_full[slab()].wait(own_state);
    send_own();
  }
};

// A Pass is a DqRows or a DkDvRows that also has the products of its gradients:
//
//   kProducts, kSums                     how many a step has, and the registers of their sums
//   issue(product, part, stage, slice)   and fold(product, part), as in GradientProduct
template <class Pass>
class Mainloop {
 public:
  OwnOperand<kHeadDim> scored;
  OwnOperand<kValueDim> weighted;

  __device__ __forceinline__ Mainloop(Consumer& consumer, const Work& work, Pass& pass)
      : scored{consumer.own().scored},
        weighted{consumer.own().weighted},
        consumer_(consumer),
        shared_(consumer.shared),
        work_(work),
        pass_(pass) {}

  __device__ __forceinline__ void run() {
    const Shape& shape = consumer_.params.shape;
    scored.load();
    weighted.load();
    // Under a mask, the consumers that have rows all visit every step.
    const int first_row = work_.first_row + consumer_.slab() * kSlabRows;
    const BlockRange all = work_.steps(work_.first_row, kWorkRows);
    BlockRange own = kMasked ? all : work_.steps(first_row, kSlabRows);
    if (kMasked && first_row >= work_.own().extent()) own = {0, 0};
#pragma unroll 1
    for (int member = 0; member < work_.members(shape); ++member) {
      if (StepWalk walk = work_.walk(shape, member, own); walk.advance()) {
        consumer_.skip(own.first - all.first);
        if constexpr (kPingPong) {
          sweep_ping_pong(walk, work_.query_head(shape, member));
        } else {
          sweep(walk, work_.query_head(shape, member));
        }
        consumer_.skip(all.end - own.end);
      } else {
        consumer_.skip(work_.walk(shape, member, all).count());
        consumer_.ping_pong.acquire();
        consumer_.ping_pong.release();
      }
    }
  }

 private:
  using Step = typename Pass::Step;
  static constexpr int kProducts = Pass::kProducts;
  // Whether a step's weights must be used up before the next step's products have their registers.
  static constexpr bool kTight = kSplit || Pass::kSums + (kBiased ? 4 : 3) * kStep / 2 > 190;
  // exp2 overlaps dP where the special function unit is the bottleneck. Elsewhere it is faster
  // interleaved with the rest.
  static constexpr int kEarly = !kSoftcap && !kSplit && kHeadDim < 128 ? kStep / 2 : 0;

  // While it holds the ping-pong barrier, a consumer issues the gradient products of one step and
  // the dot products of the next. The other's products then cover its work on each element.
  __device__ __forceinline__ void sweep_ping_pong(StepWalk& walk, Head head) {
    const auto& ping_pong = consumer_.ping_pong;
    State state = consumer_.state.next();
    {
      Scores s, dp;
      const Step step = step_of(walk, head);
      shared_.full.wait(state);
      ping_pong.acquire();
      scored.start_dots(s, stage(state).scored, state, 0);
      weighted.start_dots(dp, stage(state).weighted, state, 0);
      ping_pong.release();
      ptx::wgmma_wait<1>();
      differentiate(s, dp, state, step);
    }
#pragma unroll 1
    while (walk.advance()) {
      Scores fresh[2];
      Part parts[2];
      // ptxas would sink the folds below the dot products, and spill. It cannot if these seem to
      // add to the parts, on a condition that never holds.
      constexpr bool kReuseLast = kSplit && sizeof(Scores) == sizeof(Part);
      constexpr bool kReuseBoth = kReuseLast && kProducts > 1;
      const bool never = consumer_.params.shape.batch == 0;
      Scores& s = kReuseBoth ? reinterpret_cast<Scores&>(parts[kProducts % 2]) : fresh[0];
      Scores& dp = kReuseLast ? reinterpret_cast<Scores&>(parts[(kProducts - 1) % 2]) : fresh[1];
      const Step step = step_of(walk, head);
      const State before = state;
      state = consumer_.state.next();
      ping_pong.acquire();
      start_gradients(parts, before);
      if constexpr (kTight) fold_all_but_last(parts);
      shared_.full.wait(state);
      scored.start_dots(s, stage(state).scored, state, 0, kReuseBoth && never);
      if constexpr (kTight) {
        ptx::wgmma_wait<1>();
        fold(kProducts - 1, parts);
      }
      weighted.start_dots(dp, stage(state).weighted, state, 0, kReuseLast && never);
      ping_pong.release();
      ptx::wgmma_wait<1>();
      if constexpr (!kTight) {
#pragma unroll
        for (int product = 0; product < kProducts; ++product) fold(product, parts);
      }
      shared_.empty.arrive(before);
      differentiate(s, dp, state, step);
    }
    Part parts[2];
    ping_pong.acquire();
    start_gradients(parts, state);
    ping_pong.release();
    finish_gradients(parts, state);
  }

  // Each step ends before the next begins, which takes the fewest registers.
  __device__ __forceinline__ void sweep(StepWalk& walk, Head head) {
#pragma unroll 1
    do {
      const State state = consumer_.state.next();
      const Step step = step_of(walk, head);
      const int slice = consumer_.opaque_slice();
      Scores s, dp;
      shared_.full.wait(state);
      scored.start_dots(s, stage(state).scored, state, slice);
      weighted.start_dots(dp, stage(state).weighted, state, slice);
      if constexpr (kSlices > 1) {
        exchange_shares(s, dp, slice);
      } else {
        ptx::wgmma_wait<1>();
      }
      differentiate(s, dp, state, step);
      Part parts[2];
      start_gradients(parts, state);
      finish_gradients(parts, state);
    } while (walk.advance());
  }

  // Slices go in lockstep, because each needs the other's share of S and dP.
  __device__ __forceinline__ void exchange_shares(Scores& s, Scores& dp, int slice) {
    consumer_.sync_slab();  // The other has read the shares of the step before.
    ptx::wgmma_wait<1>();
    give_share(s, slice, 0);
    ptx::wgmma_wait<0>();
    give_share(dp, slice, 1);
    consumer_.sync_slab();
    add_share(s, slice ^ 1, 0);
    add_share(dp, slice ^ 1, 1);
  }

  __device__ __forceinline__ float4& share(int slice, int product, int i) const {
    return shared_.shares[(2 * slice + product) * (kStep / 8) + i / 4][threadIdx.x % kWarpgroup];
  }

  __device__ __forceinline__ void give_share(Scores& x, int slice, int product) const {
    ptx::pin_registers(x);
#pragma unroll
    for (int i = 0; i < kStep / 2; i += 4)
      share(slice, product, i) = make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
  }

  __device__ __forceinline__ void add_share(Scores& x, int slice, int product) const {
#pragma unroll
    for (int i = 0; i < kStep / 2; i += 4) {
      const float4 other = share(slice, product, i);
      x[i] += other.x, x[i + 1] += other.y, x[i + 2] += other.z, x[i + 3] += other.w;
    }
  }

  __device__ __forceinline__ Step step_of(const StepWalk& walk, Head head) const {
    return pass_.step(head, walk.tile() * kStep, walk.kinds(consumer_.slab()));
  }

  // The products use the two parts in alternation. The last two are left in flight.
  __device__ __forceinline__ void start_gradients(Part (&parts)[2], State state) {
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      if (product >= 2) {
        ptx::wgmma_wait<1>();
        fold(product - 2, parts);
      }
      ptx::wgmma_fence();
      pass_.issue(product, parts[product % 2], stage(state), consumer_.opaque_slice());
      ptx::wgmma_commit();
    }
  }

  __device__ __forceinline__ void finish_gradients(Part (&parts)[2], State state) {
    fold_all_but_last(parts);
    ptx::wgmma_wait<0>();
    fold(kProducts - 1, parts);
    shared_.empty.arrive(state);
  }

  __device__ __forceinline__ void fold_all_but_last(Part (&parts)[2]) {
    if constexpr (kProducts > 1) {
      ptx::wgmma_wait<1>();
      fold(kProducts - 2, parts);
    }
  }

  __device__ __forceinline__ void fold(int product, Part (&parts)[2]) {
    pass_.fold(product, parts[product % 2]);
  }

  // Goes from S, which is ready, and dP, which is still in flight, to the gradients' weights.
  __device__ __forceinline__ void differentiate(Scores& s, Scores& dp, State state,
                                                const Step& step) {
    const QueryTerms* terms = shared_.terms[kByKey ? state.stage : 0];
    ptx::pin_registers(s);
    pass_.template begin<kEarly>(s, step, terms);
    await(dp);
    pass_.template finish<kEarly>(s, dp, step, terms);
  }

  __device__ __forceinline__ const Stage& stage(State state) const {
    return shared_.stages[state.stage];
  }

  Consumer& consumer_;
  SharedStorage& shared_;
  const Work& work_;
  Pass& pass_;
};
