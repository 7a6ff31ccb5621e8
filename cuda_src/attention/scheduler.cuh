// The tile scheduler: which rows of which head a block works on, and in what order.
#pragma once

#include "attention/block_info.cuh"

// One unit of work: a block's own rows of one head, and one part of the rows that they meet.
struct WorkTile {
  Head head;
  int first_row;
  int part;
};

// For a kernel in which a work tile waits for the one before it in its head. Blocks draw tickets
// from a counter, so the tile that is waited for is always in a block that is running, whatever
// else shares the GPU. Several heads advance together, which puts time between the two.
struct TicketScheduler {
  int* tickets;
  int all_heads;
  int tiles;             // In one head.
  int concurrent_heads;  // So many advance together.

  // A head's number in the whole batch, which is negative once the work has run out, and its tile.
  __device__ __forceinline__ int2 tile_of(unsigned ticket) const {
    if (ticket >= unsigned(all_heads * tiles)) return {-1, 0};
    const unsigned first = ticket / unsigned(concurrent_heads * tiles) * concurrent_heads;
    const unsigned heads = min(concurrent_heads, all_heads - int(first));
    const unsigned within = ticket - first * tiles;
    return {int(first + within % heads), int(within / heads)};
  }
};

// Neighbouring blocks work on the same head, and so share what they stream in L2. A head's tiles go
// last, first, second to last, second...: under a causal band any run of two then costs the same.
struct TileScheduler {
  int count;      // Of all work tiles.
  Divisor tiles;  // In one part of one head.
  Divisor parts;  // Split-KV cuts the keys into so many.
  Divisor heads;
  int run;  // A persistent block takes this many consecutive tiles at a time: 1 or 2.

  // Finds the work tile at `index` among all, and says whether there is one.
  template <int kRows>
  __device__ __forceinline__ bool find_at(int index, WorkTile& work) const {
    const unsigned position = index % tiles;
    const int part = index / tiles, head = part / parts;
    const int tile = position % 2 ? position / 2 : tiles.value - 1 - position / 2;
    work = {{head / heads, head % heads}, tile * kRows, part % parts};
    return index < count;
  }

  // The index of this persistent block's n-th work tile.
  __device__ __forceinline__ int index_of(unsigned n) const {
    return run == 1 ? blockIdx.x + n * gridDim.x : (blockIdx.x + n / 2 * gridDim.x) * 2 + n % 2;
  }

  // A work tile's share of the tiles that its rows meet.
  __device__ __forceinline__ BlockRange part_of(BlockRange all, const WorkTile& work) const {
    if (parts.value == 1) return all;
    const int share = (all.end - all.first + parts.value - 1) / parts;
    const int first = min(all.first + work.part * share, all.end);
    return {first, min(first + share, all.end)};
  }
};
