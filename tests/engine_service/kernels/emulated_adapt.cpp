// Adds a term of each type of weight to its own rows, on arrays from standard input. See test_neon.py.
#include "adapt.h"
#include "emulated.h"

constexpr int SLOTS = 3, ROWS = 7 * SLOTS, INPUTS = 75, OUTPUTS = 37, RANK = 19;

int main() {
  Workers workers(2);
  Term terms[SLOTS];
  WeightLayout types[SLOTS] = {FLOAT32, FLOAT16, BFLOAT16};
  for (int slot = 0; slot < SLOTS; slot++) {
    int panel_bytes = TERM_PANEL * (types[slot] == FLOAT32 ? 4 : 2);
    terms[slot] = {take<char>(ceil_div(RANK, TERM_PANEL) * INPUTS * panel_bytes),
                   take<char>(ceil_div(OUTPUTS, TERM_PANEL) * RANK * panel_bytes),
                   take<float>(OUTPUTS), take<float>(OUTPUTS), RANK, types[slot], 0.7, 0, OUTPUTS};
  }
  AdaptOp op{ADAPT, take<float>(ROWS * INPUTS), take<float>(ROWS * OUTPUTS), take<int32_t>(ROWS), terms, 1, 1, INPUTS, OUTPUTS};
  adapt(op, ROWS, workers);
  std::fwrite(op.output, sizeof(float), ROWS * OUTPUTS, stdout);
}
