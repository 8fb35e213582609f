// The first half of attention: norms and rotates the heads, and stores keys and values in their blocks.
#pragma once

#include "attention_op.h"
#include "rowwise.h"

constexpr int BLOCK_TOKENS = 16;

// One KV head of one block. Keys are [dimension][token], so that a vector of scores needs no sum across lanes.
// A latent cache has only those, and its values are the same memory.
template <class Element>
struct HeadBlock {
  Element *keys, *values;
  float *key_scales, *value_scales;  // For int8 only.

  HeadBlock() = default;
  INLINE HeadBlock(const AttentionOp& op, int64_t block, int kv_head) {
    keys = reinterpret_cast<Element*>(op.layer_start + block * op.block_bytes + kv_head * op.head_bytes);
    values = op.latent_dim ? keys : keys + BLOCK_TOKENS * op.padded_dim;
    key_scales = reinterpret_cast<float*>(values + BLOCK_TOKENS * op.padded_dim);
    value_scales = op.latent_dim ? key_scales : key_scales + BLOCK_TOKENS;
  }
};

// The cosines and sines of a row. Those of several axes are gathered in `room`.
inline const float* angles_of(const AttentionOp& op, int64_t row, float* room) {
  if (!op.rotation) return nullptr;
  if (!op.rotation_axes) return op.rotation + op.positions[row] * op.rotated_dim;
  int64_t positions[] = {op.positions[row], op.height_positions[row], op.width_positions[row]}, half = op.rotated_dim / 2;
  for (int i = 0; i < half; i++) {
    const float* angles = op.rotation + positions[op.rotation_axes[i]] * op.rotated_dim;
    room[i] = angles[i], room[half + i] = angles[half + i];
  }
  return room;
}

inline void rotate(const AttentionOp& op, float* __restrict y, const float* angles) {
  int half = op.rotated_dim / 2;
  const float *cos = angles, *sin = angles + half;
  if (op.rotates_neighbours) {
    for (int i = 0; i < half; i++) {
      float low = y[2 * i], high = y[2 * i + 1];
      y[2 * i] = low * cos[i] - high * sin[i], y[2 * i + 1] = high * cos[i] + low * sin[i];
    }
    return;
  }
  for (int i = 0; i < half; i += LANES) {
    int count = half - i;
    Floats low = load_first(y + i, count), high = load_first(y + half + i, count);
    Floats c = load_first(cos + i, count), s = load_first(sin + i, count);
    store_first(y + i, low * c - high * s, count);
    store_first(y + half + i, high * c + low * s, count);
  }
}

inline void prepare_head(const AttentionOp& op, const float* x, float* __restrict y, const Norm& norm, const float* angles) {
  int64_t normed = norm.weight ? op.value_dim() : 0;
  if (normed) normalize_row(x, y, normed, norm);
  std::copy(x + normed, x + op.head_dim, y + normed);
  if (angles) rotate(op, y + op.latent_dim, angles);
}

// The latent part of such a query comes from `project_heads`. This is the rest.
inline void prepare_absorbing_query(const AttentionOp& op, const float* x, float* __restrict y, const float* angles) {
  std::copy(x + op.query_dim - (op.head_dim - op.latent_dim), x + op.query_dim, y + op.latent_dim);
  if (angles) rotate(op, y + op.latent_dim, angles);
}

inline void store_head(const float* x, int width, float* to, int stride, float*) {
  for (int i = 0; i < width; i++) to[i * stride] = x[i];
}

inline void store_head(const float* x, int width, Float16* to, int stride, float*) {
  constexpr float LARGEST = 65504;
  for (int i = 0; i < width; i += LANES) {
    Floats values = load_first(x + i, width - i);
    Float16 rounded[LANES];
    store_float16(rounded, values > LARGEST ? splat(LARGEST) : values < -LARGEST ? splat(-LARGEST) : values);
    for (int j = 0; j < std::min(LANES, width - i); j++) to[(i + j) * stride] = rounded[j];
  }
}

inline void store_head(const float* x, int width, int8_t* to, int stride, float* scale) {
  float step = *scale = int8_step(x, width);
  for (int i = 0; i < width; i += LANES) {
    int8_t rounded[LANES];
    store_int8(rounded, round_to_int8(load_first(x + i, width - i) / step));
    for (int j = 0; j < std::min(LANES, width - i); j++) to[(i + j) * stride] = rounded[j];
  }
}

// Handles one KV head of a row, and the queries that share it, which it leaves in `queries`.
template <class Element>
void prepare_and_store(const AttentionOp& op, int64_t row, int kv_head, float* queries) {
  static thread_local Scratch scratch;
  int64_t dim = op.head_dim, group = op.heads / op.kv_heads;
  float* prepared = scratch.reserve<float>(dim + op.rotated_dim);
  const float *x = op.input + row * op.input_width, *angles = angles_of(op, row, prepared + dim);
  for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
    float* query = queries + (row * op.heads + head) * dim;
    if (op.key_projection) {
      prepare_absorbing_query(op, x + head * op.query_dim, query, angles);
    } else {
      prepare_head(op, x + head * dim, query, op.query_norm, angles);
    }
  }
  if (!op.stores) return;
  int index = op.indexes[row], token = index % BLOCK_TOKENS;
  HeadBlock<Element> block(op, op.tables[op.table_starts[row] + index / BLOCK_TOKENS], kv_head);
  const float* key = x + op.heads * op.query_dim + kv_head * dim;
  prepare_head(op, key, prepared, op.key_norm, angles);
  store_head(prepared, dim, block.keys + token, BLOCK_TOKENS, block.key_scales + token);
  if (op.latent_dim) return;
  const float* value = op.takes_values ? key + op.kv_heads * dim : key;
  if (op.value_norm.weight) normalize_row(value, prepared, dim, op.value_norm), value = prepared;
  store_head(value, dim, block.values + token * op.padded_dim, 1, block.value_scales + token);
}
