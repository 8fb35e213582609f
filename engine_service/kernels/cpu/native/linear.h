// residual + activation(norm(x) @ weight.T + bias)
#pragma once

#include "ops.h"
#include "products.h"
#include "rowwise.h"
#include "workers.h"

// The packed inputs that one pass over the weights should keep in a core's own cache.
constexpr int64_t BAND_BYTES = 512 * 1024;

// A panel's results go to a line or two of each row, which no processor foresees. They arrive during the products.
inline void fetch_rows(const LinearOp& op, int64_t first_row, int rows, int panel) {
  int width = op.gated ? LANES : 2 * LANES;
  for (int r = 0; r < rows; r++) {
    int64_t start = (first_row + r) * op.output_width + op.first_output + panel * width;
    for (int64_t at = start; at < start + width; at += 64 / sizeof(float)) {
      __builtin_prefetch(op.output + at, 1);
      if (op.residual) __builtin_prefetch(op.residual + at);
    }
  }
}

inline void finish_rows(const LinearOp& op, const Floats (*sums)[2], int64_t first_row, int rows, int panel) {
  Floats bias[2] = {};
  if (op.bias) std::memcpy(bias, op.bias + panel * 2 * LANES, sizeof bias);
  int vectors = op.gated ? 1 : 2;
  for (int half = 0; half < vectors; half++) {
    int64_t column = (panel * vectors + half) * LANES, count = op.outputs - column;
    for (int r = 0; r < rows && count > 0; r++) {
      int64_t at = (first_row + r) * op.output_width + op.first_output + column;
      Floats y = activate(sums[r][half] + bias[half], op.activation);
      if (op.gated) y *= sums[r][1] + bias[1];
      if (op.scales_output) y *= load_first(op.output + at, count);
      if (op.residual) y += load_first(op.residual + at, count);
      store_first(op.output + at, y, count);
    }
  }
}

// A row's inputs as the weight's columns want them: normed, in their order, and padded to whole chunks.
inline const float* prepare_row(const LinearOp& op, int64_t row) {
  static thread_local Scratch normed_scratch, line_scratch;
  const float* x = op.input + row * op.inputs;
  if (op.norm.weight) {
    float* normed = normed_scratch.reserve<float>(op.inputs);
    normalize_row(x, normed, op.inputs, op.norm);
    x = normed;
  }
  int64_t columns = op.chunks * CHUNK;
  if (!op.order && columns == op.inputs) return x;
  float* line = line_scratch.reserve<float>(columns);
  if (op.order) {
    for (int i = 0; i < columns; i++) line[i] = op.order[i] < 0 ? 0 : x[op.order[i]];
  } else {
    std::fill(std::copy(x, x + op.inputs, line), line + columns, 0.0f);
  }
  return line;
}

template <class Product>
void pack_tile(const LinearOp& op, int64_t first_row, int rows, typename Product::Chunk* packed) {
  for (int r = 0, chunks = op.chunks; r < rows; r++) {
    const float* x = prepare_row(op, first_row + r);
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
  int64_t chunks = op.chunks;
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
    for (int i = 0; i < band_tiles; i++) {
      int64_t first = tile_start(first_tile + i), count = tile_start(first_tile + i + 1) - first;
      fetch_rows(op, first, count, panel);
      Floats sums[Product::ROWS][2];
      with_constant<Product::ROWS>(count, [&](auto R) {
        Product::template multiply<R>(op, packed + first * chunks, {panel, i, band_tiles}, sums);
      });
      finish_rows(op, sums, first, count, panel);
    }
  });
}
