// Adds each row's adapter to a projection's results. cpu/adapt.py declares the operators, and kernels/terms.py the terms.
//
// Each sum runs over the even inputs and over the odd ones, in order, so the rows beside it change no bit.
#pragma once

#include "ops.h"
#include "rowwise.h"
#include "workers.h"

// (y + scale * up @ down @ x) * gain + shift. Any address may be null; with no `up`, down @ x takes the place of y.
struct Term {
  const char *down, *up;  // [panels, inputs, TERM_PANEL]
  const float *gain, *shift;
  int64_t rank;
  WeightLayout type;
  double scale;
  int64_t first_output, outputs;
};

struct AdaptOp {
  Kind kind;
  const float* input;
  float* output;  // Changed in place.
  const int32_t* slots;
  const Term* terms;  // Those of slot 0.
  int64_t terms_a_slot, sites, inputs, width;
  int64_t gathers;  // A row of the input is a token's id, and stands for a one among `inputs` zeros.
};

// residual + activation(input), or residual + activation(its first half) * its second.
struct FinishOp {
  Kind kind;
  const float* input;
  float* output;
  const float* residual;
  int64_t width;
  Activation activation;
  int64_t gated;
};

constexpr int TERM_PANEL = 16, TERM_VECTORS = TERM_PANEL / LANES;
constexpr int TERM_TILE_ROWS = LANES == 16 ? 6 : 3, TERM_RUN_ROWS = 24, TERM_PANELS_A_TASK = 64;
constexpr int TERM_LOOKAHEAD_BYTES = 1536;

struct Bfloat16 {
  uint16_t bits;
};

INLINE Floats load_widened(const Bfloat16* from) {
#if defined(__AVX512F__)
  return (Floats)((Ints)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#elif defined(__AVX2__)
  return (Floats)((Ints)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
  return (Floats)(Ints{from[0].bits, from[1].bits, from[2].bits, from[3].bits} << 16);
#endif
}

// Rows that a matrix of a term is multiplied with.
struct TermInputs {
  const float* values;
  int64_t rows, count, stride;
  bool are_ids;
};

template <int R, class Weight, class Take>
INLINE void multiply_term_tile(const Weight* panel, const TermInputs& x, int first_row, const Take& take) {
  Floats sums[2][R][TERM_VECTORS] = {};
  const float* values = x.values + first_row * x.stride;
  auto add = [&](int64_t input, Floats(&to)[R][TERM_VECTORS]) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < TERM_VECTORS; v++) {
      Floats weights = load_widened(panel + input * TERM_PANEL + v * LANES);
      UNROLL for (int r = 0; r < R; r++) to[r][v] = fma(splat(values[r * x.stride + input]), weights, to[r][v]);
    }
  };
  int64_t input = 0;
  for (; input + 2 <= x.count; input += 2) {
    const char* ahead = reinterpret_cast<const char*>(panel + input * TERM_PANEL) + TERM_LOOKAHEAD_BYTES;
    UNROLL for (size_t line = 0; line < 2 * TERM_PANEL * sizeof(Weight); line += 64) __builtin_prefetch(ahead + line);
    add(input, sums[0]), add(input + 1, sums[1]);
  }
  if (input < x.count) add(input, sums[0]);
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < TERM_VECTORS; v++) take(first_row + r, v * LANES, sums[0][r][v] + sums[1][r][v]);
  }
}

// Calls take(row, column, sums) for each vector of results in these panels.
template <class Weight, class Take>
void multiply_term_as(const char* matrix, const TermInputs& x, int first_panel, int end_panel, const Take& take) {
  for (int64_t number = first_panel; number < end_panel; number++) {
    const Weight* panel = reinterpret_cast<const Weight*>(matrix) + number * x.count * TERM_PANEL;
    auto take_here = [&](int row, int column, Floats sums) __attribute__((always_inline)) {
      take(row, number * TERM_PANEL + column, sums);
    };
    for (int row = 0; x.are_ids && row < x.rows; row++) {
      const Weight* own = panel + int64_t(x.values[row]) * TERM_PANEL;
      for (int column = 0; column < TERM_PANEL; column += LANES) take_here(row, column, load_widened(own + column));
    }
    for (int row = 0; !x.are_ids && row < x.rows; row += TERM_TILE_ROWS) {
      with_constant<TERM_TILE_ROWS>(x.rows - row, [&](auto R) __attribute__((always_inline)) {
        multiply_term_tile<R>(panel, x, row, take_here);
      });
    }
  }
}

template <class... Arguments>
void multiply_term(WeightLayout type, const Arguments&... arguments) {
  if (type == FLOAT32) return multiply_term_as<float>(arguments...);
  if (type == FLOAT16) return multiply_term_as<Float16>(arguments...);
  multiply_term_as<Bfloat16>(arguments...);
}

// Some panels of one term, for neighbouring rows that have it.
struct TermTask {
  const Term* term;
  int first_row, rows, first_panel, end_panel;
  // Where the rows' products with `down` are kept.
  int64_t low_start;

  int64_t low_width() const { return ceil_div(term->rank, TERM_PANEL) * TERM_PANEL; }

  TermInputs inputs(const AdaptOp& op) const {
    int64_t stride = op.gathers ? 1 : op.inputs;
    return {op.input + first_row * stride, rows, op.inputs, stride, bool(op.gathers)};
  }

  void shrink(const AdaptOp& op, float* low) const {
    float *own = low + low_start, scale = term->scale;
    int64_t width = low_width();
    multiply_term(term->type, term->down, inputs(op), first_panel, end_panel,
                  [=](int row, int column, Floats sums) { store(own + row * width + column, sums * scale); });
  }

  void expand(const AdaptOp& op, const float* low) const {
    float* results = op.output + first_row * op.width + term->first_output;
    const float *gain = term->gain, *shift = term->shift;
    int64_t width = op.width, outputs = term->outputs;
    bool adds = term->up;
    auto put = [=](int row, int column, Floats y) __attribute__((always_inline)) {
      int count = outputs - column;
      if (count <= 0) return;
      float* at = results + row * width + column;
      if (adds) y += load_first(at, count);
      if (gain) y *= load_first(gain + column, count);
      if (shift) y += load_first(shift + column, count);
      store_first(at, y, count);
    };
    if (term->up) {
      TermInputs shrunk{low + low_start, rows, term->rank, low_width(), false};
      return multiply_term(term->type, term->up, shrunk, first_panel, end_panel, put);
    }
    if (term->down) return multiply_term(term->type, term->down, inputs(op), first_panel, end_panel, put);
    for (int row = 0; row < rows; row++) {
      for (int column = first_panel * TERM_PANEL; column < std::min<int>(end_panel * TERM_PANEL, outputs); column += LANES) {
        put(row, column, load_first(results + row * width + column, outputs - column));
      }
    }
  }
};

inline void adapt(const AdaptOp& op, int rows, Workers& workers) {
  static std::vector<TermTask> shrinking, expanding;
  static Scratch low_scratch;
  shrinking.clear(), expanding.clear();
  int64_t low_floats = 0;
  for (int first = 0, end; first < rows; first = end) {
    for (end = first + 1; end < std::min(rows, first + TERM_RUN_ROWS) && op.slots[end] == op.slots[first];) end++;
    const Term* terms = op.terms + op.slots[first] * op.terms_a_slot;
    for (const Term* term = terms; term < terms + op.sites; term++) {
      if (!term->down && !term->gain && !term->shift) continue;
      int low_panels = ceil_div(term->rank, TERM_PANEL), panels = ceil_div(term->outputs, TERM_PANEL);
      for (int panel = 0; panel < low_panels; panel++) shrinking.push_back({term, first, end - first, panel, panel + 1, low_floats});
      for (int panel = 0; panel < panels; panel += TERM_PANELS_A_TASK) {
        expanding.push_back({term, first, end - first, panel, std::min(panel + TERM_PANELS_A_TASK, panels), low_floats});
      }
      low_floats += (end - first) * low_panels * TERM_PANEL;
    }
  }
  float* low = low_scratch.reserve<float>(low_floats);
  workers.run(shrinking.size(), [&](int task) { shrinking[task].shrink(op, low); });
  workers.run(expanding.size(), [&](int task) { expanding[task].expand(op, low); });
}

// In the order of `finish_rows`, so that a row with no adapter gets the same bits here as there.
inline void finish(const FinishOp& op, int rows, Workers& workers) {
  workers.run(ceil_div(rows, ROWS_A_TASK), [&](int task) {
    for (int64_t row = task * ROWS_A_TASK; row < std::min(rows, (task + 1) * ROWS_A_TASK); row++) {
      const float* x = op.input + row * op.width * (op.gated ? 2 : 1);
      for (int i = 0; i < op.width; i += LANES) {
        int count = op.width - i;
        Floats y = activate(load_first(x + i, count), op.activation);
        if (op.gated) y *= load_first(x + op.width + i, count);
        if (op.residual) y += load_first(op.residual + row * op.width + i, count);
        store_first(op.output + row * op.width + i, y, count);
      }
    }
  });
}
