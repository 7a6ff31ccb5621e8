// What the kernels for small windows share. Their geometry is known at compile time, so a thread
// keeps a patch of the plane in registers and every index into it is a constant.
//
// A patch is ROWS x COLUMNS windows, or that many strides of pixels. Along each axis a window has
// SIZE pixels with no dilation, moves by STRIDE, and starts BEFORE pixels outside the image.
// X_VECTOR and Y_VECTOR are the widest accesses that the widths of the image and output allow.
#pragma once

#include "common/vector.cuh"
#include "pool/window.cuh"
#include "ptx/compare.cuh"

using T = ELEMENT;

// One axis of a patch. Windows and pixels are counted from its corner.
struct Axis {
  int windows;
  int size;
  int stride;
  int before;

  __host__ __device__ constexpr int pixels() const { return windows * stride; }
  __host__ __device__ constexpr int start_of(int window) const { return window * stride - before; }

  // The pixels that a run of windows reads.
  __host__ __device__ constexpr Range read_by(Range run) const {
    return {start_of(run.first), start_of(run.last) + size - 1};
  }
};

constexpr Axis kDown = {ROWS, SIZE_H, STRIDE_H, BEFORE_H};
constexpr Axis kAcross = {COLUMNS, SIZE_W, STRIDE_W, BEFORE_W};
static_assert(kDown.before < kDown.size && kAcross.before < kAcross.size);
static_assert(kAcross.pixels() % X_VECTOR == 0 && kAcross.windows % Y_VECTOR == 0);

// A matrix in global memory, seen from the corner of a patch.
template <class Element>
struct View {
  Element* corner;
  int top;
  int left;
  int height;
  int width;

  __device__ __forceinline__ View(Element* planes, int64_t plane, int top, int left, int height,
                                  int width)
      : corner(planes + plane * (height * width) + (top * width + left)),
        top(top),
        left(left),
        height(height),
        width(width) {}

  __device__ __forceinline__ bool has(int row, int column) const {
    return unsigned(top + row) < unsigned(height) && unsigned(left + column) < unsigned(width);
  }

  __device__ __forceinline__ Element* at(int row, int column) const {
    return corner + row * width + column;
  }

  // Writes kCount values from the start of a row, but for those outside the matrix.
  template <int kVector, int kCount>
  __device__ __forceinline__ void store(int row, const float (&values)[kCount]) const {
#pragma unroll
    for (int column = 0; column < kCount; column += kVector)
      if (has(row, column)) Vector<T, kVector>::of(values + column).store(at(row, column));
  }
};

// kCount adjacent elements of a row, from a column that is a multiple of kVector, as they were
// loaded. The matrix's width is a multiple of kVector too, so a vector is wholly in or out.
template <int kCount, int kVector>
struct Run {
  Vector<T, kVector> vectors[kCount ? kCount / kVector : 1];

  __device__ __forceinline__ void load(const View<const T>& view, int row, int first, float fill) {
    float fills[kVector];
#pragma unroll
    for (float& value : fills) value = fill;
#pragma unroll
    for (int i = 0; i < kCount / kVector; ++i) {
      const int column = first + i * kVector;
      vectors[i] = Vector<T, kVector>::of(fills);
      if (view.has(row, column)) vectors[i] = Vector<T, kVector>::load(view.at(row, column));
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    return vectors[i / kVector][i % kVector];
  }
};

// The narrowest access of at most `widest` elements that covers a halo in the fewest loads.
constexpr int halo_vector(int halo, int widest) {
  return widest > 1 && widest / 2 >= halo ? halo_vector(halo, widest / 2) : widest;
}

// Rows kRows and columns kColumns of a matrix, of which columns [0, kOwn) belong to this thread and
// move in vectors. The halo on either side belongs to its neighbours, so it comes from the cache.
template <Range kRows, Range kColumns, int kOwn, int kVector>
class Patch {
  static constexpr int kPast = kColumns.last < kOwn ? 0 : kColumns.last + 1 - kOwn;
  static constexpr int kLeftVector = halo_vector(-kColumns.first, kVector);
  static constexpr int kRightVector = halo_vector(kPast, kVector);
  static constexpr int kLeft = ceil_div(-kColumns.first, kLeftVector) * kLeftVector;
  static constexpr int kRight = ceil_div(kPast, kRightVector) * kRightVector;

  struct Row {
    Run<kLeft, kLeftVector> left;
    Run<kOwn, kVector> own;
    Run<kRight, kRightVector> right;
  } rows[kRows.last - kRows.first + 1];

 public:
  // Elements outside the matrix read as `fill`.
  __device__ __forceinline__ Patch(const View<const T>& view, float fill) {
#pragma unroll
    for (int row = kRows.first; row <= kRows.last; ++row) {
      rows[row - kRows.first].own.load(view, row, 0, fill);
      rows[row - kRows.first].left.load(view, row, -kLeft, fill);
      rows[row - kRows.first].right.load(view, row, kOwn, fill);
    }
  }

  __device__ __forceinline__ float operator()(int row, int column) const {
    const Row& found = rows[row - kRows.first];
    if (column < 0) return found.left[column + kLeft];
    return column < kOwn ? found.own[column] : found.right[column - kOwn];
  }
};

// The pixels that the windows in kRows and kColumns read.
template <Range kRows, Range kColumns>
using Pixels = Patch<kDown.read_by(kRows), kAcross.read_by(kColumns), kAcross.pixels(), X_VECTOR>;

// The maximum of `value_at(pixel)` along one axis of a window. Where adjacent windows ask for the
// same line, the compiler computes it only once.
template <Axis kAxis, class ValueAt>
__device__ __forceinline__ float line_max(int window, ValueAt value_at) {
  const int start = window * kAxis.stride - kAxis.before;
  float best = value_at(start);
#pragma unroll
  for (int tap = 1; tap < kAxis.size; ++tap) best = ptx::max_or_nan(best, value_at(start + tap));
  return best;
}

// x or dx, and y or dy, from the corner of the patch at `place`.
template <class Element>
__device__ __forceinline__ View<Element> image_view(Element* planes, const Window& window,
                                                    Place place) {
  return {planes,
          place.plane,
          place.row * (ROWS * STRIDE_H),
          place.column * (COLUMNS * STRIDE_W),
          window.down.image,
          window.across.image};
}

template <class Element>
__device__ __forceinline__ View<Element> output_view(Element* planes, const Window& window,
                                                     Place place) {
  return {planes,
          place.plane,
          place.row * ROWS,
          place.column * COLUMNS,
          window.down.output,
          window.across.output};
}
