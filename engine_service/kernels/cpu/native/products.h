// The inner loops of `linear`, one for each layout of dense weights.
//
// Weights lie in panels two vectors wide, and inputs in chunks of CHUNK values a row. Each output is one
// running sum over the inputs in order, so it does not depend on how many rows or threads there are.
//
// Each chunk of a panel has PIECE consecutive inputs in each of STRIPES stripes. The stripes are long runs of
// bytes that lie apart, or are interleaved into one run, whichever this processor reads faster.
//
// A product type has:
//   ROWS         the most rows whose sums fit in registers
//   Chunk        one row's part of a chunk
//   pack         converts CHUNK floats to a Chunk
//   accumulate   adds one chunk of R rows to their sums
//   multiply     does that for a whole panel; `Striped` adds it to the types here
#pragma once

#include "integer_dot.h"
#include "ops.h"

constexpr int CHUNK = 32, STRIPES = 8, PIECE = CHUNK / STRIPES;

// How far ahead to fetch when each weight is used once: in each stripe, or in the one run of them all.
constexpr int64_t STRIPE_LOOKAHEAD_BYTES = 768, RUN_LOOKAHEAD_BYTES = 2048;

// One of the tiles of rows that a panel is multiplied with in turn.
struct PanelPass {
  int panel, tile, tiles;
};

// A product type, as `linear` calls it. In a tile, the packed rows take turns with their chunks.
struct Routines {
  int64_t most_rows, chunk_bytes;
  void (*pack)(const float* x, int chunks, char* tile, int row, int rows);
  void (*multiply)(const LinearOp& op, const char* tile, int rows, PanelPass pass, Floats (*sums)[2]);
};

constexpr int MOST_TILE_ROWS = 12;

template <class Product>
const Routines* routines_of() {
  using Chunk = typename Product::Chunk;
  static_assert(Product::ROWS <= MOST_TILE_ROWS);
  static constexpr Routines routines{
      Product::ROWS, sizeof(Chunk),
      [](const float* x, int chunks, char* tile, int row, int rows) {
        for (int i = 0; i < chunks; i++) Product::pack(x + i * CHUNK, reinterpret_cast<Chunk*>(tile)[i * rows + row]);
      },
      [](const LinearOp& op, const char* tile, int rows, PanelPass pass, Floats (*sums)[2]) {
        with_constant<Product::ROWS>(rows, [&](auto R) {
          Product::template multiply<R>(op, reinterpret_cast<const Chunk*>(tile), pass, sums);
        });
      }};
  return &routines;
}

// Where a chunk's weights are.
struct Cursor {
  const char* piece;  // In the first stripe.
  const char* scales;
  int64_t stripe_bytes;
  int64_t lookahead;  // From each piece to weights that are wanted later, and can arrive during the arithmetic.
  bool apart;
};

template <int BYTES>
INLINE void prefetch(const char* from) {
  UNROLL for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(from + line, 0, 2);
}

inline bool stripes_lie_apart(const LinearOp& op) { return op.stripe_bytes > op.chunk_bytes; }

template <class Product>
struct Striped : Product {
  template <int R>
  static __attribute__((noinline)) void multiply(const LinearOp& op, const typename Product::Chunk* x, PanelPass pass,
                                                 Floats (*result)[2]) {
    bool apart = stripes_lie_apart(op);
    int64_t chunks = op.chunks, piece_step = op.chunk_bytes, scale_step = apart ? sizeof(Floats) : piece_step;
    const char* scales = op.weight + STRIPES * op.stripe_bytes + pass.panel * chunks * scale_step;
    int64_t lookahead = apart ? STRIPE_LOOKAHEAD_BYTES : RUN_LOOKAHEAD_BYTES;
    // Several tiles reuse a panel from the cache, and each fetches its share of the next one.
    if (pass.tiles > 1) lookahead = op.panel_bytes + pass.tile * op.panel_bytes / pass.tiles;
    int64_t lookahead_step = ceil_div(piece_step, pass.tiles) - piece_step;
    Cursor at{op.weight + pass.panel * op.panel_bytes, scales, op.stripe_bytes, lookahead, apart};
    Floats sums[R][2];
    UNROLL for (int r = 0; r < R; r++) sums[r][0] = sums[r][1] = Floats{};
    for (int chunk = 0; chunk < chunks; chunk++, x += R) {
      Product::template accumulate<R>(x, at, sums);
      at.piece += piece_step, at.scales += scale_step, at.lookahead += lookahead_step;
    }
    UNROLL for (int r = 0; r < R; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
  }
};

struct Float32Weights {
  static constexpr int VECTORS = 2;
  static INLINE void widen(const char* from, Floats& left, Floats& right) {
    left = load(from), right = load(from + sizeof(Floats));
  }
};

struct Float16Weights {
  static constexpr int VECTORS = 1;
  static INLINE void widen(const char* from, Floats& left, Floats& right) {
    left = load_float16(from), right = load_float16(from + sizeof(Floats) / 2);
  }
};

// A lane holds a column of each half of the panel. A bfloat16 is the top of a float, so widening is exact.
struct Bfloat16Weights {
  static constexpr int VECTORS = 1;
  static INLINE void widen(const char* from, Floats& left, Floats& right) {
    Ints pairs = load<Ints>(from);
    left = (Floats)(pairs << 16), right = (Floats)(pairs & ~0xffff);
  }
};

struct FloatInputs {
  struct Chunk {
    float values[CHUNK];
  };

  static INLINE void pack(const float* from, Chunk& to) { std::memcpy(to.values, from, sizeof to.values); }
};

template <class Weights>
struct FloatProduct : FloatInputs {
  static constexpr int ROWS = REGISTERS == 32 ? 12 : 5, PIECE_BYTES = PIECE * Weights::VECTORS * sizeof(Floats);

  template <int R>
  static INLINE void accumulate(const Chunk* x, Cursor at, Floats (&sums)[R][2]) {
    _Pragma("GCC unroll 1") for (int first = 0; first < CHUNK; first += PIECE, at.piece += at.stripe_bytes) {
      prefetch<PIECE_BYTES>(at.piece + at.lookahead);
      UNROLL for (int k = 0; k < PIECE; k++) {
        Floats left, right;
        Weights::widen(at.piece + k * PIECE_BYTES / PIECE, left, right);
        UNROLL for (int r = 0; r < R; r++) {
          Floats value = splat(x[r].values[first + k]);
          sums[r][0] = fma(value, left, sums[r][0]);
          sums[r][1] = fma(value, right, sums[r][1]);
        }
      }
    }
  }
};

// Rounds a chunk to int8, and returns its scale. `rounded` gets the same integers, a lane each.
INLINE float round_chunk(const float* from, int8_t* to, Ints (&rounded)[CHUNK / LANES]) {
  float scale = int8_step(from, CHUNK), inverse = 1 / scale;
  UNROLL for (int i = 0; i < CHUNK; i += LANES) store_int8(to + i, rounded[i / LANES] = round_to_int8(load(from + i) * inverse));
  return scale;
}

// Each chunk of a row, and of a column of weights, has its own scale. A lane holds four inputs of one column.
struct Int8Product {
  static constexpr int ROWS = REGISTERS == 32 ? 6 : 4, PIECE_BYTES = 2 * sizeof(Ints);
  // Weights are stored plus 128, as VNNI wants one unsigned operand.
  using Dot = IntegerDot<255, 128, CHUNK>;

  struct Chunk {
    int8_t values[CHUNK];
    float scale;
    Dot::Start start;
  };

  static INLINE void pack(const float* from, Chunk& to) {
    Ints rounded[CHUNK / LANES], total = {};
    to.scale = round_chunk(from, to.values, rounded);
    UNROLL for (Ints each : rounded) total += each;
    to.start = Dot::start_for(to.values, sum(total));
  }

  template <int R>
  static INLINE void accumulate(const Chunk* x, Cursor at, Floats (&sums)[R][2]) {
    Ints totals[R][2];
    UNROLL for (int r = 0; r < R; r++) totals[r][0] = totals[r][1] = Dot::begin(x[r].start);
    UNROLL for (int k = 0; k < CHUNK; k += PIECE, at.piece += at.stripe_bytes) {
      Ints left = load<Ints>(at.piece), right = load<Ints>(at.piece + sizeof(Ints));
      prefetch<PIECE_BYTES>(at.piece + at.lookahead);
      UNROLL for (int r = 0; r < R; r++) {
        Ints inputs = splat(load<int32_t>(x[r].values + k));
        totals[r][0] = Dot::add(totals[r][0], left, inputs);
        totals[r][1] = Dot::add(totals[r][1], right, inputs);
      }
    }
    Floats scales[2];
    Bfloat16Weights::widen(at.scales, scales[0], scales[1]);
    // Scales that lie apart are a run of their own, with half a stripe's bytes for each chunk.
    prefetch<sizeof(Floats)>(at.scales + (at.apart ? at.lookahead / 2 : at.lookahead));
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int half = 0; half < 2; half++) {
        sums[r][half] = fma(to_floats(Dot::end(totals[r][half], x[r].start)), scales[half] * x[r].scale, sums[r][half]);
      }
    }
  }
};

#if defined(__AVX512BF16__)
// Inputs are rounded to bfloat16 too. A lane holds two inputs of one column.
struct Bfloat16Product {
  static constexpr int ROWS = 12, PIECE_BYTES = PIECE * sizeof(Ints);
  struct Chunk {
    int32_t pairs[CHUNK / 2];
  };

  static INLINE void pack(const float* from, Chunk& to) {
    store(to.pairs, _mm512_cvtne2ps_pbh(load(from + LANES), load(from)));
  }

  template <int R>
  static INLINE void accumulate(const Chunk* x, Cursor at, Floats (&sums)[R][2]) {
    _Pragma("GCC unroll 1") for (int first = 0; first < CHUNK; first += PIECE, at.piece += at.stripe_bytes) {
      prefetch<PIECE_BYTES>(at.piece + at.lookahead);
      UNROLL for (int k = 0; k < PIECE; k += 2) {
        __m512bh left = load<__m512bh>(at.piece + k * sizeof(Ints));
        __m512bh right = load<__m512bh>(at.piece + (k + 1) * sizeof(Ints));
        UNROLL for (int r = 0; r < R; r++) {
          __m512bh inputs = (__m512bh)splat(x[r].pairs[(first + k) / 2]);
          sums[r][0] = _mm512_dpbf16_ps(sums[r][0], left, inputs);
          sums[r][1] = _mm512_dpbf16_ps(sums[r][1], right, inputs);
        }
      }
    }
  }
};
#endif
