// How quantized weights lie in a panel. The build defines the FORM_ names, from the `Form` of quantized.py.
//
// A panel is a run of blocks. Each has its scales, its offsets, its groups' steps, and then the codes of its chunks.
// A chunk's codes are eight pieces for each half of the panel: in a piece, a lane holds four inputs of one column.
// Codes are cut into a low and a high plane of 8, 4, 2 or 1 bits, and several pieces share the bytes of a plane.
#pragma once

#include "products.h"

struct Bfloat16 {
  uint16_t bits;
};

using Scale = FORM_SCALE;
constexpr int BITS = FORM_BITS, BLOCK = FORM_BLOCK;
constexpr bool HAS_OFFSETS = FORM_HAS_OFFSETS, HAS_STEPS = FORM_GROUP > 0, HAS_SMALL_STEPS = FORM_HAS_SMALL_STEPS;
constexpr bool HAS_LEVELS = FORM_HAS_LEVELS, IS_FLOAT8 = FORM_IS_FLOAT8;
constexpr int8_t LEVELS[16] = {FORM_LEVELS};
// Levels are looked up less the lowest of them, so that they can be treated as codes.
constexpr int ZERO = HAS_LEVELS ? -*std::min_element(LEVELS, LEVELS + 16) : FORM_ZERO;
constexpr int LARGEST_CODE = HAS_LEVELS ? ZERO + *std::max_element(LEVELS, LEVELS + 16) : (1 << BITS) - 1;
// The inputs whose products are added up as integers.
constexpr int GROUP = HAS_STEPS ? FORM_GROUP : CHUNK;

constexpr int COLUMNS = 2 * LANES, PIECES = CHUNK / PIECE;
constexpr int LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = BITS - LOW_BITS;
constexpr int STEP_BYTES = HAS_STEPS ? BLOCK / GROUP * COLUMNS : 0;
constexpr int OFFSETS_AT = COLUMNS * sizeof(Scale), SCALE_STEPS_AT = OFFSETS_AT * (1 + HAS_OFFSETS);
constexpr int OFFSET_STEPS_AT = SCALE_STEPS_AT + (HAS_SMALL_STEPS ? 0 : STEP_BYTES);
constexpr int CODES_AT = HAS_OFFSETS ? OFFSET_STEPS_AT + STEP_BYTES : SCALE_STEPS_AT + STEP_BYTES;
constexpr int CHUNK_CODE_BYTES = 2 * BITS * sizeof(Ints), BLOCK_BYTES = CODES_AT + BLOCK / CHUNK * CHUNK_CODE_BYTES;

INLINE Floats load_widened(const Bfloat16* from) {
  using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
  return (Floats)(__builtin_convertvector(load<Shorts>(from), Ints) << 16);
}

// A piece's bits of one plane, moved up to bit TO of each byte. The plane has WIDTH vectors.
template <int WIDTH, int TO>
INLINE Ints plane_bits(const char* plane, int piece) {
  Ints bytes = load<Ints>(plane + piece % WIDTH * sizeof(Ints));
  if constexpr (WIDTH == 8) return bytes;
  int from = piece / WIDTH * WIDTH;
  return (from > TO ? bytes >> (from - TO) : bytes << (TO - from)) & int32_t((((1u << WIDTH) - 1) << TO) * 0x01010101u);
}

INLINE Ints look_up_levels(Ints codes) {
  using Table = uint8_t __attribute__((vector_size(16)));
  Table table = load<Table>(LEVELS) + uint8_t(ZERO);
#if defined(__AVX512F__)
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)codes);
#elif defined(__AVX2__)
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)codes);
#else
  return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#endif
}

// One half of a panel, within one block. Groups and pieces are numbered from the block's start.
struct HalfBlock {
  const char* start;
  int half;

  INLINE Floats scales(int group) const { return stepped(0, SCALE_STEPS_AT, group, 0); }
  INLINE Floats offsets(int group) const { return stepped(OFFSETS_AT, OFFSET_STEPS_AT, group, 4); }

  // A byte for each code.
  INLINE Ints codes(int chunk, int piece) const {
    const char* low = start + CODES_AT + chunk * CHUNK_CODE_BYTES + half * BITS * sizeof(Ints);
    Ints codes = plane_bits<LOW_BITS, 0>(low, piece);
    if constexpr (HIGH_BITS > 0) codes |= plane_bits<HIGH_BITS, LOW_BITS>(low + LOW_BITS * sizeof(Ints), piece);
    return HAS_LEVELS ? look_up_levels(codes) : codes;
  }

 private:
  INLINE Floats stepped(int at, int steps_at, int group, int small_step_shift) const {
    Floats of_block = load_widened(reinterpret_cast<const Scale*>(start + at) + half * LANES);
    if (!HAS_STEPS) return of_block;
    Ints steps = load_integers(reinterpret_cast<const int8_t*>(start + steps_at) + group * COLUMNS + half * LANES);
    return of_block * to_floats(HAS_SMALL_STEPS ? steps >> small_step_shift & 15 : steps);
  }
};

// The `Blocks` of quantized.py: rows of a matrix, each of which becomes a column of a panel.
struct Rows {
  const uint32_t* codes;
  const Scale *scales, *offsets;
  const int8_t *scale_steps, *offset_steps;
};

template <int WIDTH, int FROM>
INLINE void pack_plane(const uint32_t* pieces, uint32_t* lane) {
  UNROLL for (int vector = 0; vector < WIDTH; vector++) {
    uint32_t bytes = 0;
    UNROLL for (int shift = 0; shift < 8; shift += WIDTH) {
      bytes |= (pieces[shift + vector] >> FROM & ((1u << WIDTH) - 1) * 0x01010101u) << shift;
    }
    lane[vector * LANES] = bytes;
  }
}

// `source` counts the blocks of all rows.
inline void pack_column(const Rows& rows, int64_t source, char* block, int column) {
  reinterpret_cast<Scale*>(block)[column] = rows.scales[source];
  if (HAS_OFFSETS) reinterpret_cast<Scale*>(block + OFFSETS_AT)[column] = rows.offsets[source];
  for (int group = 0; HAS_STEPS && group < BLOCK / GROUP; group++) {
    int64_t from = source * (BLOCK / GROUP) + group, to = group * COLUMNS + column;
    block[SCALE_STEPS_AT + to] = rows.scale_steps[from];
    if (HAS_OFFSETS && HAS_SMALL_STEPS) block[OFFSET_STEPS_AT + to] |= rows.offset_steps[from] << 4;
    if (HAS_OFFSETS && !HAS_SMALL_STEPS) block[OFFSET_STEPS_AT + to] = rows.offset_steps[from];
  }
  for (int chunk = 0; chunk < BLOCK / CHUNK; chunk++) {
    const uint32_t* pieces = rows.codes + (source * BLOCK + chunk * CHUNK) / PIECE;
    uint32_t* lane = reinterpret_cast<uint32_t*>(block + CODES_AT + chunk * CHUNK_CODE_BYTES);
    lane += column / LANES * BITS * LANES + column % LANES;
    pack_plane<LOW_BITS, 0>(pieces, lane);
    if constexpr (HIGH_BITS > 0) pack_plane<HIGH_BITS, LOW_BITS>(pieces, lane + LOW_BITS * LANES);
  }
}
