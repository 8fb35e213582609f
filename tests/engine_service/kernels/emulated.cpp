// Runs one product, and one attention with a 16-bit cache, on arrays from standard input. See test_neon.py.
#include <numeric>

#include "attention.h"
#include "emulated.h"
#include "form_library.cpp"
#include "linear.h"

constexpr int ROWS = 300, INPUTS = 512, OUTPUTS = 96, HEAD_DIM = 24, PADDED_DIM = 32;

int main() {
  Workers workers(2);
  int blocks = OUTPUTS * INPUTS / BLOCK, steps = HAS_STEPS ? OUTPUTS * INPUTS / GROUP : 0;
  Rows rows{take<uint32_t>(OUTPUTS * INPUTS / 4), take<Scale>(blocks), take<Scale>(HAS_OFFSETS * blocks),
            take<int8_t>(steps), take<int8_t>(HAS_OFFSETS * steps)};
  std::vector<char> packed(blocks / COLUMNS * BLOCK_BYTES);
  tandem_pack(&rows, OUTPUTS / COLUMNS, INPUTS / BLOCK, packed.data());

  std::vector<float> results(ROWS * (OUTPUTS + 2 * HEAD_DIM));
  LinearOp linear{};
  linear.input = take<float>(ROWS * INPUTS), linear.output = results.data(), linear.weight = packed.data();
  linear.inputs = INPUTS, linear.outputs = linear.output_width = OUTPUTS;
  linear.panels = OUTPUTS / COLUMNS, linear.chunks = INPUTS / CHUNK, linear.panel_bytes = packed.size() / linear.panels;
  linear.layout = QUANTIZED, linear.routines = tandem_routines();
  ::linear(linear, nullptr, ROWS, workers);

  std::vector<int32_t> counting(ROWS), zeros(ROWS), lengths(ROWS, ROWS);
  std::iota(counting.begin(), counting.end(), 0);
  AttentionOp op{};
  op.element_bytes = 2, op.block_bytes = op.head_bytes = 2 * BLOCK_TOKENS * PADDED_DIM * op.element_bytes;
  std::vector<char> pool(ceil_div(ROWS, BLOCK_TOKENS) * op.block_bytes);
  op.input = results.data(), op.output = results.data() + ROWS * OUTPUTS, op.layer_start = pool.data();
  op.heads = 2, op.kv_heads = op.stores = op.causal = 1, op.head_dim = HEAD_DIM, op.padded_dim = PADDED_DIM;
  op.input_width = OUTPUTS, op.query_dim = HEAD_DIM, op.takes_values = 1;
  op.scale = 1.0 / 64, op.tables = op.indexes = counting.data(), op.table_starts = zeros.data(), op.lengths = lengths.data();
  attention(op, ROWS, workers);
  std::fwrite(results.data(), sizeof(float), results.size(), stdout);
}
