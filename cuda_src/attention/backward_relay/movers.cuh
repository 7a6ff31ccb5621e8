// The four warps of gradients.cu that move data. Each runs as a whole, which keeps its state in
// uniform registers, and one lane issues the copies.
#pragma once

#include "attention/backward_relay/layout.cuh"
#include "ptx/relay.cuh"

template <class Action>
__device__ __forceinline__ void in_one_lane(Action action) {
  if (threadIdx.x % kWarp == 0) action();
  __syncwarp();
}

// Takes the block's items, and fills the stages with their queries, from the last to the first.
// Under a causal band every item of a head then starts at the same step.
__device__ __forceinline__ void stream_queries(Shared& shared, const Maps& maps, const Shape& shape,
                                               const Buffers& buffers) {
  Cursor<2> posts;
  Cursor<kStages> cursor;
  while (true) {
    int ticket = 0;
    in_one_lane([&] { ticket = atomicAdd(buffers.tickets, 1); });
    const Item item = Item::of_ticket(shape, __shfl_sync(kAllLanes, ticket, 0));
    const Cursor<2> post = posts.take();
    shared.item_read.wait_previous_lap(post);
    in_one_lane([&] { shared.items[post.stage] = item; });
    shared.item_posted.arrive(post);
    if (!item.exists()) return;

    const StepRange steps = item.steps(shape);
#pragma unroll 1
    for (int member = 0; member < shape.group; ++member) {
#pragma unroll 1
      for (int step = steps.end - 1; step >= steps.first; --step) {
        const Cursor<kStages> place = cursor.take();
        const Corner at = item.queries(shape, member, step);
        const Terms* terms =
            buffers.terms + item.step_index(shape, member, step) * (kStep / kWgmmaRows);
        shared.freed.wait_previous_lap(place);
        in_one_lane([&] {
          ptx::Mbarrier* landed = shared.landed.at(place);
          ptx::mbarrier_arrive_expect(landed, sizeof(Stage) + sizeof(shared.terms[0]));
          load_tile<Element>(shared.stages[place.stage].q, maps.q, at, landed);
          load_tile<Element>(shared.stages[place.stage].d_o, maps.d_o, at, landed);
          ptx::bulk_load(shared.terms[place.stage], terms, sizeof(shared.terms[0]), landed);
        });
      }
    }
  }
}

// Loads each item's keys and values, and stores the gradients of the item before it.
__device__ __forceinline__ void exchange_keys(Shared& shared, const Maps& maps,
                                              const Shape& shape) {
  ItemReader reader;
  Cursor<kKeyStages> k_place, old_k;
  Cursor<kValueStages> v_place, old_v;
  Item old = {-1, 0};
  const auto store = [&](const ptx::TensorMap& map, int consumer, Own& gradient) {
    in_one_lane([&] {
      store_tile<Element>(map, old.keys(shape, consumer), gradient);
      ptx::tma_store_commit();
      ptx::tma_store_wait<0>();
    });
  };
  do {
    const Item item = reader.next(shared);
    const auto load_values = [&](int consumer) {
      if (!item.exists()) return;
      in_one_lane([&] {
        ptx::Mbarrier* landed = shared.v_landed[consumer].at(v_place);
        ptx::mbarrier_arrive_expect(landed, sizeof(Own));
        load_tile<Element>(shared.v[v_place.stage][consumer], maps.v, item.keys(shape, consumer),
                           landed);
      });
    };
    if (item.exists()) {
      in_one_lane([&] {
        ptx::Mbarrier* landed = shared.k_landed.at(k_place);
        ptx::mbarrier_arrive_expect(landed, sizeof(shared.k[0]));
        for (int consumer = 0; consumer < kConsumers; ++consumer) {
          const Corner at = item.keys(shape, consumer);
          load_tile<Element>(shared.k[k_place.stage][consumer], maps.k, at, landed);
          if constexpr (kValueStages == 1) prefetch_tile<Element, Own>(maps.v, at);
        }
      });
    }
    if constexpr (kValueStages > 1)
      for (int consumer = 0; consumer < kConsumers; ++consumer) load_values(consumer);
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      if (old.exists()) {
        shared.dv_written[consumer].wait(old_v);
        store(maps.dv, consumer, shared.v[old_v.stage][consumer]);
      }
      if constexpr (kValueStages == 1) load_values(consumer);
    }
    if (old.exists()) {
      shared.dk_written.wait(old_k);
      for (int consumer = 0; consumer < kConsumers; ++consumer)
        store(maps.dk, consumer, shared.k[old_k.stage][consumer]);
    }
    old = item;
    old_k = k_place.take();
    old_v = v_place.take();
  } while (old.exists());
}

// Passes on one consumer's shares of dQ. Of the items that meet a step, the first stores its share,
// the next ones add theirs, and the last fetches the sum for its consumer to finish.
//
// All items of a head pass the steps in the same order, so one counter says how far an item is.
__device__ __forceinline__ void relay_shares(Shared& shared, const Maps& maps, const Shape& shape,
                                             const Buffers& buffers, int consumer) {
  Share& share = shared.shares[consumer];
  constexpr int kBytes = sizeof(share.floats);
  ItemReader reader;
  Cursor<1> cursor;
  for (Item item; (item = reader.next(shared)).exists();) {
    const StepRange steps = item.steps(shape);
    const Leg leg(shape, item);
    int* progress =
        buffers.progress + (item.head * shape.items + item.index) * kConsumers + consumer;
    int seen = 0;  // Of the item in front.
    int untold = 0;
    const auto announce = [&] {
      if (untold) in_one_lane([&] { ptx::announce_stores(progress, untold); });
      untold = 0;
    };
#pragma unroll 1
    for (int member = 0; member < shape.group; ++member) {
#pragma unroll 1
      for (int step = steps.end - 1; step >= steps.first; --step) {
        const bool first = leg.is_first(step), last = leg.is_last(step);
        const int passed = (member + 1) * shape.steps - step;
        float* sum = buffers.sums +
                     (item.step_index(shape, member, step) * kConsumers + consumer) * kShareFloats;
        const auto poll = [&] { seen = __shfl_sync(kAllLanes, ptx::announced(progress - kConsumers), 0); };
        const auto fetch = [&] {
          in_one_lane([&] {
            ptx::Mbarrier* landed = shared.sum_landed[consumer].at({});
            ptx::mbarrier_arrive_expect(landed, kBytes);
            ptx::bulk_load(&share, sum, kBytes, landed);
          });
        };
#ifdef FETCH_FIRST
        if (last && !first && seen < passed) poll();
        const bool ready = seen >= passed;
        if (last && !first && ready) fetch();
        announce();
#else
        const bool ready = false;
#endif
        while (!first && seen < passed) {
          poll();
          if (seen < passed) __nanosleep(20);
        }
        if (last && !first && !ready) fetch();
        const Cursor<1> place = cursor.take();
        shared.share_written[consumer].wait(place);
        in_one_lane([&] {
          if (last) {
            const Corner at = item.queries(shape, member, step);
            const int across = consumer * kWgmmaRows;
            ptx::tma_store(&maps.dq, &share, kDeep ? across : 0, at.row + (kDeep ? 0 : across),
                           at.head, at.batch);
          } else if (first) {
            ptx::bulk_store(sum, &share, kBytes);
          } else {
            ptx::bulk_add(sum, &share, kBytes);
          }
          ptx::tma_store_commit();
          ptx::tma_store_wait<0>();
          ptx::mbarrier_arrive(shared.share_sent[consumer].at(place));
        });
        if (!last) untold = passed;
#ifndef FETCH_FIRST
        announce();
#endif
      }
    }
    announce();
  }
}
