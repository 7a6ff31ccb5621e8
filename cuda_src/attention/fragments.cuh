// What the consumers of the Hopper attention kernels share: wgmma's register layouts, and products
// of split or plain operands.
#pragma once

#include "common/split.cuh"
#include "common/tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

// In an accumulator a thread holds parts of two rows, and the lanes of a quad hold a row between
// them.
constexpr int kQuad = 4;

// Which of the thread's two rows, and how far right of its first column, element i lies.
__host__ __device__ constexpr int row_of(int i) { return i / 2 % 2; }
__host__ __device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Where among the warpgroup's 64 rows this thread's row r lies, and its first column.
__device__ __forceinline__ int thread_row(int r) {
  return threadIdx.x / kWarp % 4 * 16 + r * 8 + threadIdx.x % kWarp / kQuad;
}
__device__ __forceinline__ int thread_column() { return threadIdx.x % kQuad * 2; }

// float32 is multiplied as two float16 pieces; a 16-bit type is its own high piece.
enum Piece { kHi, kLo };

template <class Element>
constexpr bool kIsSplit = std::is_same_v<Element, float>;
template <class Element>
using OperandOf = std::conditional_t<kIsSplit<Element>, __half, Element>;

// 64 rows of kColumns values, as wgmma's A operand.
template <class Element, int kColumns>
struct Fragments {
  static constexpr int kPieces = kIsSplit<Element> ? 2 : 1;
  static constexpr int kSteps = kColumns / kWgmmaDepth;
  uint32_t pieces[kPieces][kSteps][4];

  // Sets elements i and i + 1 of the accumulator layout.
  __device__ __forceinline__ void set(int i, float first, float second) {
    if constexpr (kIsSplit<Element>) {
      split(first, second, pair(kHi, i), pair(kLo, i));
    } else {
      pair(kHi, i) = pack<Element>(first, second);
    }
  }

  __device__ __forceinline__ uint32_t& pair(int piece, int i) {
    return pieces[piece][i / 8][i / 2 % 4];
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kPieces * kSteps; ++i) ptx::pin_registers(pieces[i / kSteps][i % kSteps]);
  }
};

// Issues one matrix product as calls of issue(piece of A, piece of B, step, whether not the first),
// with the small terms first.
template <class Element, int kSteps, class Issue>
__device__ __forceinline__ void issue_product(Issue issue) {
  constexpr int kTerms = kIsSplit<Element> ? 3 : 1;
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kTerms * kSteps; ++i) {
    const int term = i / kSteps;
    issue(kTerms > 1 && term == 0 ? kLo : kHi, term == 1 ? kLo : kHi, i % kSteps, i > 0);
  }
  ptx::wgmma_commit();
}
