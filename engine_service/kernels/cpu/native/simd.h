// One vector type for AVX-512, AVX2 and NEON, and the few functions that the kernels need of it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The CPU kernels need AVX2 or NEON"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#else
constexpr int LANES = 4, REGISTERS = 32;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `count` lanes; the rest are zero.
INLINE Floats load_first(const float* from, int count) {
  if (count >= LANES) return load(from);
  float lanes[LANES] = {};
  for (int i = 0; i < count; i++) lanes[i] = from[i];
  return load(lanes);
}

INLINE void store_first(float* to, Floats value, int count) {
  if (count >= LANES) return store(to, value);
  float lanes[LANES];
  store(lanes, value);
  for (int i = 0; i < count; i++) to[i] = lanes[i];
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

INLINE Ints lane_numbers() {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// The build turns contraction off, so these are the only fused operations, and every sum has one order.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return vfmaq_f32(c, a, b);
#endif
}

INLINE Floats load_float16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  return vcvt_f32_f16(load<float16x4_t>(from));
#endif
}

struct Float16 {
  uint16_t bits;
};

INLINE void store_float16(Float16* to, Floats x) {
#if defined(__AVX512F__)
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  store(to, vcvt_f16_f32(x));
#endif
}

INLINE Ints load_integers(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

INLINE Floats load_widened(const float* from) { return load(from); }
INLINE Floats load_widened(const Float16* from) { return load_float16(from); }
INLINE Floats load_widened(const int8_t* from) { return to_floats(load_integers(from)); }

// Adding this pushes a float's fraction out, which rounds it to the nearest even integer.
constexpr float ROUNDER = 12582912.0f;

// For values within int8. Whatever the others give, NaN included, is within it too.
INLINE Ints round_to_int8(Floats x) { return (Ints)(x + ROUNDER) << 24 >> 24; }

INLINE void store_int8(int8_t* to, Ints x) {
  using Bytes = int8_t __attribute__((vector_size(LANES)));
  store(to, __builtin_convertvector(x, Bytes));
}

template <class Vector, class Combine>
INLINE auto reduce(Vector x, Combine combine) {
  UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
#if defined(__clang__)
    Vector other;
    UNROLL for (int i = 0; i < LANES; i++) other[i] = x[i ^ half];
#else
    Vector other = __builtin_shuffle(x, lane_numbers() ^ half);
#endif
    x = combine(x, other);
  }
  return x[0];
}

INLINE float sum(Floats x) { return reduce(x, [](Floats a, Floats b) { return a + b; }); }
INLINE int32_t sum(Ints x) { return reduce(x, [](Ints a, Ints b) { return a + b; }); }
INLINE float largest(Floats x) { return reduce(x, larger); }

// The step that fits `count` values into -127 to 127. Sizes are compared by their bits, so that a NaN is not lost.
INLINE float int8_step(const float* values, int count) {
  auto greater = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints peaks = {};
  UNROLL for (int i = 0; i < count; i += LANES) peaks = greater((Ints)magnitude(load_first(values + i, count - i)), peaks);
  int32_t peak = reduce(peaks, greater);
  return std::max(load<float>(&peak) / 127, 1e-30f);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its series. Results too small to be normal are zero.
INLINE Floats exp(Floats x) {
  Ints vanishes = x < -87.0f;
  x = vanishes ? Floats{} : x;
  x = x > 88.0f ? splat(88.0f) : x;
  Floats shifted = fma(x, splat(1.44269504f), splat(ROUNDER));
  Floats n = shifted - ROUNDER;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return vanishes ? Floats{} : series * (Floats)(((Ints)shifted + 127) << 23);
}

// Calls body(std::integral_constant<int, count>), so that loops over `count` can keep their sums in registers.
template <int MOST, class Body>
INLINE void with_constant(int count, Body body) {
  if (count >= MOST) return body(std::integral_constant<int, MOST>{});
  if constexpr (MOST > 1) with_constant<MOST - 1>(count, body);
}
