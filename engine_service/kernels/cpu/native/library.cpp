// The entry points. A program is a list of operators, run in one call that never touches Python.
#include "adapt.h"
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "recurrence.h"
#include "selection.h"

namespace {
// Operators share their scratch memory and the workers, so programs take turns.
std::mutex turn;
// Never destroyed at exit, when a daemon thread may still be in a program.
Workers* workers = nullptr;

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
      case ADAPT: adapt(*static_cast<const AdaptOp*>(ops[i]), rows, *workers); break;
      case FINISH: finish(*static_cast<const FinishOp*>(ops[i]), rows, *workers); break;
      case CHOOSE: choose(*static_cast<const ChooseOp*>(ops[i]), rows, *workers); break;
      case EXPERTS: experts(*static_cast<const ExpertsOp*>(ops[i]), next_linear(ops, i + 1, count), rows, *workers); break;
      case NORMALIZE: normalize(*static_cast<const NormalizeOp*>(ops[i]), rows, *workers); break;
      case COMBINE: combine(*static_cast<const CombineOp*>(ops[i]), rows, *workers); break;
      case CONVOLVE: convolve(*static_cast<const ConvolveOp*>(ops[i]), rows, *workers); break;
      case SCAN: scan(*static_cast<const ScanOp*>(ops[i]), rows, *workers); break;
      case ATTENTION: attention(*static_cast<const AttentionOp*>(ops[i]), rows, *workers); break;
    }
  }
}

void tandem_penalize(float* scores, int rows, int width, const Tallied* tallies, const Penalties* penalties, int count) {
  std::lock_guard lock(turn);
  workers->run(count, [&](int i) {
    int64_t row = tallies[i].row;
    if (0 <= row && row < rows) penalize(scores + row * width, width, tallies[i], penalties[i]);
  });
}

void tandem_cut_tail(float* scores, int rows, int width, const float* masses, const int32_t* keep) {
  std::lock_guard lock(turn);
  workers->run(rows, [&](int row) { cut_tail(scores + int64_t(row) * width, width, masses[row], keep[row]); });
}

void tandem_keep_typical(float* scores, int rows, int width, const float* masses, const int32_t* keep) {
  std::lock_guard lock(turn);
  workers->run(rows, [&](int row) { keep_typical(scores + int64_t(row) * width, width, masses[row], keep[row]); });
}
}
#pragma GCC visibility pop
