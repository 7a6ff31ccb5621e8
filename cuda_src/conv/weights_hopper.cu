// Partial sums of a convolution's dW and dbias on Hopper's tensor cores, straight from NCHW.
//
//   dw[f, c, t] = sum over b, o of dy[b, f, o] * x[b, c, o * stride + t * dilation - before]
//
// This is a product of [filters, pixels] by [pixels, terms], a term being a channel and a tap. A
// block takes, in turn, tiles of FILTERS by 256 - FILTERS terms over one part of the pixels.
// join_parts.cu finishes the sums.
//
// A stage is 256 rows of 64 pixels, dy's rows first. Eight warps fill 32 rows each, a lane taking
// two pixels; the taps of a channel are neighbours, so L1 serves most of them. float32 gets a scale
// for each row and stage. Two warpgroups multiply, and those of a filter's first tile also add up
// dy's rows for dbias.
//
// Needs one group, a filter of at most 15x15, and under 2^31 output pixels and elements in an
// image. Bound by memory on large images, and otherwise by the path through L1 and shared memory.
//
// Macros: ELEMENT; FILTERS, 64 or 128.
#include "common/reduce.cuh"
#include "conv/hopper.cuh"

constexpr int kRows = kThreads - kConsumers, kFilters = FILTERS, kTerms = kRows - kFilters;
constexpr int kStages = kSplit ? 2 : 4;  // What shared memory leaves to L1 holds loads in flight.

// The warpgroups lie one above the other, or side by side when there are few filters.
constexpr bool kStacked = kFilters == 2 * kWgmmaRows;
constexpr int kSpan = kStacked ? kTerms : kTerms / 2;
static_assert(kStacked || kFilters == kWgmmaRows);

struct Schedule {
  Raster raster;
  Divisor term_tiles, filter_tiles;
  int items;
  int paired;  // 1 if a lane's two pixels are adjacent, which needs planes of even size.
};

struct Item {
  int first_term, first_filter, part, first_pixel, end_pixel;
};

__device__ __forceinline__ Item find_item(const Schedule& s, const Partials& partials, int index) {
  const int term_tile = peel(index, s.term_tiles), filter_tile = peel(index, s.filter_tiles);
  const int pixels = partials.pixels;
  return {term_tile * kTerms, filter_tile * kFilters, index, index * pixels,
          min((index + 1) * pixels, s.raster.pixels)};
}

struct Shared {
  Tile<kRows, kPanelBytes> tiles[kStages][kPieces];
  float scales[kStages][kRows];
  float largest_scales[kRows];
  Term terms[kRows];
  Signal<kStages> full, free;
  int votes[kConsumerWarps];
};
static_assert(sizeof(Shared) <= sizeof(Shared::tiles) + 8 * 1024, "the plan reserves this much");

// A lane's two pixels of one row.
using Pair = std::conditional_t<kSplit, float2, uint32_t>;

__device__ __forceinline__ float2 join(float first, float second) {
  return make_float2(first, second);
}

__device__ __forceinline__ uint32_t join(uint16_t first, uint16_t second) {
  return __byte_perm(first, second, 0x5410);
}

__device__ __forceinline__ void store_rows(Shared& shared, int stage, int first_row,
                                           const uint32_t (&pairs)[kWarp]) {
#pragma unroll
  for (int r = 0; r < kWarp; ++r)
    shared.tiles[stage][0].at<uint32_t>(first_row + r, threadIdx.x % kWarp * 4) = pairs[r];
}

__device__ __forceinline__ void store_rows(Shared& shared, int stage, int first_row,
                                           const float2 (&pairs)[kWarp]) {
  const int lane = threadIdx.x % kWarp;
  Vector<float> scales;
#pragma unroll
  for (int r = 0; r < kWarp; ++r) {
    const float own = fmaxf(fabsf(pairs[r].x), fabsf(pairs[r].y));
    const SplitScale scale =
        split_scale(bit_cast<float>(__reduce_max_sync(kAllLanes, bit_cast<unsigned>(own))));
    split(pairs[r].x * scale.up, pairs[r].y * scale.up,
          shared.tiles[stage][0].at<uint32_t>(first_row + r, lane * 4),
          shared.tiles[stage][kPieces - 1].at<uint32_t>(first_row + r, lane * 4));
    scales.words[r % 4] = scale.down;
    if (r % 4 == 3 && lane == 0) scales.store(&shared.scales[stage][first_row + r - 3]);
  }
}

// Fills one warp's rows for one item. `read(pairs, first, second)` takes the lane's two pixels.
template <class Read>
__device__ __forceinline__ void fill_stages(Shared& shared, Cursor<kStages>& ring,
                                            const Schedule& s, Item item, int first_row,
                                            Read&& read) {
  const int own = threadIdx.x % kWarp << s.paired;
  for (int first = item.first_pixel; first < item.end_pixel; first += kChunk) {
    Pair pairs[kWarp];
    read(pairs, s.raster[first + own], s.raster[first + own + (s.paired ? 1 : kWarp)]);
    const auto place = ring.take();
    shared.free.wait_previous_lap(place);
    store_rows(shared, place.stage, first_row, pairs);
    ptx::fence_async_proxy();
    shared.full.arrive(place);
  }
}

// `g` describes the warp's tensor: dy is an image under a 1x1 filter.
__device__ __forceinline__ void load_rows(Shared& shared, const Word* images, const Geometry& g,
                                          const Schedule& s, const Partials& partials,
                                          int first_row) {
  const int plane = g.image_plane();
  const bool pointwise = g.taps() == 1 && g.y.before == 0 && g.x.before == 0 &&
                         (g.y.output - 1) * g.y.stride < g.y.image &&
                         (g.x.output - 1) * g.x.stride < g.x.image;
  const bool adjacent = s.paired && g.y.stride == 1 && g.x.stride == 1;
  Cursor<kStages> ring;
  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, partials, index);
    const int first =
        first_row + (first_row < kFilters ? item.first_filter : item.first_term - kFilters);
    const int left = g.channels * g.taps() - first;
    const auto fill = [&](auto&& read) { fill_stages(shared, ring, s, item, first_row, read); };
    const auto locate = [&](Pixel pixel) {
      return images + int64_t(pixel.image) * (g.channels * plane) +
             (first * plane + pixel.y * g.y.stride * g.x.image + pixel.x * g.x.stride);
    };

    if (left <= 0) {
      // Nothing reads the sums of these rows.
      for (int pixel = item.first_pixel; pixel < item.end_pixel; pixel += kChunk) {
        const auto place = ring.take();
        shared.free.wait_previous_lap(place);
        shared.full.arrive(place);
      }
    } else if (left < kWarp || !pointwise) {
      __syncwarp();
      shared.terms[first_row + threadIdx.x % kWarp] = Term::of(g, first + threadIdx.x % kWarp);
      __syncwarp();
      fill([&](Pair(&pairs)[kWarp], Pixel one, Pixel other) {
        const Window windows[2] = {Window::of(images, g, one), Window::of(images, g, other)};
#pragma unroll
        for (int r = 0; r < kWarp; ++r) {
          const Term term = shared.terms[first_row + r];
          pairs[r] = join(windows[0][term], windows[1][term]);
        }
      });
    } else if (adjacent) {
      fill([&](Pair(&pairs)[kWarp], Pixel one, Pixel) {
        const Pair* from = reinterpret_cast<const Pair*>(locate(one));
#pragma unroll
        for (int r = 0; r < kWarp; ++r)
          pairs[r] = one.image < g.batch ? planes_on(from, r, plane) : Pair{};
      });
    } else {
      fill([&](Pair(&pairs)[kWarp], Pixel one, Pixel other) {
        const Word* from[2] = {locate(one), locate(other)};
#pragma unroll
        for (int r = 0; r < kWarp; ++r)
          pairs[r] = join(one.image < g.batch ? planes_on(from[0], r, plane) : Word{},
                          other.image < g.batch ? planes_on(from[1], r, plane) : Word{});
      });
    }
  }
}

// kBiasLanes adjacent consumers share a row of dy.
constexpr int kBiasLanes = kConsumers / kFilters;

__device__ __forceinline__ float sum_row_share(Shared& shared, int stage) {
  constexpr int kShareBytes = kPanelBytes / kBiasLanes;
  const int row = threadIdx.x / kBiasLanes, start = threadIdx.x % kBiasLanes * kShareBytes;
  float sum = 0.0f;
#pragma unroll
  for (int piece = kPieces - 1; piece >= 0; --piece)
#pragma unroll
    for (int byte = 0; byte < kShareBytes; byte += sizeof(Vector<Piece>)) {
      const auto v = Vector<Piece>::load(&shared.tiles[stage][piece].at<Piece>(row, start + byte));
      sum += ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
    }
  return kSplit ? sum * shared.scales[stage][row] : sum;
}

__device__ __forceinline__ void consume(Shared& shared, const Partials& partials, int* flags,
                                        int filters, const Schedule& s, int warp) {
  const int lane = threadIdx.x % kWarp, warpgroup = warp / 4;
  const int top = kStacked ? warpgroup * kWgmmaRows : 0;
  const int left = kFilters + (kStacked ? 0 : warpgroup * kSpan);
  // The stage's rows for sums[4j + 2h + e] are own_row + 8h and own_column + 8j + e.
  const int own_row = top + warp % 4 * 16 + lane / 4, own_column = left + 2 * (lane % 4);
  Cursor<kStages> ring;
  bool failed = false;

  for (int index = blockIdx.x; index < s.items; index += gridDim.x) {
    const Item item = find_item(s, partials, index);
    const bool with_bias = partials.with_bias && item.first_term == 0;
    float sums[kSpan / 2] = {}, bias = 0.0f, largest_scale = 0.0f;

    for (int first = item.first_pixel; first < item.end_pixel; first += kChunk) {
      const auto place = ring.take();
      const auto& tiles = shared.tiles[place.stage];
      float own[kSpan / 2];
      float (&d)[kSpan / 2] = kSplit ? own : sums;
      const auto issue = [&](int dy_piece, int x_piece, bool accumulate) {
#pragma unroll
        for (int byte = 0; byte < kPanelBytes; byte += kWgmmaDepth * sizeof(Piece))
          ptx::wgmma<Piece, ptx::Major::K, ptx::Major::K>(d, tiles[dy_piece].operand(top, byte),
                                                          tiles[x_piece].operand(left, byte),
                                                          accumulate || byte > 0);
      };
      shared.full.wait(place);
      ptx::pin_registers(d);
      ptx::wgmma_fence();
      if constexpr (kSplit) {
        issue(kPieces - 1, 0, false);
        issue(0, kPieces - 1, true);
      }
      issue(0, 0, true);
      ptx::wgmma_commit();
      if (with_bias) bias += sum_row_share(shared, place.stage);
      ptx::wgmma_wait<0>();
      ptx::pin_registers(d);

      if constexpr (kSplit) {
        const float* scales = shared.scales[place.stage];
        const float rows[2] = {scales[own_row], scales[own_row + 8]};
        largest_scale = fmaxf(largest_scale, scales[threadIdx.x]);
#pragma unroll
        for (int j = 0; j < kSpan / 8; ++j) {
          const auto columns = Vector<float, 2>::load(scales + own_column + 8 * j);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums[4 * j + i] = fmaf(d[4 * j + i] * rows[i / 2], columns[i % 2], sums[4 * j + i]);
        }
      }
      shared.free.arrive(place);
    }

    if constexpr (kSplit) {
      ptx::named_sync(kConsumerBarrier, kConsumers);
      shared.largest_scales[threadIdx.x] = largest_scale;
      ptx::named_sync(kConsumerBarrier, kConsumers);
    }
    const auto line = [&](int row) {
      return partials.sums +
             (int64_t(item.part) * filters + item.first_filter + row) * partials.pitch;
    };
    const int first_term = item.first_term + own_column - kFilters;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = own_row + 8 * h;
      const int terms = item.first_filter + row < filters ? partials.terms - first_term : 0;
      float* to = line(row) + first_term;
      RowCheck check;
#pragma unroll
      for (int j = 0; j < kSpan / 8; ++j) {
        const float* pair = &sums[4 * j + 2 * h];
        if (8 * j + 1 < terms) Vector<float, 2>::of(pair).store(to + 8 * j);
        if (8 * j + 1 == terms) to[8 * j] = pair[0];
#pragma unroll
        for (int e = 0; e < 2; ++e)
          if (kSplit && 8 * j + e < terms)
            check.add(pair[e], shared.largest_scales[row],
                      shared.largest_scales[own_column + 8 * j + e]);
      }
      if constexpr (kSplit) failed |= check.failed();
    }
    bias = lanes_sum<kBiasLanes>(bias);
    const int bias_row = threadIdx.x / kBiasLanes;
    if (with_bias && threadIdx.x % kBiasLanes == 0 && item.first_filter + bias_row < filters)
      line(bias_row)[partials.terms] = bias;
  }
  if constexpr (kSplit) publish_flag(failed, shared.votes, flags);
}

// The two tensors, dy and then x, each with its geometry.
struct Operands {
  const Word* tensors[2];
  Geometry geometries[2];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    conv_weights_hopper(const __grid_constant__ Operands operands,
                        const __grid_constant__ Partials partials, int* flags,
                        const __grid_constant__ Schedule s) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    shared.full.init(kRows / kWarp);
    shared.free.init(kConsumerWarps);
  }
  __syncthreads();
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  if (warp < kConsumerWarps) {
    ptx::claim_registers<kConsumerRegisters>();
    consume(shared, partials, flags, operands.geometries[0].channels, s, warp);
  } else {
    ptx::release_registers<kLoaderRegisters>();
    const int first_row = (warp - kConsumerWarps) * kWarp, which = first_row >= kFilters;
    load_rows(shared, operands.tensors[which], operands.geometries[which], s, partials, first_row);
  }
}
