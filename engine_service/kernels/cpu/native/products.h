// The inner loops of `linear`, one for each layout of weights.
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
//   PIECE_BYTES  of weights, in one stripe of a chunk
//   pack         converts CHUNK floats to a Chunk
//   accumulate   adds one chunk of R rows to their sums
#pragma once

#include "simd.h"

constexpr int CHUNK = 32, STRIPES = 8, PIECE = CHUNK / STRIPES;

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

template <class Weights>
struct FloatProduct {
  static constexpr int ROWS = REGISTERS == 32 ? 12 : 5, PIECE_BYTES = PIECE * Weights::VECTORS * sizeof(Floats);
  struct Chunk {
    float values[CHUNK];
  };

  static INLINE void pack(const float* from, Chunk& to) { std::memcpy(to.values, from, sizeof to.values); }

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

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI
#endif

// Each chunk of a row, and of a column of weights, has its own scale. A lane holds four inputs of one column.
struct Int8Product {
  static constexpr int ROWS = REGISTERS == 32 ? 6 : 4, PIECE_BYTES = 2 * sizeof(Ints);
  struct Chunk {
    int8_t values[CHUNK];
    float scale;
    int32_t offset;  // Where the integer sum starts.
  };

  static INLINE void pack(const float* from, Chunk& to) {
    Floats peaks = {};
    UNROLL for (int i = 0; i < CHUNK; i += LANES) peaks = larger(magnitude(load(from + i)), peaks);
    to.scale = std::max(largest(peaks) / 127, 1e-30f);
    float inverse = 1 / to.scale;
    Floats total = {};
    UNROLL for (int i = 0; i < CHUNK; i += LANES) {
      Floats scaled = load(from + i) * inverse;
      store_rounded(to.values + i, scaled);
      total += scaled + ROUNDER - ROUNDER;
    }
#if defined(HAS_VNNI)
    to.offset = -128 * int32_t(sum(total));
#else
    to.offset = 0;
#endif
  }

  // Weights are stored plus 128, as VNNI wants one unsigned operand; `offset` takes that back out.
  static INLINE Ints dot(Ints total, Ints weights, Ints inputs) {
#if defined(HAS_VNNI) && defined(__AVX512F__)
    // In assembly because GCC copies the sum to another register around the intrinsic.
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
    return total;
#elif defined(HAS_VNNI)
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)weights, (__m256i)inputs);
#else
    weights ^= int32_t(0x80808080);
#if defined(__AVX512F__)
    __m512i w = (__m512i)weights, x = (__m512i)inputs;
    __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x));
    return total + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    // Moving the weight's sign to the input keeps each pair's sum within 16 bits.
    __m256i w = (__m256i)weights;
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)inputs, w));
    return total + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)total, (int8x16_t)weights, (int8x16_t)inputs);
#else
    int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
    int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x))), high = vpaddlq_s16(vmull_high_s8(w, x));
    return total + (Ints)vpaddq_s32(low, high);
#endif
#endif
  }

  template <int R>
  static INLINE void accumulate(const Chunk* x, Cursor at, Floats (&sums)[R][2]) {
    Ints totals[R][2];
    UNROLL for (int r = 0; r < R; r++) totals[r][0] = totals[r][1] = splat(x[r].offset);
    UNROLL for (int k = 0; k < CHUNK; k += PIECE, at.piece += at.stripe_bytes) {
      Ints left = load<Ints>(at.piece), right = load<Ints>(at.piece + sizeof(Ints));
      prefetch<PIECE_BYTES>(at.piece + at.lookahead);
      UNROLL for (int r = 0; r < R; r++) {
        Ints inputs = splat(load<int32_t>(x[r].values + k));
        totals[r][0] = dot(totals[r][0], left, inputs);
        totals[r][1] = dot(totals[r][1], right, inputs);
      }
    }
    Floats scales[2];
    Bfloat16Weights::widen(at.scales, scales[0], scales[1]);
    prefetch<sizeof(Floats)>(at.scales + (at.lookahead >> at.apart));
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int half = 0; half < 2; half++) {
        sums[r][half] = fma(to_floats(totals[r][half]), scales[half] * x[r].scale, sums[r][half]);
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
