// What the parts of backward_short.cu agree on: parameters, tile sizes and shared memory.
#pragma once

#include "attention/backward_terms.cuh"
#include "attention/hopper/split_tile.cuh"
#include "attention/hopper/tile_copy.cuh"
#include "attention/mask.cuh"
#include "mma/wgmma.cuh"

constexpr int kConsumers = CONSUMERS, kThreads = kConsumers * kWarpgroup;
constexpr int kRows = kConsumers * kSlabRows;  // Of queries, and of keys.
constexpr int kStored = stored_dim(kHeadDim);
// The tensor cores truncate as they add, so in float32 each slab of queries has its own sums.
constexpr int kChains = kSplit ? kConsumers : 1;
static_assert(!kSoftcap && kHeadDim == kValueDim);

using ptx::Major;
using Input = RowTile<kRows, kHeadDim>;
using WeightTile = Tile<kRows, kRows * sizeof(Element)>;  // It has a row for each query.
using Scores = float[kRows / 2];
using Sums = float[kHeadDim / 2];
using Weights = OperandA<Element, kRows>;
using Mask = TileMask<kRows, false>;

struct Params {
  ptx::TensorMap q, k, v, d_o;
  Tensor<Element> dq, dk, dv;
  Shape shape;
  HeadCheck* checks;  // In float32.
  Bias* ds;           // With DMASK.
  int resident;       // So many blocks run at once.
};

struct SharedStorage {
  Input q, d_o;
  union {
    Input keys_and_values[2];
    WeightTile ds;
  };
  WeightTile p;
  ScaleMetadata metadata[2];
  SplitExchange exchanges[2];
  int2 exponents[kThreads / kWarp];
  ptx::Mbarrier keys_full, q_full, do_full;
};
