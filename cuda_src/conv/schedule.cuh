// The work and the shared memory of apply_hopper.cu, as kernels/conv_apply_hopper.py plans them.
#pragma once

#include "conv/hopper.cuh"

constexpr int kTilePixels = 2 * kWgmmaRows, kColumns = COLUMNS;
constexpr int kWeightStages = WEIGHT_STAGES, kPatchStages = kSplit ? 2 : 4, kFinishStages = 2;
constexpr int kPatchWarps = 7;
constexpr int kMostTaps = 64, kMostPhases = 16, kMostFoldedTerms = 256;

// A pixel's row holds its pieces and then its scale. The odd count of 16-byte cells spreads
// consecutive rows over all banks.
constexpr int kCell = sizeof(uint4), kCells = kPanelBytes / kCell;
constexpr int kScaleByte = kPieces * kPanelBytes, kRowBytes = kScaleByte + kCell;

// float32 takes a tile's columns a span at a time, to leave registers for each chunk's own sum.
constexpr int kWidestSpan = kSplit ? 64 : 128;
constexpr int kSpan = kColumns < kWidestSpan ? kColumns : kWidestSpan, kSpans = kColumns / kSpan;

struct Tap {
  int index;                     // In the packed weights.
  int slot;                      // Where the tile's first pixel reads the patch.
  int top, height, left, width;  // The raster's pixels for which it lies inside the source.
  int closes;                    // Whether it is the last of its group.
};

struct Group {
  int y, x;   // The phase of the source.
  int start;  // Of the patch, from the tile's first pixel.
  int slots;
};

struct Phase {
  int y, x;  // Of the target.
  int first_group, end_group;
  int first_tap, end_tap;
};

// Raster pixel (y, x) of a phase is at (y * step_y + phase.y, x * step_x + phase.x).
struct Planes {
  int count, height, width, step_y, step_x;
};

enum class Reading : int { kSingle, kPaired, kFolded };

// The last two serve the transpose of a stride of 2, and write a 2x2 square for each pixel.
enum class Writing : int {
  kSingle,
  kPaired,  // Pixels 2i and 2i + 1 are adjacent and aligned in the target.
  kSpread,  // Taps reach only the first phase, and the rest of the square is zeros.
  kMerged,  // Columns 4c to 4c + 3 are the four phases of plane c.
};

struct Schedule {
  Raster raster;
  Planes source, target;
  Divisor phase_count, column_tiles;
  int items, chunks;
  int slots;  // In a patch: a whole number of units, each of which one warp fills.
  Reading reading;
  Writing writing;
  int columns;
  Phase phases[kMostPhases];
  Group groups[kMostTaps];
  Tap taps[kMostTaps + 1];
};

struct Item {
  int first_pixel, first_column, phase;
};

// Phases differ in cost, so their order turns from tile to tile and each block meets them all.
__device__ __forceinline__ Item find_item(const Schedule& s, int index) {
  int turned = peel(index, s.phase_count);
  turned += index;
  const int column_tile = peel(index, s.column_tiles);
  return {index * kTilePixels, column_tile * kColumns, peel(turned, s.phase_count)};
}

struct Finish {
  float scale, bias;
};

using Weights = Tile<kPieces * kColumns, kPanelBytes>;

struct Shared {
  Weights weights[kWeightStages];
  Finish finish[kFinishStages][kColumns];
  Term terms[kMostFoldedTerms];
  Signal<kWeightStages> weights_full, weights_free;
  Signal<kPatchStages> patch_full, patch_free;
  Signal<kFinishStages> finish_full, finish_free;
  int votes[kConsumerWarps];
};
static_assert(sizeof(Shared) <= sizeof(Shared::weights) + 7 * 1024, "the plan reserves this much");

// The patches follow Shared, and each opens with a row of zeros.
constexpr int kSkewRows = 4;

__device__ __forceinline__ unsigned char* patch_at(Shared& shared, const Schedule& s, int stage) {
  return reinterpret_cast<unsigned char*>(&shared + 1) +
         stage * (1 + s.slots + kSkewRows) * kRowBytes;
}

// For paired stores a consumer's two rows are adjacent pixels and ldmatrix reads every other slot.
// So odd slots are then kept apart from even ones, and half the banks out of step.
__device__ __forceinline__ int row_offset(const Schedule& s, int slot) {
  const int paired = s.writing == Writing::kPaired, odd = slot & paired;
  return (1 + (slot >> paired) + odd * (s.slots / 2 + kSkewRows)) * kRowBytes;
}
