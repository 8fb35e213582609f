// residual + activation(norm(x) @ weight.T + bias)
#pragma once

#include "ops.h"
#include "products.h"
#include "rowwise.h"
#include "workers.h"

// How far ahead to fetch when each weight is used once: in each stripe, or in the one run of them all.
constexpr int64_t STRIPE_LOOKAHEAD_BYTES = 768, RUN_LOOKAHEAD_BYTES = 2048;
// The packed inputs that one pass over the weights should keep in a core's own cache.
constexpr int64_t BAND_BYTES = 512 * 1024;

inline bool stripes_lie_apart(const LinearOp& op) { return op.stripe_bytes > op.chunk_bytes; }

inline int64_t scale_stride(const LinearOp& op) { return stripes_lie_apart(op) ? sizeof(Floats) : op.chunk_bytes; }

inline void finish_rows(const LinearOp& op, const Floats (*sums)[2], int64_t first_row, int rows, int panel) {
  Floats bias[2] = {};
  if (op.bias) std::memcpy(bias, op.bias + panel * 2 * LANES, sizeof bias);
  int vectors = op.gated ? 1 : 2;
  for (int half = 0; half < vectors; half++) {
    int64_t column = (panel * vectors + half) * LANES, count = op.outputs - column;
    for (int r = 0; r < rows && count > 0; r++) {
      int64_t at = (first_row + r) * op.outputs + column;
      Floats y = activate(sums[r][half] + bias[half], op.activation);
      if (op.gated) y *= sums[r][1] + bias[1];
      if (op.residual) y += load_first(op.residual + at, count);
      store_first(op.output + at, y, count);
    }
  }
}

template <class Product, int R>
__attribute__((noinline)) void multiply_tile(const LinearOp& op, const typename Product::Chunk* x, int chunks,
                                             Cursor at, int64_t lookahead_step, Floats (*result)[2]) {
  int64_t piece_step = op.chunk_bytes, scale_step = scale_stride(op);
  Floats sums[R][2];
  UNROLL for (int r = 0; r < R; r++) sums[r][0] = sums[r][1] = Floats{};
  for (int chunk = 0; chunk < chunks; chunk++, x += R) {
    Product::template accumulate<R>(x, at, sums);
    at.piece += piece_step, at.scales += scale_step, at.lookahead += lookahead_step;
  }
  UNROLL for (int r = 0; r < R; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

template <class Product>
void pack_tile(const LinearOp& op, int64_t first_row, int rows, typename Product::Chunk* packed) {
  static thread_local Scratch scratch;
  int chunks = ceil_div(op.inputs, CHUNK);
  float* line = scratch.reserve<float>(chunks * CHUNK);
  std::fill(line + op.inputs, line + chunks * CHUNK, 0.0f);
  for (int r = 0; r < rows; r++) {
    const float* x = op.input + (first_row + r) * op.inputs;
    if (op.norm.weight) {
      normalize_row(x, line, op.inputs, op.norm);
      x = line;
    } else if (op.inputs % CHUNK) {
      x = static_cast<float*>(std::memcpy(line, x, op.inputs * sizeof(float)));
    }
    for (int chunk = 0; chunk < chunks; chunk++) Product::pack(x + chunk * CHUNK, packed[chunk * rows + r]);
  }
}

inline Upcoming weights_of(const LinearOp* op) {
  if (!op) return {};
  return {op->weight, stripes_lie_apart(*op) ? STRIPES : 1, op->stripe_bytes, op->panels, op->panel_bytes};
}

template <class Product>
void linear_with(const LinearOp& op, const LinearOp* next, int rows, Workers& workers) {
  using Chunk = typename Product::Chunk;
  static Scratch scratch;
  int64_t chunks = ceil_div(op.inputs, CHUNK);
  Chunk* packed = scratch.reserve<Chunk>(rows * chunks);

  int tiles = ceil_div(rows, Product::ROWS);
  auto tile_start = [&](int64_t tile) { return tile * rows / tiles; };
  workers.run(tiles, [&](int tile) {
    int64_t first = tile_start(tile);
    pack_tile<Product>(op, first, tile_start(tile + 1) - first, packed + first * chunks);
  });

  workers.expect(weights_of(next));
  int bands = ceil_div(tiles, std::max<int64_t>(4, BAND_BYTES / (Product::ROWS * chunks * sizeof(Chunk))));
  workers.run(bands * op.panels, [&](int task) {
    int band = task / op.panels, panel = task % op.panels;
    int first_tile = band * tiles / bands, band_tiles = (band + 1) * tiles / bands - first_tile;
    int64_t panel_bytes = op.panel_bytes;
    const char* scales = op.weight + STRIPES * op.stripe_bytes + panel * chunks * scale_stride(op);
    bool apart = stripes_lie_apart(op);
    int64_t lookahead = apart ? STRIPE_LOOKAHEAD_BYTES : RUN_LOOKAHEAD_BYTES;
    Cursor at{op.weight + panel * panel_bytes, scales, op.stripe_bytes, lookahead, apart};
    for (int i = 0; i < band_tiles; i++) {
      // Several tiles reuse a panel from the cache, and each fetches its share of the next one.
      if (band_tiles > 1) at.lookahead = panel_bytes + i * panel_bytes / band_tiles;
      int64_t lookahead_step = ceil_div(op.chunk_bytes, band_tiles) - op.chunk_bytes;
      int64_t first = tile_start(first_tile + i), count = tile_start(first_tile + i + 1) - first;
      Floats sums[Product::ROWS][2];
      with_constant<Product::ROWS>(count, [&](auto R) {
        multiply_tile<Product, R>(op, packed + first * chunks, chunks, at, lookahead_step, sums);
      });
      finish_rows(op, sums, first, count, panel);
    }
  });
}

inline void linear(const LinearOp& op, const LinearOp* next, int rows, Workers& workers) {
  switch (op.layout) {
    case FLOAT32: return linear_with<FloatProduct<Float32Weights>>(op, next, rows, workers);
    case FLOAT16: return linear_with<FloatProduct<Float16Weights>>(op, next, rows, workers);
    case BFLOAT16: return linear_with<FloatProduct<Bfloat16Weights>>(op, next, rows, workers);
    case INT8: return linear_with<Int8Product>(op, next, rows, workers);
#if defined(__AVX512BF16__)
    case BFLOAT16_DOT: return linear_with<Bfloat16Product>(op, next, rows, workers);
#endif
    default: std::abort();
  }
}
