// The arguments of attention. attention.py declares the same structure, field for field.
#pragma once

#include "ops.h"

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
