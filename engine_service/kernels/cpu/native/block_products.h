// The inner loops of `linear` for quantized weights, which they unpack in registers. See products.h.
#pragma once

#include "blocks.h"

// How far ahead to fetch when each weight is used once.
constexpr int64_t BLOCK_LOOKAHEAD_BYTES = 8192;

template <class Arithmetic>
struct BlockProduct : Arithmetic {
  template <int R>
  static __attribute__((noinline)) void multiply(const LinearOp& op, const typename Arithmetic::Chunk* x, PanelPass pass,
                                                 Floats (*result)[2]) {
    constexpr int CHUNKS = BLOCK / CHUNK, CHUNK_BYTES = ceil_div(BLOCK_BYTES, CHUNKS);
    const char *block = op.weight + pass.panel * op.panel_bytes, *end = block + op.panel_bytes;
    // Several tiles reuse a panel from the cache, and each fetches its share of the next one.
    const char* wanted = pass.tiles == 1 ? block + BLOCK_LOOKAHEAD_BYTES : end + pass.tile * op.panel_bytes / pass.tiles;
    int wanted_bytes = ceil_div(CHUNK_BYTES, pass.tiles);
    Floats sums[R][2];
    UNROLL for (int r = 0; r < R; r++) sums[r][0] = sums[r][1] = Floats{};
    for (; block < end; block += BLOCK_BYTES) {
      _Pragma("GCC unroll 1") for (int chunk = 0; chunk < CHUNKS; chunk++, x += R, wanted += wanted_bytes) {
        for (int line = 0; line < wanted_bytes; line += 64) __builtin_prefetch(wanted + line, 0, 2);
        Arithmetic::template accumulate<R>(x, block, chunk, sums);
      }
    }
    UNROLL for (int r = 0; r < R; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
  }
};

INLINE Floats float8_values(Ints codes) {
  Ints size = codes & 127;
  Floats values = size < 8 ? to_floats(size) * (1.0f / 512) : (Floats)((size << 20) + (120 << 23));
  return (Floats)((Ints)values | (codes & 128) << 24);
}

// The weights of one group as floats, with the values that the file format defines.
struct Widener {
  Floats scales, starts;

  INLINE Widener(HalfBlock block, int group) : scales(block.scales(group)), starts(scales * float(-ZERO)) {
    if (HAS_OFFSETS) starts -= block.offsets(group);
  }

  INLINE Floats weights(Ints piece, int input) const {
    Ints codes = piece >> 8 * input & 255;
    return fma(IS_FLOAT8 ? float8_values(codes) : to_floats(codes), scales, starts);
  }
};

// The same sums as on the widened weights.
struct FloatArithmetic : FloatInputs {
  static constexpr int ROWS = REGISTERS == 32 ? 10 : 3;

  template <int R>
  static INLINE void accumulate(const Chunk* x, const char* block, int chunk, Floats (&sums)[R][2]) {
    HalfBlock halves[2] = {{block, 0}, {block, 1}};
    _Pragma("GCC unroll 1") for (int first = 0; first < CHUNK; first += GROUP) {
      int group = (chunk * CHUNK + first) / GROUP;
      Widener wideners[2] = {{halves[0], group}, {halves[1], group}};
      _Pragma("GCC unroll 1") for (unsigned at = first; at < first + GROUP; at += PIECE) {
        Ints pieces[2] = {halves[0].codes(chunk, at / PIECE), halves[1].codes(chunk, at / PIECE)};
        UNROLL for (int k = 0; k < PIECE; k++) {
          Floats left = wideners[0].weights(pieces[0], k), right = wideners[1].weights(pieces[1], k);
          UNROLL for (int r = 0; r < R; r++) {
            Floats value = splat(x[r].values[at + k]);
            sums[r][0] = fma(value, left, sums[r][0]);
            sums[r][1] = fma(value, right, sums[r][1]);
          }
        }
      }
    }
  }
};

// Each chunk of a row is rounded to int8, with its own scale. A group's products are added up as integers.
struct IntegerArithmetic {
  static constexpr int ROWS = REGISTERS == 32 ? 6 : 4, GROUPS = CHUNK / GROUP;
  using Dot = IntegerDot<LARGEST_CODE, ZERO, GROUP>;

  struct Chunk {
    int8_t values[CHUNK];
    float scale;
    // With each group's sum, the codes' zero and the weights' offsets cost one operation a group.
    Dot::Start starts[GROUPS];
    float negated_sums[HAS_OFFSETS ? GROUPS : 0];
  };

  static INLINE void pack(const float* from, Chunk& to) {
    Ints rounded[CHUNK / LANES];
    to.scale = round_chunk(from, to.values, rounded);
    UNROLL for (int group = 0; group < GROUPS; group++) {
      Ints lanes = {};
      UNROLL for (int i = 0; i < GROUP / LANES; i++) lanes += rounded[group * GROUP / LANES + i];
      int32_t total = sum(lanes);
      to.starts[group] = Dot::start_for(to.values + group * GROUP, total);
      if constexpr (HAS_OFFSETS) to.negated_sums[group] = -total * to.scale;
    }
  }

  template <int R>
  static INLINE void accumulate(const Chunk* x, const char* block, int chunk, Floats (&sums)[R][2]) {
    HalfBlock halves[2] = {{block, 0}, {block, 1}};
    UNROLL for (int group = 0; group < GROUPS; group++) {
      Ints totals[R][2];
      UNROLL for (int r = 0; r < R; r++) totals[r][0] = totals[r][1] = Dot::begin(x[r].starts[group]);
      UNROLL for (int at = group * GROUP; at < (group + 1) * GROUP; at += PIECE) {
        Ints left = halves[0].codes(chunk, at / PIECE), right = halves[1].codes(chunk, at / PIECE);
        UNROLL for (int r = 0; r < R; r++) {
          Ints inputs = splat(load<int32_t>(x[r].values + at));
          totals[r][0] = Dot::add(totals[r][0], left, inputs);
          totals[r][1] = Dot::add(totals[r][1], right, inputs);
        }
      }
      UNROLL for (int half = 0; half < 2; half++) {
        Floats scales = halves[half].scales(chunk * GROUPS + group);
        UNROLL for (int r = 0; r < R; r++) {
          Ints total = Dot::end(totals[r][half], x[r].starts[group]);
          sums[r][half] = fma(to_floats(total), scales * x[r].scale, sums[r][half]);
        }
        if constexpr (HAS_OFFSETS) {
          Floats offsets = halves[half].offsets(chunk * GROUPS + group);
          UNROLL for (int r = 0; r < R; r++) sums[r][half] = fma(offsets, splat(x[r].negated_sums[group]), sums[r][half]);
        }
      }
    }
  }
};
