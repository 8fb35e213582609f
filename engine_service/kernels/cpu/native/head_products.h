// Products in which each head has a matrix of its own: those on either side of attention over a latent cache.
#pragma once

#include "simd.h"
#include "workers.h"

constexpr int HEAD_PRODUCT_ROWS = 6, HEAD_PRODUCT_VECTORS = REGISTERS == 32 ? 4 : 2;

// The first `width` values of each head of each row.
template <class Value>
struct Heads {
  Value* start;
  int64_t width, head_stride, row_stride;

  INLINE Value* at(int64_t row, int64_t head) const { return start + row * row_stride + head * head_stride; }
};

// Each output is one running sum over the inputs in order.
template <int R>
void project_tile(const Heads<const float>& x, const float* weight, const Heads<float>& y, int first_row, int head, int column) {
  constexpr int V = HEAD_PRODUCT_VECTORS;
  const float *inputs = x.at(first_row, head), *line = weight + head * x.width * y.width + column;
  int left = y.width - column;
  Floats sums[R][V];
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) sums[r][v] = Floats{};
  auto accumulate = [&](auto load_weights) __attribute__((always_inline)) {
    for (int k = 0; k < x.width; k++, line += y.width) {
      Floats weights[V];
      UNROLL for (int v = 0; v < V; v++) weights[v] = load_weights(v * LANES);
      UNROLL for (int r = 0; r < R; r++) {
        Floats value = splat(inputs[r * x.row_stride + k]);
        UNROLL for (int v = 0; v < V; v++) sums[r][v] = fma(value, weights[v], sums[r][v]);
      }
    }
  };
  if (left >= V * LANES) {
    accumulate([&](int at) { return __builtin_prefetch(line + at + V * LANES, 0, 2), load(line + at); });
  } else {
    accumulate([&](int at) { return load_first(line + at, left - at); });
  }
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
    store_first(y.at(first_row + r, head) + column + v * LANES, sums[r][v], left - v * LANES);
  }
}

// `weight` is [heads][x.width][y.width].
inline void project_heads(Heads<const float> x, const float* weight, Heads<float> y, int heads, int rows, Workers& workers) {
  workers.run(heads, [&](int head) {
    for (int row = 0; row < rows; row += HEAD_PRODUCT_ROWS) {
      for (int column = 0; column < y.width; column += HEAD_PRODUCT_VECTORS * LANES) {
        with_constant<HEAD_PRODUCT_ROWS>(rows - row, [&](auto R) { project_tile<R>(x, weight, y, row, head, column); });
      }
    }
  });
}
