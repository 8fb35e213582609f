// residual + activation(norm(x) @ weight.T + bias)
#pragma once

#include "ops.h"
#include "products.h"
#include "rowwise.h"
#include "workers.h"

// The packed inputs that one pass over the weights should keep in a core's own cache.
constexpr int64_t BAND_BYTES = 512 * 1024;

// A panel's results go to a line or two of each row, which no processor foresees. They arrive during the products.
inline void fetch_rows(const LinearOp& op, float* output, int64_t first_row, int rows, int panel) {
  int width = op.gated || op.parts_halves ? LANES : 2 * LANES;
  for (int r = 0; r < rows; r++) {
    int64_t start = (first_row + r) * op.output_width + op.first_output + panel * width;
    for (int64_t at = start; at < start + width; at += 64 / sizeof(float)) {
      __builtin_prefetch(output + at, 1);
      if (op.parts_halves) __builtin_prefetch(output + at + op.outputs / 2, 1);
      if (op.residual) __builtin_prefetch(op.residual + at);
    }
  }
}

inline void finish_rows(const LinearOp& op, float* output, const Floats (*sums)[2], int64_t first_row, int rows, int panel) {
  Floats bias[2] = {};
  if (op.bias) std::memcpy(bias, op.bias + panel * 2 * LANES, sizeof bias);
  int vectors = op.gated ? 1 : 2;
  for (int half = 0; half < vectors; half++) {
    int64_t column = (panel * vectors + half) * LANES, count = op.outputs - column;
    if (op.parts_halves) column = half * (op.outputs / 2) + panel * LANES, count = op.outputs / 2 - panel * LANES;
    for (int r = 0; r < rows && count > 0; r++) {
      int64_t at = (first_row + r) * op.output_width + op.first_output + column;
      Floats y = activate(sums[r][half] + bias[half], op.activation);
      if (op.gated) y *= sums[r][1] + bias[1];
      if (op.scales_output) y *= load_first(output + at, count);
      if (op.residual) y += load_first(op.residual + at, count);
      store_first(output + at, y, count);
    }
  }
}

// A row's inputs as the weight's columns want them: normed, in their order, and padded to whole chunks.
inline const float* prepare_row(const LinearOp& op, const float* x) {
  static thread_local Scratch normed_scratch, line_scratch;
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

inline const Routines* routines_for(const LinearOp& op) {
  switch (op.layout) {
    case FLOAT32: return routines_of<Striped<FloatProduct<Float32Weights>>>();
    case FLOAT16: return routines_of<Striped<FloatProduct<Float16Weights>>>();
    case BFLOAT16: return routines_of<Striped<FloatProduct<Bfloat16Weights>>>();
    case INT8: return routines_of<Striped<Int8Product>>();
#if defined(__AVX512BF16__)
    case BFLOAT16_DOT: return routines_of<Striped<Bfloat16Product>>();
#endif
    case QUANTIZED: return op.routines;
    default: std::abort();
  }
}

inline Upcoming weights_of(const LinearOp* op) {
  if (!op) return {};
  return {op->weight, stripes_lie_apart(*op) ? STRIPES : 1, op->stripe_bytes, op->panels, op->panel_bytes};
}

// One weight and a run of rows, which are cut into tiles. A task multiplies a band of tiles with one panel.
struct Projection {
  const LinearOp& op;
  const Routines& routines;
  float* output;
  int64_t first_row, rows, row_bytes;
  int tiles, bands;
  // Its place among the projections that run together.
  int first_tile = 0, first_task = 0;
  int64_t first_byte = 0;

  Projection(const LinearOp& op, float* output, int first_row, int rows)
      : op(op), routines(*routines_for(op)), output(output), first_row(first_row), rows(rows) {
    row_bytes = op.chunks * routines.chunk_bytes;
    tiles = ceil_div(rows, routines.most_rows);
    bands = ceil_div(tiles, std::max<int64_t>(4, BAND_BYTES / (routines.most_rows * row_bytes)));
  }

  int64_t tile_start(int tile) const { return tile * rows / tiles; }

  template <class Inputs>
  void pack(int tile, const Inputs& input_of, char* packed) const {
    int64_t first = tile_start(tile), count = tile_start(tile + 1) - first;
    for (int r = 0; r < count; r++) {
      const float* x = prepare_row(op, input_of(first_row + first + r));
      routines.pack(x, op.chunks, packed + first_byte + first * row_bytes, r, count);
    }
  }

  void multiply(int task, const char* packed) const {
    int band = task / op.panels, panel = task % op.panels;
    int start = band * tiles / bands, band_tiles = (band + 1) * tiles / bands - start;
    for (int i = 0; i < band_tiles; i++) {
      int64_t first = tile_start(start + i), count = tile_start(start + i + 1) - first;
      fetch_rows(op, output, first_row + first, count, panel);
      Floats sums[MOST_TILE_ROWS][2];
      routines.multiply(op, packed + first_byte + first * row_bytes, count, {panel, i, band_tiles}, sums);
      finish_rows(op, output, sums, first_row + first, count, panel);
    }
  }
};

inline Scratch packed_inputs;

// Runs several projections as one job. input_of(row) gives a row's inputs, which must last until its next call.
template <class Inputs>
void project(Projection* all, int count, const Inputs& input_of, const LinearOp* next, Workers& workers) {
  int tiles = 0, tasks = 0;
  int64_t bytes = 0;
  for (Projection* each = all; each < all + count; each++) {
    each->first_tile = tiles, each->first_task = tasks, each->first_byte = bytes;
    tiles += each->tiles, tasks += each->bands * each->op.panels, bytes += ceil_div(each->rows * each->row_bytes, 64) * 64;
  }
  char* packed = packed_inputs.reserve<char>(bytes);

  workers.run(tiles, [&](int tile) {
    const Projection* own = std::partition_point(all, all + count, [&](auto& each) { return each.first_tile <= tile; }) - 1;
    own->pack(tile - own->first_tile, input_of, packed);
  });
  workers.expect(weights_of(next));
  workers.run(tasks, [&](int task) {
    const Projection* own = std::partition_point(all, all + count, [&](auto& each) { return each.first_task <= task; }) - 1;
    own->multiply(task - own->first_task, packed);
  });
}

inline void linear(const LinearOp& op, const LinearOp* next, int rows, Workers& workers) {
  Projection projection(op, op.output, 0, rows);
  project(&projection, 1, [&](int64_t row) { return op.input + row * op.inputs; }, next, workers);
}
