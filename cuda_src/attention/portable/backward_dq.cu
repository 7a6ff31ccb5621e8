// dQ, as backward.cuh describes. A block keeps Q and dO in shared memory and streams the keys.
//
// delta is the mean of dP under P, which is known only after the last step. So dS is taken about
// the mean so far, and what was summed moves with that mean: by its change times the keys' sum
// under P. Where one key takes all the weight this is exact, as an estimate from dO and O would not
// be.
#include "attention/portable/backward.cuh"

struct Params {
  Inputs inputs;
  Tensor<const T> d_o;
  Tensor<T> dq;
  Row* rows;
  const HeadCheck* checks;
  int* fallback;  // With `checks`, this reports which key heads failed.
};

__device__ __forceinline__ void find_dq(const Params& params, Head head, int top) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(ptx::dynamic_shared());
  const Inputs& inputs = params.inputs;
  const Shape& shape = inputs.shape;
  const Sequence sequence = Sequence::of<true>(shape, head.entry);
  const Rows& queries = sequence.queries;
  if (top >= queries.count) return;
  const Scores<false> scores{inputs, sequence.band(), head, top};
  const auto k = matrix_of(inputs.k, head.of_keys(shape), sequence.keys, shape.head_dim);
  const auto v = matrix_of(inputs.v, head.of_keys(shape), sequence.keys, shape.value_dim);

  Tiles::stage(shared.scored, matrix_of(inputs.q, head, queries, shape.head_dim), top, 0);
  Tiles::stage(shared.weighted, matrix_of(params.d_o, head, queries, shape.value_dim), top, 0);

  Tiles::Sums sums = {}, key_sums = {};
  float delta[kLaneRows] = {}, dp_sum[kLaneRows] = {}, ds_sum[kLaneRows] = {};
  RunningSoftmax softmax;
  const BlockRange steps = scores.steps();
  for (int first = steps.first * kStep; first < steps.end * kStep; first += kStep) {
    Tiles::Dots p, slope, ds;
    multiply(p, slope, ds, shared, scores, k, v, first);
    float old_total[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      old_total[i] = softmax.total[i];
#pragma unroll
      for (int j = 0; j < kLaneSteps; ++j) ds[i][j] = p[i][j] == -INFINITY ? 0.f : ds[i][j];
    }
    softmax.update(p);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      float terms[kLaneSteps];
#pragma unroll
      for (int j = 0; j < kLaneSteps; ++j) terms[j] = p[i][j] * ds[i][j];
      dp_sum[i] = fmaf(dp_sum[i], softmax.keep[i], Tiles::lane_sum(terms));
      const float mean =
          Tiles::row_sum(dp_sum[i]) * inverse_or_zero(Tiles::row_sum(softmax.total[i]));
      const float move = softmax.keep[i] == 0.f ? 0.f : delta[i] - mean;
      delta[i] = mean;
#pragma unroll
      for (int j = 0; j < Tiles::kLaneWidth; ++j)
        sums[i][j] = fmaf(move, key_sums[i][j], sums[i][j]);
#pragma unroll
      for (int j = 0; j < kLaneSteps; ++j) ds[i][j] = p[i][j] * (ds[i][j] - mean);
      ds_sum[i] =
          fmaf(fmaf(move, old_total[i], ds_sum[i]), softmax.keep[i], Tiles::lane_sum(ds[i]));
#pragma unroll
      for (int j = 0; j < kLaneSteps; ++j) ds[i][j] *= slope[i][j], p[i][j] *= slope[i][j];
    }
    Tiles::add_product(sums, softmax.keep, ds, shared.weights, shared.panel, k, first);
    Tiles::add_product(key_sums, softmax.keep, p, shared.weights, shared.panel, k, first);
  }

  // What a row of dS still sums to is the rounding of delta.
  float factor[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    const float inverse = inverse_or_zero(Tiles::row_sum(softmax.total[i]));
    const float error = Tiles::row_sum(ds_sum[i]) * inverse;
#pragma unroll
    for (int j = 0; j < Tiles::kLaneWidth; ++j) sums[i][j] -= error * key_sums[i][j];
    factor[i] = inverse * shape.scale;
    const int query = top + Tiles::row(i);
    if (Tiles::column_lane() == 0 && query < queries.count)
      params.rows[sequence.lse_row(shape, head) + query] = {softmax.largest[i], delta[i] + error,
                                                            inverse};
  }
  Tiles::store(matrix_of(params.dq, head, queries, shape.head_dim), top, sums, factor);
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads)
    attention_backward_dq_portable(const __grid_constant__ Params params) {
  const Shape& shape = params.inputs.shape;
  const auto due = [&](Head head, int top) {
    const int key_head = head.of_keys(shape).among(shape.kv_heads);
    const bool failed = params.checks[key_head].failed();
    if (top == 0 && head.index % shape.group == 0) params.fallback[key_head] = failed;
    return failed;
  };
  ptx::launch_dependents();
  for_each_tile(shape, shape.heads, shape.queries, params.checks != nullptr, due,
                [&](Head head, int top) { find_dq(params, head, top); });
}
