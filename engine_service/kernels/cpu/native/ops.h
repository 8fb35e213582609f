// The operators' arguments. ops.py declares the same structures, field for field.
#pragma once

#include <cstdint>

enum Kind : int64_t { LINEAR, NORMALIZE, ATTENTION };
enum Activation : int64_t { NO_ACTIVATION, RELU, SILU, GELU, GELU_TANH, TANH };
enum WeightLayout : int64_t { FLOAT32, FLOAT16, BFLOAT16, INT8, BFLOAT16_DOT, QUANTIZED };

class Workers;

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
  const int32_t* order;  // The input of each of the weight's columns, or -1. Null: they are in order.
  void (*kernel)(const LinearOp& op, const LinearOp* next, int rows, Workers& workers);  // For QUANTIZED.
  int64_t inputs, outputs, panels, chunks;
  int64_t stripe_bytes, panel_bytes, chunk_bytes;  // The strides of the weight's pieces.
  WeightLayout layout;
  Activation activation;
  int64_t gated;
  // A part of a projection fills some columns of its output, or multiplies what an earlier part left there.
  int64_t output_width, first_output, scales_output;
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
  int64_t block_bytes, head_bytes, element_bytes;
  int64_t heads, kv_heads, head_dim, padded_dim;
  int64_t stores, causal, window;
  double scale, soft_cap;
  const float* distance_bias;
  int64_t reach;
  const float* rotation;
  Norm query_norm, key_norm;
  const int32_t *tables, *positions, *indexes, *table_starts, *lengths;
};
