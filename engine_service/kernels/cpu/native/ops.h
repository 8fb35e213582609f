// The operators' arguments. ops.py declares the same structures, field for field.
#pragma once

#include <cstdint>

enum Kind : int64_t { LINEAR, NORMALIZE, ATTENTION };
enum Activation : int64_t { NO_ACTIVATION, RELU, SILU, GELU, GELU_TANH, TANH };
enum WeightLayout : int64_t { FLOAT32, FLOAT16, BFLOAT16, INT8, BFLOAT16_DOT };

struct Norm {
  const float* weight;  // Null: no norm.
  const float* bias;
  double eps;
  int64_t centered;
};

struct LinearOp {
  Kind kind;
  const float* input;
  float* output;
  const float* residual;
  const char* weight;
  const float* bias;
  int64_t inputs, outputs, panels;
  int64_t stripe_bytes, panel_bytes, chunk_bytes;  // The strides of the weight's pieces.
  WeightLayout layout;
  Activation activation;
  int64_t gated;
  Norm norm;
};

struct NormalizeOp {
  Kind kind;
  const float* input;
  float* output;
  const float* residual;
  int64_t width;
  Norm norm;
};

struct AttentionOp {
  Kind kind;
  const float* input;
  float* output;
  char* layer_start;  // Of block 0.
  int64_t block_bytes, head_bytes, quantized;
  int64_t heads, kv_heads, head_dim, padded_dim;
  int64_t stores, causal, window;
  double scale, soft_cap;
  const float* distance_bias;
  int64_t reach;
  const float* rotation;
  Norm query_norm, key_norm;
  const int32_t *tables, *positions, *indexes, *table_starts, *lengths;
};
