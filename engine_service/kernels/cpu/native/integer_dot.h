// Products of unsigned codes and int8 inputs, four of which are added up in each lane.
#pragma once

#include "simd.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI
#endif

#if defined(__AVX512F__)
INLINE Ints multiply_pairs(Ints a, Ints b) { return (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints add_pairs(Ints pairs) { return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }
INLINE Ints byte_sizes(Ints a) { return (Ints)_mm512_abs_epi8((__m512i)a); }
INLINE Ints with_signs(Ints a, Ints signs) {
  return (Ints)_mm512_mask_sub_epi8((__m512i)a, _mm512_movepi8_mask((__m512i)signs), __m512i{}, (__m512i)a);
}
#elif defined(__AVX2__)
INLINE Ints multiply_pairs(Ints a, Ints b) { return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints add_pairs(Ints pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
INLINE Ints byte_sizes(Ints a) { return (Ints)_mm256_abs_epi8((__m256i)a); }
INLINE Ints with_signs(Ints a, Ints signs) { return (Ints)_mm256_sign_epi8((__m256i)a, (__m256i)signs); }
#endif

// Sums of COUNT products of an input and a code less ZERO: `end(add(...add(begin(start), ...)...), start)`.
// Each processor's instructions take their own SUBTRACTED off a code, and `start` makes up the difference.
template <int LARGEST, int ZERO, int COUNT>
struct IntegerDot {
#if defined(HAS_VNNI)
  static constexpr bool STAYS_SHORT = false;
  static constexpr int SUBTRACTED = 0;

  static INLINE Ints add(Ints total, Ints codes, Ints inputs) {
#if defined(__AVX512F__)
    // In assembly because GCC copies the sum to another register around the intrinsic.
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(inputs));
    return total;
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)codes, (__m256i)inputs);
#endif
  }
#elif defined(__AVX2__)
  // Each 16-bit half of a lane takes COUNT / 2 products, of inputs from -127 to 127. If they fit, it is widened once:
  //   4 bits, 32 inputs               15 * 127 * 16 = 30,480
  //   5 bits, 32 inputs, centred      16 * 127 * 16 = 32,512
  //   6 bits, 16 inputs, centred      32 * 127 *  8 = 32,512
  // The start does the centring, and a sum that wraps around on the way still ends right. Others widen each pair.
  static constexpr int MIDDLE = (LARGEST + 1) / 2, LARGEST_FOR_SHORTS = INT16_MAX / 127 / (COUNT / 2);
  static constexpr bool STAYS_SHORT = MIDDLE <= LARGEST_FOR_SHORTS;
  static constexpr int SUBTRACTED = LARGEST > 127 ? 128 : STAYS_SHORT && LARGEST > LARGEST_FOR_SHORTS ? MIDDLE : 0;

  static INLINE Ints add(Ints total, Ints codes, Ints inputs) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
    if (LARGEST > 127) {
      // Moving the weight's sign to the input keeps each pair's sum within 16 bits.
      codes ^= int32_t(0x80808080);
      inputs = with_signs(inputs, codes), codes = byte_sizes(codes);
    }
    Ints pairs = multiply_pairs(codes, inputs);
    total = STAYS_SHORT ? (Ints)((Shorts)total + (Shorts)pairs) : total + add_pairs(pairs);
    // Or GCC reorders the additions, and runs out of registers.
    asm("" : "+v"(total));
    return total;
  }
#else
  static constexpr bool STAYS_SHORT = false;
  static constexpr int SUBTRACTED = LARGEST > 127 ? 128 : 0;

  static INLINE Ints add(Ints total, Ints codes, Ints inputs) {
    int8x16_t w = (int8x16_t)(SUBTRACTED ? codes ^ int32_t(0x80808080) : codes), x = (int8x16_t)inputs;
#if defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)total, w, x);
#else
    int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x))), high = vpaddlq_s16(vmull_high_s8(w, x));
    return total + (Ints)vpaddq_s32(low, high);
#endif
  }
#endif

  static constexpr bool IS_CENTERED = STAYS_SHORT && SUBTRACTED;

  struct Start {
    int32_t wide;
    // For the two halves of a lane, which take alternate pairs of inputs.
    int16_t shorts[IS_CENTERED ? 2 : 0];
  };

  static INLINE Start start_for(const int8_t* inputs, int32_t their_sum) {
    Start start{(SUBTRACTED - ZERO) * their_sum};
    if constexpr (IS_CENTERED) {
      for (int i = 0; i < COUNT; i++) start.shorts[i / 2 % 2] -= SUBTRACTED * inputs[i];
    }
    return start;
  }

  static INLINE Ints begin(const Start& start) {
    if constexpr (IS_CENTERED) return splat(load<int32_t>(start.shorts));
    return STAYS_SHORT ? Ints{} : wide(start);
  }

  static INLINE Ints end(Ints total, const Start& start) {
#if defined(__AVX2__)
    if (STAYS_SHORT) return add_pairs(total) + wide(start);
#endif
    return total;
  }

 private:
  static INLINE Ints wide(const Start& start) { return SUBTRACTED == ZERO ? Ints{} : splat(start.wide); }
};
