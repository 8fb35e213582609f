// The arguments of attention. attention.py declares the same structure, field for field.
#pragma once

#include "ops.h"

struct AttentionOp {
  Kind kind;
  const float* input;
  float* output;
  char* layer_start;  // Of block 0.
  int64_t block_bytes, head_bytes, element_bytes;
  int64_t heads, kv_heads, head_dim, padded_dim, latent_dim;
  int64_t input_width, query_dim, result_dim, stores, takes_values, causal, window;
  double scale, soft_cap;
  const float* distance_bias;
  int64_t reach;
  const float *sinks, *rotation;
  const int32_t* rotation_axes;
  int64_t rotated_dim, rotates_neighbours;
  Norm query_norm, key_norm, value_norm;
  const float *key_projection, *value_projection;
  const int32_t *tables, *positions, *height_positions, *width_positions, *indexes, *key_ends, *table_starts, *lengths;

  int64_t value_dim() const { return latent_dim ? latent_dim : head_dim; }
};
