// Convolutions and scans. recurrence.py declares the same structures, field for field.
//
// A task is one piece of one sequence's state. It takes the rows one by one, so no bit depends on where a step ends.
#pragma once

#include <vector>

#include "rowwise.h"

struct Slots {
  char* pool;
  const int32_t (*places)[2];
  const int32_t *tables, *run_lengths, *reads, *writes;
  int64_t block_bytes;

  INLINE float* piece(int slot, int number) const {
    return reinterpret_cast<float*>(pool + tables[slot + places[number][0]] * block_bytes + places[number][1]);
  }
};

struct ConvolveOp {
  Kind kind;
  const float* input;
  float* output;
  const float *weight, *bias;
  int64_t width, channels, piece_channels, taps;
  Activation activation;
  Slots slots;
};

enum Rule : int64_t { DELTA, MAMBA };

struct ScanOp {
  Kind kind;
  const float* input;
  float* output;
  const float *rate, *step_bias, *skip;
  Rule rule;
  int64_t width, heads, groups, key_dim, value_dim;
  double least_step, most_step;
  Norm norm;
  Slots slots;
};

// Calls body(first row, end row, piece). Forks read a piece of their common state in turn, while it is in the cache.
template <class Body>
void for_each_piece(const Slots& slots, int rows, int pieces, Workers& workers, Body body) {
  static std::vector<int> firsts;
  firsts.clear();
  for (int row = 0; row < rows; row += slots.run_lengths[row]) firsts.push_back(row);
  int runs = firsts.size();
  workers.run(pieces * runs, [&](int task) {
    int first = firsts[task % runs];
    body(first, first + slots.run_lengths[first], task / runs);
  });
}

inline void convolve_piece(const ConvolveOp& op, int64_t first, int64_t end, int piece) {
  static thread_local Scratch scratch;
  int64_t start = piece * op.piece_channels, count = std::min(op.piece_channels, op.channels - start), past = op.taps - 1;
  // A copy, as the same slot may be written.
  float* history = scratch.reserve<float>(past * op.piece_channels);
  if (int slot = op.slots.reads[first]; slot >= 0) {
    std::copy_n(op.slots.piece(slot, piece), past * op.piece_channels, history);
  } else {
    std::fill_n(history, past * op.piece_channels, 0.0f);
  }
  auto input = [&](int64_t row) -> const float* {
    return row < first ? history + (past + row - first) * op.piece_channels : op.input + row * op.width + start;
  };
  for (int64_t row = first; row < end; row++) {
    for (int i = 0; i < count; i += LANES) {
      Floats y = op.bias ? load_first(op.bias + start + i, count - i) : Floats{};
      for (int tap = 0; tap < op.taps; tap++) {
        Floats weight = load_first(op.weight + tap * op.channels + start + i, count - i);
        y = fma(load_first(input(row - past + tap) + i, count - i), weight, y);
      }
      store_first(op.output + row * op.width + start + i, activate(y, op.activation), count - i);
    }
    for (int tap = 0, slot = op.slots.writes[row]; slot >= 0 && tap < past; tap++) {
      std::copy_n(input(row + 1 - past + tap), count, op.slots.piece(slot, piece) + tap * op.piece_channels);
    }
  }
}

inline void convolve(const ConvolveOp& op, int rows, Workers& workers) {
  int64_t pieces = ceil_div(op.channels, op.piece_channels), passed = op.width - op.channels;
  for_each_piece(op.slots, rows, pieces + (passed > 0), workers, [&](int first, int end, int piece) {
    if (piece < pieces) return convolve_piece(op, first, end, piece);
    for (int64_t at = first * op.width + op.channels; at < end * op.width; at += op.width) {
      std::copy_n(op.input + at, passed, op.output + at);
    }
  });
}

// One head of one sequence. The columns of its matrix do not depend on each other, so it is kept as panels of
// [key_dim][PANEL], and a panel stays in the nearest cache for all the rows.
class HeadScan {
 public:
  HeadScan(const ScanOp& op, int64_t first, int64_t end, int head) : op_(op), first_(first), end_(end), head_(head) {
    int64_t keys = op.groups * op.key_dim, values = op.heads * op.value_dim;
    query_at_ = head / (op.heads / op.groups) * op.key_dim, key_at_ = keys + query_at_;
    value_at_ = 2 * keys + head * op.value_dim, gate_at_ = values + value_at_, step_at_ = 2 * (keys + values) + head;
  }

  void run() const {
    static thread_local Scratch scratch;
    Factors* factors = scratch.reserve<Factors>(end_ - first_);
    for (int64_t row = first_; row < end_; row++) factors[row - first_] = factors_of(row);
    for (int column = 0; column < op_.value_dim; column += PANEL) run_panel(column, factors);
    for (int64_t row = first_; row < end_; row++) finish(row);
  }

 private:
  static constexpr int VECTORS = 2, PANEL = VECTORS * LANES;
  // Sums over the keys are kept in this many parts, so that no addition waits for the one before.
  static constexpr int PARTS = 4;
  // When a panel is read from memory, how many floats ahead to fetch.
  static constexpr int LOOKAHEAD = 512;

  struct Factors {
    float decay, strength, query_scale, key_scale;
  };

  const float* input(int64_t row) const { return op_.input + row * op_.width; }
  float* output(int64_t row) const { return op_.output + (row * op_.heads + head_) * op_.value_dim; }

  float inverse_length(const float* x) const {
    Floats squares = {};
    for (int i = 0; i < op_.key_dim; i += LANES) {
      Floats values = load_first(x + i, op_.key_dim - i);
      squares = fma(values, values, squares);
    }
    return 1 / std::sqrt(sum(squares) + 1e-6f);
  }

  Factors factors_of(int64_t row) const {
    const float* x = input(row);
    float step = x[step_at_] + op_.step_bias[head_];
    step = std::clamp<float>(step > 20 ? step : std::log1p(std::exp(step)), op_.least_step, op_.most_step);
    float decay = std::exp(op_.rate[head_] * step);
    if (op_.rule == MAMBA) return {decay, step, 1, 1};
    float strength = 1 / (1 + std::exp(-x[step_at_ + op_.heads]));
    return {decay, strength, inverse_length(x + query_at_) / std::sqrt(float(op_.key_dim)), inverse_length(x + key_at_)};
  }

  // The sum over the keys of term(key, vector) * factors[key].
  template <class Term>
  INLINE void weigh(const float* factors, Floats (&result)[VECTORS], Term term) const {
    Floats parts[PARTS][VECTORS] = {};
    auto add = [&](int key, int part) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < VECTORS; v++) parts[part][v] = fma(term(key, v), splat(factors[key]), parts[part][v]);
    };
    int key = 0, keys = op_.key_dim;
    for (; key + PARTS <= keys; key += PARTS) {
      UNROLL for (int part = 0; part < PARTS; part++) add(key + part, part);
    }
    for (; key < keys; key++) add(key, 0);
    UNROLL for (int v = 0; v < VECTORS; v++) result[v] = (parts[0][v] + parts[1][v]) + (parts[2][v] + parts[3][v]);
  }

  void run_panel(int column, const Factors* factors) const {
    int read = op_.slots.reads[first_];
    const float* from = read < 0 ? nullptr : op_.slots.piece(read, head_) + column * op_.key_dim;
    // Each row works in the next slot that is to be written.
    for (int64_t row = first_, last; row < end_;) {
      for (last = row; op_.slots.writes[last] < 0;) last++;
      float* to = op_.slots.piece(op_.slots.writes[last], head_) + column * op_.key_dim;
      if (!from) from = to, std::fill_n(to, op_.key_dim * PANEL, 0.0f);
      for (; row <= last; row++, from = to) {
        if (row == first_) {
          advance<true>(row, column, factors[0], from, to);
        } else {
          advance<false>(row, column, factors[row - first_], from, to);
        }
      }
    }
  }

  template <bool COLD>
  INLINE void advance(int64_t row, int column, Factors factors, const float* from, float* to) const {
    const float *x = input(row), *keys = x + key_at_;
    Floats values[VECTORS], recalled[VECTORS] = {}, updates[VECTORS], results[VECTORS];
    auto count = [&](int v) { return int(op_.value_dim) - column - v * LANES; };
    auto before = [&](int key, int v) __attribute__((always_inline)) {
      if (COLD) __builtin_prefetch(from + key * PANEL + v * LANES + LOOKAHEAD);
      return load(from + key * PANEL + v * LANES);
    };
    if (op_.rule == DELTA) weigh(keys, recalled, before);
    UNROLL for (int v = 0; v < VECTORS; v++) {
      values[v] = load_first(x + value_at_ + column + v * LANES, count(v));
      updates[v] = (values[v] - recalled[v] * (factors.decay * factors.key_scale)) * (factors.strength * factors.key_scale);
    }
    weigh(x + query_at_, results, [&](int key, int v) __attribute__((always_inline)) {
      // The next panel, so that memory is not idle during this second pass.
      if (COLD) __builtin_prefetch(from + (op_.key_dim + key) * PANEL + v * LANES, 0, 2);
      Floats after = fma(updates[v], splat(keys[key]), before(key, v) * factors.decay);
      store(to + key * PANEL + v * LANES, after);
      return after;
    });
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Floats y = results[v] * factors.query_scale;
      store_first(output(row) + column + v * LANES, op_.skip ? fma(values[v], splat(op_.skip[head_]), y) : y, count(v));
    }
  }

  void finish(int64_t row) const {
    float* y = output(row);
    if (op_.norm.weight) normalize_row(y, y, op_.value_dim, op_.norm);
    for (int i = 0, count = op_.value_dim; count > 0; i += LANES, count -= LANES) {
      store_first(y + i, load_first(y + i, count) * activate(load_first(input(row) + gate_at_ + i, count), SILU), count);
    }
  }

  const ScanOp& op_;
  int64_t first_, end_;
  int head_;
  // Where its inputs lie in a row.
  int64_t query_at_, key_at_, value_at_, gate_at_, step_at_;
};

inline void scan(const ScanOp& op, int rows, Workers& workers) {
  for_each_piece(op.slots, rows, op.heads, workers, [&](int first, int end, int head) { HeadScan(op, first, end, head).run(); });
}
