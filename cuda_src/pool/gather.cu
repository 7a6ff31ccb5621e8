// The gradient of max pooling for any geometry, from the winners that scan.cu found:
//
//   dx[p, y, x] = sum of dy[p, r, c] over the windows (r, c) whose winner is (y, x)
//
// winners and dy are [planes, H', W'], and dx is [planes, H, W]. A thread takes one pixel and adds
// its windows in row order, so there are no atomics and the bits never vary. Index arithmetic
// bounds the speed.
#include "common/thread.cuh"
#include "pool/window.cuh"
#include "ptx/grid.cuh"

using T = ELEMENT;

extern "C" __global__ void maxpool_gather(const int* winners, const T* dy, T* dx, Cells pixels,
                                          Window window) {
  const int64_t index = thread_in_grid();
  const Place place = pixels.place(index);
  ptx::wait_for_prior_grid();
  if (index >= pixels.count) return;

  const int64_t start = place.plane * window.outputs();
  const auto winner_of = [&](int row, int column) {
    return winners[start + row * window.across.output + column];
  };
  dx[index] = narrow<T>(gather_gradient(dy + start, window, place.row, place.column, winner_of));
}
