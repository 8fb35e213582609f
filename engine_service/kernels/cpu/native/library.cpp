// The entry points. A program is a list of operators, run in one call that never touches Python.
#include "attention.h"
#include "linear.h"

namespace {
// Operators share their scratch memory and the workers, so programs take turns.
std::mutex turn;
// Never destroyed at exit, when a daemon thread may still be in a program.
Workers* workers = nullptr;

void linear(const LinearOp& op, const LinearOp* next, int rows, Workers& workers) {
  switch (op.layout) {
    case FLOAT32: return linear_with<Striped<FloatProduct<Float32Weights>>>(op, next, rows, workers);
    case FLOAT16: return linear_with<Striped<FloatProduct<Float16Weights>>>(op, next, rows, workers);
    case BFLOAT16: return linear_with<Striped<FloatProduct<Bfloat16Weights>>>(op, next, rows, workers);
    case INT8: return linear_with<Striped<Int8Product>>(op, next, rows, workers);
#if defined(__AVX512BF16__)
    case BFLOAT16_DOT: return linear_with<Striped<Bfloat16Product>>(op, next, rows, workers);
#endif
    case QUANTIZED: return op.kernel(op, next, rows, workers);
    default: std::abort();
  }
}

const LinearOp* next_linear(const void* const* ops, int first, int count) {
  for (int i = first; i < count; i++) {
    if (*static_cast<const Kind*>(ops[i]) == LINEAR) return static_cast<const LinearOp*>(ops[i]);
  }
  return nullptr;
}
}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int tandem_lanes() { return LANES; }

void tandem_set_threads(int count) {
  std::lock_guard lock(turn);
  if (workers && workers->count() == count) return;
  delete workers;
  workers = new Workers(count);
}

void tandem_run(const void* const* ops, int count, int rows) {
  std::lock_guard lock(turn);
  for (int i = 0; i < count && rows > 0; i++) {
    switch (*static_cast<const Kind*>(ops[i])) {
      case LINEAR: linear(*static_cast<const LinearOp*>(ops[i]), next_linear(ops, i + 1, count), rows, *workers); break;
      case NORMALIZE: normalize(*static_cast<const NormalizeOp*>(ops[i]), rows, *workers); break;
      case COMBINE: combine(*static_cast<const CombineOp*>(ops[i]), rows, *workers); break;
      case ATTENTION: attention(*static_cast<const AttentionOp*>(ops[i]), rows, *workers); break;
    }
  }
}
}
#pragma GCC visibility pop
