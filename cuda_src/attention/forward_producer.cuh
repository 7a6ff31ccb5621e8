// The producer warpgroup of forward_hopper.cu: it fills the ring, and splits float32 tiles in it.
#pragma once

#include "attention/forward_layout.cuh"
#include "attention/tile_copy.cuh"
#include "ptx/bulk.cuh"

struct Sources {
  const ptx::TensorMap *q, *k, *v;
  const KeyTile* split_tiles;  // With PRESPLIT, the output of split_keys.cu stands in for k and v.
  const TileNote* split_notes;
};

// Walks through this block's items, one stage at a time. Whole warps follow the walk, which keeps
// its state in uniform registers, but only the block's first thread issues the copies.
class Loader {
 public:
  __device__ __forceinline__ Loader(Shared& shared, const Shape& shape, Sources sources)
      : shared_(shared), shape_(shape), sources_(sources) {
    begin_item();
  }

  __device__ __forceinline__ bool done() const { return item_.head >= shape_.batch_heads; }
  __device__ __forceinline__ bool holds_queries(Place place) const { return query_stages_ >> place.stage & 1; }

  // Waits for the next stage to be free, and starts to fill it.
  __device__ __forceinline__ void load_next() {
    const Place place = cursor_.take();
    shared_.freed.wait_previous_lap(place);
    query_stages_ = (query_stages_ & ~(1u << place.stage)) | unsigned(step_ < 0) << place.stage;
    const int tile = item_.tiles.first + (step_ >> 1), values = step_ & 1;
    if (step_ < 0) {
      load_rows(place, sources_.q, item_.first_query + (step_ + kQueryStages) * kKeys, head_);
    } else if constexpr (PRESPLIT) {
      load_split(place, (int64_t(first_split_tile_) + tile) * 2 + values);
    } else {
      load_rows(place, values ? sources_.v : sources_.k, tile * kKeys, key_head_);
    }
    if (++step_ == 2 * (item_.tiles.end - item_.tiles.first)) begin_item();
  }

 private:
  __device__ __forceinline__ void begin_item() {
    item_.find(shape_, items_begun_++);
    batch_ = item_.head / shape_.heads;
    head_ = item_.head % shape_.heads;
    key_head_ = head_ / shape_.group;
    first_split_tile_ = item_.head / shape_.group * ceil_div(shape_.keys, kKeys);
    step_ = -kQueryStages;
  }

  __device__ __forceinline__ void load_rows(Place place, const ptx::TensorMap* map, int row, int head) {
    if (threadIdx.x > 0) return;
    ptx::Mbarrier* landed = shared_.landed.at(place);
    ptx::mbarrier_arrive_expect(landed, sizeof(KeyTile));
    load_tile<Element>(shared_.stages[place.stage], *map, {row, head, batch_}, landed);
  }

  __device__ __forceinline__ void load_split(Place place, int64_t index) {
    if (threadIdx.x > 0) return;
    ptx::Mbarrier* landed = shared_.landed.at(place);
    ptx::mbarrier_arrive_expect(landed, sizeof(KeyTile) + sizeof(TileNote));
    ptx::bulk_load(&shared_.stages[place.stage], sources_.split_tiles + index, sizeof(KeyTile), landed);
    ptx::bulk_load(&shared_.note(place), sources_.split_notes + index, sizeof(TileNote), landed);
  }

  Shared& shared_;
  const Shape& shape_;
  const Sources sources_;
  Place cursor_;
  Item item_;
  int items_begun_ = 0;
  int batch_, head_, key_head_, first_split_tile_;
  int step_;  // Negative for the queries; then even for K and odd for V.
  unsigned query_stages_ = 0;  // A bit for each stage.
};

__device__ __forceinline__ void produce(Shared& shared, const Shape& shape, Sources sources) {
  Loader loader(shared, shape, sources);
  if constexpr (kSplitsHere && !LOADERWG) {
    // The warps that load also split, so they must never wait for a stage whose release depends on
    // a tile that they have yet to split. Consumers hold up to two stages while they wait for a third.
    constexpr int kLoadsInFlight = kStages - SLACK;
    Place cursor;
    for (int in_flight = 0; in_flight > 0 || !loader.done();) {
      if (in_flight < kLoadsInFlight && !loader.done()) {
        loader.load_next();
        ++in_flight;
        continue;
      }
      const Place place = cursor.take();
      shared.landed.wait(place);
      if (!loader.holds_queries(place)) {
        split_tile(shared.stages[place.stage], shared.note(place), shared.exchanges[place.stage], kSplitBarrier);
      }
      shared.split.arrive(place);
      --in_flight;
    }
  } else if (__shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) == 0) {
    while (!loader.done()) {
      loader.load_next();
      __syncwarp();
    }
  }
}

__device__ __forceinline__ void split_tiles(Shared& shared, const Shape& shape) {
  Place cursor;
  Item item;
  for (int n = 0; item.find(shape, n); ++n) {
#pragma unroll 1
    for (int step = -kQueryStages; step < 2 * (item.tiles.end - item.tiles.first); ++step) {
      const Place place = cursor.take();
      shared.landed.wait(place);
      if (step >= 0) split_tile(shared.stages[place.stage], shared.note(place), shared.exchanges[place.stage], kSplitBarrier);
      shared.split.arrive(place);
    }
  }
}
