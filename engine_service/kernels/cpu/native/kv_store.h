// The first half of attention: norms and rotates the heads, and stores keys and values in their blocks.
#pragma once

#include "attention_op.h"
#include "rowwise.h"

constexpr int BLOCK_TOKENS = 16;

// One KV head of one block. Keys are [dimension][token], so that a vector of scores needs no sum across lanes.
template <class Element>
struct HeadBlock {
  Element *keys, *values;
  float *key_scales, *value_scales;  // For int8 only.

  HeadBlock() = default;
  INLINE HeadBlock(const AttentionOp& op, int64_t block, int kv_head) {
    keys = reinterpret_cast<Element*>(op.layer_start + block * op.block_bytes + kv_head * op.head_bytes);
    values = keys + BLOCK_TOKENS * op.padded_dim;
    key_scales = reinterpret_cast<float*>(values + BLOCK_TOKENS * op.padded_dim);
    value_scales = key_scales + BLOCK_TOKENS;
  }
};

inline void prepare_head(const AttentionOp& op, const float* x, float* __restrict y, const Norm& norm, int row) {
  if (norm.weight) {
    normalize_row(x, y, op.head_dim, norm);
  } else {
    std::memcpy(y, x, op.head_dim * sizeof(float));
  }
  if (!op.rotation) return;
  int half = op.head_dim / 2;
  const float *cos = op.rotation + op.positions[row] * op.head_dim, *sin = cos + half;
  for (int i = 0; i < half; i += LANES) {
    int count = half - i;
    Floats low = load_first(y + i, count), high = load_first(y + half + i, count);
    Floats c = load_first(cos + i, count), s = load_first(sin + i, count);
    store_first(y + i, low * c - high * s, count);
    store_first(y + half + i, high * c + low * s, count);
  }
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
  const float* x = op.input + row * (op.heads + (op.stores ? 2 * op.kv_heads : 0)) * dim;
  for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
    prepare_head(op, x + head * dim, queries + (row * op.heads + head) * dim, op.query_norm, row);
  }
  if (!op.stores) return;
  int index = op.indexes[row], token = index % BLOCK_TOKENS;
  HeadBlock<Element> block(op, op.tables[op.table_starts[row] + index / BLOCK_TOKENS], kv_head);
  float* key = scratch.reserve<float>(dim);
  prepare_head(op, x + (op.heads + kv_head) * dim, key, op.key_norm, row);
  store_head(key, dim, block.keys + token, BLOCK_TOKENS, block.key_scales + token);
  const float* value = x + (op.heads + op.kv_heads + kv_head) * dim;
  store_head(value, dim, block.values + token * op.padded_dim, 1, block.value_scales + token);
}
