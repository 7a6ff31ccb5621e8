// What the roles of forward_hopper.cu agree on: tile sizes, the order of work, and shared memory.
#pragma once

#include "attention/fragments.cuh"
#include "attention/order.cuh"
#include "attention/split_tile.cuh"
#include "common/pipeline.cuh"

using Element = ELEMENT;
constexpr int kDepth = DEPTH;
constexpr int kKeys = KEYS;
constexpr int kConsumers = CONSUMERS;
constexpr int kStages = STAGES;

constexpr bool kSplit = kIsSplit<Element>;
constexpr bool kSplitsHere = kSplit && !PRESPLIT;
constexpr int kQueries = kConsumers * kWgmmaRows;
constexpr int kQueryStages = ceil_div(kQueries, kKeys);
constexpr int kRowBytes = ceil_div<int>(kDepth * sizeof(Element), kPanelBytes) * kPanelBytes;
// Longer rows would take 64 registers a thread, so they are kept in shared memory.
constexpr bool kQueryInRegisters = QREGS;

static_assert(kDepth % 32 == 0 && kKeys % kWgmmaRows == 0);

using KeyTile = Tile<kKeys, kRowBytes>;
using QueryTile = Tile<kWgmmaRows, kRowBytes>;
using Place = Cursor<kStages>;

// Named barriers. Each consumer has its own of the last two kinds.
enum Barrier { kSplitBarrier = 1, kTurnBarrier, kQueryBarrier = kTurnBarrier + kConsumers };

struct Shape {
  int batch_heads;
  Divisor heads, group;  // `group` query heads share a key head.
  Order order;
  int queries, keys, value_depth;
  int lowest, highest;  // Query i sees key j when lowest <= j - i <= highest.
  Divisor parts;            // How many blocks share the keys of one query block.
  float gain;           // From q.k to a score in base 2 or, under a soft cap, to tanh's argument.
  float cap;            // In base 2.
};

struct TileRange {
  int first, end;
};

// The tiles that hold a key which one of `count` queries from `first` on can see.
__device__ __forceinline__ TileRange visible_tiles(const Shape& shape, int first, int count) {
  const int last = min(first + count, shape.queries) - 1;
  const int first_key = max(first + shape.lowest, 0), last_key = min(last + shape.highest, shape.keys - 1);
  if (last < first || last_key < first_key) return {0, 0};
  return {first_key / kKeys, last_key / kKeys + 1};
}

// One item of work: kQueries queries of one head, against one part of their keys.
struct Item {
  int head;  // Counted through the whole batch.
  int part;
  int first_query;
  TileRange tiles;

  // Finds this block's n-th item, if it has one.
  __device__ __forceinline__ bool find(const Shape& shape, int n) {
    first_query = shape.order.find(n, head) * kQueries;
    part = 0;
    if constexpr (PARTIAL) {
      part = head % shape.parts;
      head = head / shape.parts;
    }
    tiles = visible_tiles(shape, first_query, kQueries);
    if constexpr (PARTIAL) {
      const int share = (tiles.end - tiles.first + shape.parts.value - 1) / shape.parts;
      tiles.first = min(tiles.first + part * share, tiles.end);
      tiles.end = min(tiles.first + share, tiles.end);
    }
    return head < shape.batch_heads;
  }
};

// An item passes through the ring as its queries, then K and V of each tile in turn.
struct Shared {
  KeyTile stages[kStages];
#if !QREGS
  QueryTile queries[kConsumers];
#endif
  TileNote notes[2][kStages];  // By lap, so that a note may be read after its stage is freed.
  SplitExchange exchanges[kStages];
  Signal<kStages> landed, split, freed;

  __device__ __forceinline__ TileNote& note(Place place) { return notes[place.parity][place.stage]; }
  __device__ __forceinline__ Signal<kStages>& ready() { return kSplitsHere ? split : landed; }
};
