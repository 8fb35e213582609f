// Mixtures of experts. cpu/experts.py declares the same structures, field for field.
//
// A row's route is the numbers of its experts, as floats, and then their shares. A visit is one row at one expert.
// A row adds up its visits in the order of the experts' numbers, so the rows beside it change no bit.
#pragma once

#include <numeric>

#include "linear.h"

struct ChooseOp {
  Kind kind;
  const float* input;
  float* output;
  const float *bias, *correction, *expert_scales;
  int64_t experts, chosen, sigmoid, renormalizes, groups, kept_groups;
  double scale;
};

struct Expert {
  LinearOp inward[2];  // Two parts if the gate and the value are stored in different forms.
  int64_t inward_parts;
  LinearOp outward;
};

struct ExpertsOp {
  Kind kind;
  const float* input;
  float* output;
  const float* residual;
  const float* routes;
  const Expert* experts;
  int64_t count, chosen;
  Activation activation;
  int64_t gated;
  double limit, slope, shift;
};

// The places of the `kept` largest merits, best first. Whatever the merits, NaN included, no place is there twice.
inline void find_best(const float* merits, int count, int kept, int* best) {
  for (int place = 0; place < count; place++) {
    int rank = std::min(place, kept);
    for (; rank > 0 && merits[place] > merits[best[rank - 1]]; rank--) {
      if (rank < kept) best[rank] = best[rank - 1];
    }
    if (rank < kept) best[rank] = place;
  }
}

inline void drop_groups(const ChooseOp& op, float* merits, float* group_merits, int* best) {
  int size = op.experts / op.groups;
  for (int group = 0; group < op.groups; group++) {
    const float* own = merits + group * size;
    find_best(own, size, 2, best);
    group_merits[group] = own[best[0]] + own[best[1]];
  }
  find_best(group_merits, op.groups, op.groups, best);
  for (int rank = op.kept_groups; rank < op.groups; rank++) std::fill_n(merits + best[rank] * size, size, -INFINITY);
}

inline void choose_for_row(const ChooseOp& op, const float* logits, float* route) {
  static thread_local Scratch float_scratch, place_scratch;
  int count = op.experts;
  float *merits = float_scratch.reserve<float>(3 * count), *scores = merits + count, *spare = scores + count;
  int* best = place_scratch.reserve<int>(count);

  for (int i = 0; i < count; i++) merits[i] = op.bias ? logits[i] + op.bias[i] : logits[i];
  float peak = *std::max_element(merits, merits + count);
  Floats totals = {};
  for (int i = 0; i < count; i += LANES) {
    Floats x = load_first(merits + i, count - i), score = op.sigmoid ? activate(x, SIGMOID) : exp(x - peak);
    store_first(scores + i, score, count - i);
    totals += lane_numbers() < count - i ? score : Floats{};
  }
  for (int i = 0; op.sigmoid && i < count; i++) merits[i] = op.correction ? scores[i] + op.correction[i] : scores[i];
  if (op.kept_groups < op.groups) drop_groups(op, merits, spare, best);
  find_best(merits, count, op.chosen, best);

  float total = op.renormalizes ? 1e-20f : op.sigmoid ? 1 : sum(totals);
  for (int i = 0; op.renormalizes && i < op.chosen; i++) total += scores[best[i]];
  for (int i = 0; i < op.chosen; i++) {
    route[i] = best[i];
    route[op.chosen + i] = scores[best[i]] / total * (op.expert_scales ? op.expert_scales[best[i]] : 1) * float(op.scale);
  }
}

inline void choose(const ChooseOp& op, int rows, Workers& workers) {
  workers.run(ceil_div(rows, ROWS_A_TASK), [&](int task) {
    for (int64_t row = task * ROWS_A_TASK; row < std::min(rows, (task + 1) * ROWS_A_TASK); row++) {
      choose_for_row(op, op.input + row * op.experts, op.output + row * 2 * op.chosen);
    }
  });
}

struct Visits {
  struct Visit {
    int row;
    float share;
  };
  // By expert, and then by row.
  std::vector<Visit> all;
  // Where each expert's begin, and then their end.
  std::vector<int> starts;

  void sort(const ExpertsOp& op, int rows) {
    all.resize(rows * op.chosen);
    starts.assign(op.count + 1, 0);
    for (int row = 0; row < rows; row++) {
      for (int i = 0; i < op.chosen; i++) starts[int(op.routes[row * 2 * op.chosen + i])]++;
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int row = rows - 1; row >= 0; row--) {
      const float* route = op.routes + row * 2 * op.chosen;
      for (int i = 0; i < op.chosen; i++) all[--starts[int(route[i])]] = {row, route[op.chosen + i]};
    }
  }
};

inline const float* fire(const ExpertsOp& op, const float* projected, int neurons) {
  static thread_local Scratch scratch;
  float* fired = scratch.reserve<float>(neurons + LANES);
  Floats limit = splat(float(op.limit));
  float slope = op.slope, inverse_slope = 1 / slope, shift = op.shift;
  for (int i = 0; i < neurons; i += LANES) {
    Floats gate = load_first(projected + i, neurons - i);
    Floats y = activate((gate > limit ? limit : gate) * slope, op.activation) * inverse_slope;
    if (op.gated) {
      Floats value = load_first(projected + neurons + i, neurons - i);
      y *= (value > limit ? limit : value < -limit ? -limit : value) + shift;
    }
    store(fired + i, y);
  }
  return fired;
}

// Takes the visits of the experts from `first` to `end` through both projections, and adds them to their rows.
inline void run_wave(const ExpertsOp& op, const Visits& visits, int first, int end, const LinearOp* next, Workers& workers) {
  static Scratch projected_scratch, result_scratch;
  static std::vector<Projection> inward, outward;
  int64_t width = op.experts->outward.outputs, neurons = op.experts->outward.inputs;
  int64_t projected_width = op.experts->inward->output_width, count = visits.starts[end] - visits.starts[first];
  const Visits::Visit* own = visits.all.data() + visits.starts[first];
  float* projected = projected_scratch.reserve<float>(count * projected_width);
  float* results = result_scratch.reserve<float>(count * width);

  inward.clear(), outward.clear();
  for (int number = first; number < end; number++) {
    const Expert& expert = op.experts[number];
    int start = visits.starts[number] - visits.starts[first], rows = visits.starts[number + 1] - visits.starts[number];
    if (rows == 0) continue;
    for (int part = 0; part < expert.inward_parts; part++) inward.emplace_back(expert.inward[part], projected, start, rows);
    outward.emplace_back(expert.outward, results, start, rows);
  }
  auto input_of = [&](int64_t visit) { return op.input + own[visit].row * width; };
  project(inward.data(), inward.size(), input_of, nullptr, workers);
  auto neurons_of = [&](int64_t visit) { return fire(op, projected + visit * projected_width, neurons); };
  project(outward.data(), outward.size(), neurons_of, next, workers);

  int shares = count > 2 * ROWS_A_TASK ? workers.count() : 1;
  workers.run(shares, [&](int share) {
    for (int64_t visit = 0; visit < count; visit++) {
      if (own[visit].row % shares != share) continue;
      float* total = op.output + own[visit].row * width;
      for (int i = 0; i < width; i += LANES) {
        Floats result = load_first(results + visit * width + i, width - i);
        store_first(total + i, fma(result, splat(own[visit].share), load_first(total + i, width - i)), width - i);
      }
    }
  });
}

// Experts run a few at a time, so that what one projection leaves for the next is still in the cache.
constexpr int WAVE_VISITS_A_THREAD = 64;

inline void experts(const ExpertsOp& op, const LinearOp* next, int rows, Workers& workers) {
  static Visits visits;
  visits.sort(op, rows);
  int64_t width = op.experts->outward.outputs;
  workers.run(ceil_div(rows, ROWS_A_TASK), [&](int task) {
    int64_t at = task * ROWS_A_TASK * width, count = std::min(ROWS_A_TASK, rows - task * ROWS_A_TASK) * width;
    op.residual ? std::copy_n(op.residual + at, count, op.output + at) : std::fill_n(op.output + at, count, 0.0f);
  });
  for (int first = 0, end = 0; visits.starts[first] < visits.starts.back(); first = end) {
    while (end < op.count && visits.starts[end] - visits.starts[first] < WAVE_VISITS_A_THREAD * workers.count()) end++;
    run_wave(op, visits, first, end, visits.starts[end] == visits.starts.back() ? next : nullptr, workers);
  }
}
