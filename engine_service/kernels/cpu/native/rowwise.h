// Norms and activations.
#pragma once

#include "ops.h"
#include "simd.h"
#include "workers.h"

constexpr int ROWS_A_TASK = 8;

inline void normalize_row(const float* x, float* y, int width, const Norm& norm) {
  float mean = 0;
  if (norm.centered) {
    Floats total = {};
    for (int i = 0; i < width; i += LANES) total += load_first(x + i, width - i);
    mean = sum(total) / width;
  }
  Floats squares = {};
  for (int i = 0; i < width; i += LANES) {
    Floats centered = lane_numbers() < width - i ? load_first(x + i, width - i) - mean : Floats{};
    squares = fma(centered, centered, squares);
  }
  float scale = 1 / std::sqrt(sum(squares) / width + float(norm.eps));
  for (int i = 0; i < width; i += LANES) {
    Floats value = (load_first(x + i, width - i) - mean) * scale * load_first(norm.weight + i, width - i);
    if (norm.bias) value += load_first(norm.bias + i, width - i);
    store_first(y + i, value, width - i);
  }
}

inline void normalize(const NormalizeOp& op, int rows, Workers& workers) {
  workers.run(ceil_div(rows, ROWS_A_TASK), [&](int task) {
    for (int64_t row = task * ROWS_A_TASK; row < std::min(rows, (task + 1) * ROWS_A_TASK); row++) {
      float* y = op.output + row * op.width;
      for (int64_t run = op.width / op.groups, at = 0; at < op.width; at += run) {
        Norm norm{op.norm.weight + at, op.norm.bias ? op.norm.bias + at : nullptr, op.norm.eps, op.norm.centered};
        normalize_row(op.input + row * op.width + at, y + at, run, norm);
      }
      for (int i = 0; op.residual && i < op.width; i += LANES) {
        int count = op.width - i;
        store_first(y + i, load_first(y + i, count) + load_first(op.residual + row * op.width + i, count), count);
      }
    }
  });
}

INLINE Floats tanh(Floats x) {
  // Near zero the quotient cancels, so a series takes over.
  Floats square = x * x, series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, square, splat(term));
  return square < 0.0625f ? series * x : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

// The normal distribution's share below x, by Abramowitz and Stegun's formula 7.1.26 for erf.
INLINE Floats normal_cdf(Floats x) {
  Floats z = magnitude(x) * 0.70710678f;
  Floats t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f)), series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  Floats tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

INLINE Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case RELU: return x < 0.0f ? Floats{} : x;
    case SILU: return x / (1.0f + exp(-x));
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x / (1.0f + exp(-1.59576912f * fma(0.044715f * x * x, x, x)));
    case TANH: return tanh(x);
    case SIGMOID: return 1.0f / (1.0f + exp(-x));
    case RELU_SQUARED: return x < 0.0f ? Floats{} : x * x;
    default: return x;
  }
}

inline void combine(const CombineOp& op, int rows, Workers& workers) {
  workers.run(ceil_div(rows, ROWS_A_TASK), [&](int task) {
    for (int64_t row = task * ROWS_A_TASK; row < std::min(rows, (task + 1) * ROWS_A_TASK); row++) {
      const float* x = op.input + row * op.input_width + op.first_input;
      for (int i = 0; i < op.width; i += LANES) {
        int count = op.width - i;
        Floats y = activate(op.input_width == 1 ? splat(*x) : load_first(x + i, count), op.activation) * float(op.scale);
        if (op.residual) {
          Floats other = load_first(op.residual + row * op.width + i, count);
          y = op.multiplies ? y * other : y + other;
        }
        store_first(op.output + row * op.width + i, y, count);
      }
    }
  });
}
