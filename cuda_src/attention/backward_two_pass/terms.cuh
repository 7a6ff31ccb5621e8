// What the launches of the two-pass backward hand to each other in global memory.
#pragma once

#include "common/numeric.cuh"

// The terms of two adjacent queries, with which
//
//   W = 2^(score + offset) * weight,   dS = W * (dO V^T - delta),   dV = W^T dO.
//
// In 16 bits the weight is left out, and W is P. In float32 each row of dO is scaled into [1, 2),
// and so is its delta. The weight undoes that, and also divides by the row's sum of P, which would
// be 1 but for the rounding of lse.
struct alignas(8) Terms {
  float offset[2], delta[2], weight[2];
};

// About 64 split rows of Q and dO, or of K and V. A unit is the true size of a scaled 1.
struct alignas(16) SlabNote {
  float scored_unit, weighted_unit;
  int faint;  // Whether a row or channel that is not zero lies wholly below the split's range.
};

// What the kernel by query tells the one by key about 64 queries in float32. Their stored terms are
// scaled so that W and dS come out in the split's range, and these units allow for that.
struct alignas(16) QueryNote {
  float scored_unit, weighted_unit;  // Of Q in S, and of dO in dP.
  float dk_unit, dv_unit;            // Of the products dS^T Q and W^T dO.
};
