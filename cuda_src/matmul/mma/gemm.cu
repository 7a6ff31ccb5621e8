// C = A * B (+ bias) through mma.sync, from sm_75 up: matmul, and convolution as an implicit GEMM.
//
// The work tiles, the float32 split and the epilogue are those of hopper/gemm.cu. Here every warp
// both copies and multiplies, in a multistage mainloop with one barrier for each step. Two blocks
// share a multiprocessor where they fit, so that one's epilogue overlaps the other's products. The
// epilogue reuses the stages' memory.
//
// Bound by the tensor cores and by the bandwidth of shared memory.
//
// Macros: those of the headers; WARP_ROWS and WARP_COLUMNS, a warp's share of the tile; RESIDENT,
// the blocks on a multiprocessor; MMA_DEPTH, which is 8 on sm_75 and otherwise 16.
#include "common/shared.cuh"
#include "common/thread.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/mma/loader.cuh"
#include "matmul/stream_k.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"

constexpr int kWarpRows = WARP_ROWS, kWarpColumns = WARP_COLUMNS, kStages = STAGES;
constexpr int kWarpsAcross = kColumns / kWarpColumns, kWarps = kRows / kWarpRows * kWarpsAcross;
constexpr int kThreads = kWarps * kWarp, kBlocks = kWarpRows / kFragmentRows;
constexpr int kGroup = 32;  // In float32, so many columns' products are in flight at once.
constexpr int kFlagBarrier = 1;
static_assert(!kSplit || kWarpsAcross == 1, "no two warps split the same rows");

struct Params {
  Tensor a, b;
  int x_bits;  // See Windows.
  RowDescales a_descales;
  FixUp<kWarps * kBlocks, kWarpColumns / 2> fix_up;
  Schedule schedule;
  Output output;
  int independent;  // Whether the launch in front is a GEMM that has waited for this one's inputs.
};

struct Stage {
  TileA a;
  TileB b;
};

struct SharedStorage {
  union {
    Stage stages[kStages];
    struct {
      Staging staging[kWarps];
      TileTable table;
      int votes[kWarps];
    } epilogue;
  };
};

// The copies of one work tile, a step at a time.
class Loader {
  static constexpr int kLinesA = kAKMajor ? kRows : kDepth, kLinesB = kBKMajor ? kColumns : kDepth;

 public:
  __device__ __forceinline__ Loader(const Params& p, const WorkTile& work)
      : p_(p), step_(p.schedule, work), left_(work.steps), windows_(p.x_bits) {
    if constexpr (kSumsTaps) windows_.seek(p.a, p.schedule.gather, work.row);
  }

  __device__ __forceinline__ void load_next(Stage& stage) {
    if (left_-- > 0) {
      if constexpr (kGather && !kSumsTaps)
        windows_.seek(p_.a, p_.schedule.gather, step_.a(0).outer);
      if constexpr (kGather) {
#pragma unroll
        for (int panel = 0; panel < TileA::kPanels; ++panel)
          windows_.load(stage.a.panel(panel), p_.a, step_.a(panel));
      } else {
        load_panels<T, kLinesA, kThreads>(stage.a, p_.a, step_.a(0));
      }
      load_panels<Operand, kLinesB, kThreads>(stage.b, p_.b, step_.b(0));
      step_.advance();
    }
    if constexpr (kAsync) ptx::copy_commit();
  }

 private:
  const Params& p_;
  StepIterator step_;
  int left_;
  Windows<kLinesA, kThreads> windows_;
};

// Loads step k of the 16 lines (rows of A, columns of B) that start `line` past the warp's `first`,
// as four 8x8 matrices. A's go down the lines first, and B's along the sum first.
template <bool kKMajor, bool kLinesFirst, class AnyTile>
__device__ __forceinline__ void load_fragments(uint32_t (&x)[4], AnyTile& tile, int first, int line,
                                               int k) {
  constexpr int kItem = sizeof(Operand);
  const unsigned lane = threadIdx.x % kWarp, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
  const unsigned own_line = first + (kLinesFirst ? low : high), term = kLinesFirst ? high : low;
  if constexpr (kKMajor) {
    const unsigned own = AnyTile::offset(own_line + lane % 8, term * kItem);
    ptx::load_matrices(x, &tile.template at<uint4>(own, line, k * kMmaK * kItem));
  } else {
    const unsigned own = AnyTile::offset(term + lane % 8, own_line * kItem);
    ptx::load_matrices_transposed(x, &tile.template at<uint4>(own, k * kMmaK, line * kItem));
  }
}

// A warp's share of one work tile.
struct Consumer {
  int top, left;
  float sums[kBlocks][kWarpColumns / 2] = {};
  RowTotals totals[kBlocks] = {};
  float descales[kBlocks][2] = {};  // Those of the step, if A was split ahead.

  __device__ __forceinline__ void multiply(Stage& stage) {
#pragma unroll
    for (int k = 0; k < kDepthSteps; ++k) {
      uint32_t b[kWarpColumns / kMmaK][4];
#pragma unroll
      for (int j = 0; j < kWarpColumns / kMmaK; ++j)
        load_fragments<kBKMajor, false>(b[j], stage.b.pieces[kHi], left, j * kMmaK, k);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        uint32_t a[4];
        load_fragments<kAKMajor, true>(a, stage.a, top, block * kFragmentRows, k);
        ptx::mma<Operand, MMA_DEPTH>(sums[block], a,
                                     reinterpret_cast<uint32_t (&)[kWarpColumns / 4]>(b));
      }
    }
  }

  // Loads the pieces of A that pack.cu has made, or makes them.
  __device__ __forceinline__ void load_pieces(SplitRows& a, TileA& tile, int block,
                                              bool with_sums) {
    if constexpr (kSplitAhead) {
#pragma unroll
      for (int i = 0; i < kPieces * kDepthSteps; ++i)
        load_fragments<kAKMajor, true>(
            a.pieces[i / kDepthSteps][i % kDepthSteps], tile, piece_line(top),
            i / kDepthSteps * kPanelB + block * kFragmentRows, i % kDepthSteps);
      a.descales[0] = descales[block][0], a.descales[1] = descales[block][1];
    } else {
      float values[SplitRows::kValues];
      SplitRows::load(values, tile, top, block);
      a.split(values);
      if (with_sums) totals[block].add_values(values);
    }
    totals[block].add_descales(a.descales);
  }

  // The three products of a group of columns start from zero, and are descaled as they join the
  // sums. The next step's loads start from inside, where products hide their address arithmetic.
  template <class LoadDescales, class LoadTiles>
  __device__ __forceinline__ void multiply_pieces(Stage& stage, bool with_sums,
                                                  LoadDescales load_descales,
                                                  LoadTiles load_tiles) {
    SplitRows a[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) load_pieces(a[block], stage.a, block, with_sums);
    load_descales();
#pragma unroll
    for (int column = 0; column < kWarpColumns; column += kGroup) {
      uint32_t b[kPieces][kDepthSteps][kGroup / kMmaK][4];
#pragma unroll
      for (int i = 0; i < kPieces * kDepthSteps; ++i)
#pragma unroll
        for (int j = 0; j < kGroup / kMmaK; ++j)
          load_fragments<kBKMajor, false>(b[i / kDepthSteps][i % kDepthSteps][j],
                                          stage.b.pieces[i / kDepthSteps], 0, column + j * kMmaK,
                                          i % kDepthSteps);
      float products[kBlocks][kGroup / 2] = {};
      for_each_term<T, kDepthSteps>([&](int a_piece, int b_piece, int k, bool) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          ptx::mma<Operand, MMA_DEPTH>(products[block], a[block].pieces[a_piece][k],
                                       reinterpret_cast<uint32_t (&)[kGroup / 4]>(b[b_piece][k]));
      });
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        a[block].accumulate(sums[block] + column / 2, products[block]);
      if (column == (kWarpColumns > kGroup ? kGroup : 0)) load_tiles();
    }
  }
};

__device__ __forceinline__ void mainloop(Consumer& consumer, ColumnSums<kThreads>& column_sums,
                                         Stage (&stages)[kStages], const Params& p,
                                         const WorkTile& work) {
  Loader loader(p, work);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) loader.load_next(stages[stage]);
  const DescaleReader descales(p.a_descales, p.schedule, work, consumer.top);
  const auto load_descales = [&](int step) {
#pragma unroll
    for (int block = 0; block < kBlocks && kSplitAhead; ++block) {
      if (step < work.steps) descales.read(consumer.descales[block], step, block);
    }
  };
  load_descales(0);
  constexpr bool kLoadsLate = kSplit && kAsync;
  int reading = 0, writing = kStages - 1;
#pragma unroll 1
  for (int i = 0; i < work.steps; ++i) {
    if constexpr (kStages > 1) ptx::copy_wait<kStages - 2>();
    __syncthreads();
    if constexpr (!kLoadsLate) loader.load_next(stages[writing]);
    if constexpr (kStages == 1) __syncthreads();
    if constexpr (kSplit) {
      consumer.multiply_pieces(
          stages[reading], sums_rows(work), [&] { load_descales(i + 1); },
          [&] {
            if constexpr (kLoadsLate) loader.load_next(stages[writing]);
          });
    } else {
      consumer.multiply(stages[reading]);
    }
    if (sums_columns(work)) column_sums.add(stages[reading].b, threadIdx.x);
    writing = reading;
    reading = reading + 1 == kStages ? 0 : reading + 1;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT)
    matmul_mma(const __grid_constant__ Params p) {
  SharedStorage& shared = block_shared<SharedStorage>();
  auto& [staging, table, votes] = shared.epilogue;
  const int warp = warp_index();
  p.independent ? ptx::overlap_prior_grid() : ptx::wait_for_prior_grid();
  ptx::launch_dependents();

  bool failed = false;
  for (const WorkTile work : WorkTiles(p.schedule)) {
    Consumer consumer{warp / kWarpsAcross * kWarpRows, warp % kWarpsAcross * kWarpColumns};
    ColumnSums<kThreads> column_sums;
    mainloop(consumer, column_sums, shared.stages, p, work);

#pragma unroll
    for (int block = 0; block < kBlocks && kStreamK; ++block)
      p.fix_up.pass(consumer.sums[block], consumer.totals[block], work, warp * kBlocks + block);
    __syncthreads();
    if (work.gives) continue;

    table.fill_columns<kThreads>(p.output, p.schedule, work, threadIdx.x);
    table.fill_rows<kThreads>(p.output, p.schedule, work, threadIdx.x);
    __syncthreads();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      failed |= epilogue(consumer.sums[block], consumer.totals[block], p.output, table,
                         staging[warp], work, consumer.top + block * kFragmentRows, consumer.left);
    if (sums_columns(work)) column_sums.store(p.output, table, work, threadIdx.x);
    __syncthreads();
  }
  if (kChecked) publish_flag(failed, votes, p.output.flags, kFlagBarrier);
  if (p.independent) ptx::wait_for_prior_grid();
}
