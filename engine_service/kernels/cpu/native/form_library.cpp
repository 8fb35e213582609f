// The entry points for one form of quantized weights, in one arithmetic. Each is compiled when a model first needs it.
#include "block_products.h"

#pragma GCC visibility push(default)
extern "C" {

int tandem_block_bytes() { return BLOCK_BYTES; }

void tandem_pack(const Rows* rows, int panels, int blocks, char* packed) {
  for (int64_t panel = 0; panel < panels; panel++) {
    for (int block = 0; block < blocks; block++, packed += BLOCK_BYTES) {
      for (int column = 0; column < COLUMNS; column++) {
        pack_column(*rows, (panel * COLUMNS + column) * blocks + block, packed, column);
      }
    }
  }
}

void tandem_read_rows(const char* packed, int blocks, const int64_t* ids, int count, float* rows) {
  for (int i = 0; i < count; i++) {
    int column = ids[i] % COLUMNS;
    for (int block = 0; block < blocks; block++) {
      HalfBlock half{packed + (ids[i] / COLUMNS * blocks + block) * BLOCK_BYTES, column / LANES};
      for (int at = 0; at < BLOCK; at += PIECE) {
        Widener widener(half, at / GROUP);
        Ints piece = half.codes(at / CHUNK, at % CHUNK / PIECE);
        for (int k = 0; k < PIECE; k++) *rows++ = widener.weights(piece, k)[column % LANES];
      }
    }
  }
}

// The main library calls these, for an operator that has them as its `routines`.
const Routines* tandem_routines() { return routines_of<BlockProduct<FORM_ARITHMETIC>>(); }
}
#pragma GCC visibility pop
