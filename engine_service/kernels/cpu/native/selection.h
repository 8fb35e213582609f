// Penalties, and the cuts of top-p and typical sampling. `device/selector.py` defines their results.
//
// A cut lies where the probabilities, added in the order of some key, pass a limit. A histogram of the keys finds
// the bucket in which that happens, and only that bucket is sorted.
#pragma once

#include <vector>

#include "simd.h"

struct Tallied {
  int64_t row;
  // A token and its count, then the next token and its count.
  const int32_t* entries;
  int64_t length;
};

struct Penalties {
  double repetition, presence, frequency;
};

inline void penalize(float* scores, int width, const Tallied& tally, const Penalties& penalties) {
  constexpr int AHEAD = 64;
  const float repetition = penalties.repetition;
  for (int64_t i = 0; i < tally.length; i += 2) {
    // Tokens come in no order, so the processor cannot guess which score is next.
    if (i + AHEAD < tally.length) __builtin_prefetch(scores + tally.entries[i + AHEAD], 1);
    int32_t token = tally.entries[i], count = tally.entries[i + 1];
    if (token < 0 || token >= width) continue;
    // Signs come in no order, so a branch on them would be guessed wrong half of the time.
    float score = scores[token], outcomes[] = {score / repetition, score * repetition};
    scores[token] = outcomes[score < 0] - (count ? float(penalties.presence + penalties.frequency * count) : 0.0f);
  }
}

// A token's place in the order: by key, and then by id.
using Ranked = std::pair<float, int>;

// The probabilities of a row of scores.
class Distribution {
 public:
  // Returns false if the row has none: it holds a NaN, or no finite peak.
  bool read(const float* scores, int width) {
    Floats peaks = splat(-INFINITY), totals = {};
    Ints invalid = {};
    for (int i = 0; i < width; i += LANES) {
      Floats x = scores_at(scores, i, width);
      peaks = larger(x, peaks), invalid |= x != x;
    }
    peak_ = largest(peaks);
    if (sum(invalid) || !std::isfinite(peak_)) return false;
    weights_.resize(width + LANES);
    double total = 0;
    for (int i = 0; i < width; i += LANES) {
      Floats weights = exp(scores_at(scores, i, width) - peak_);
      store(&weights_[i], weights);
      totals += weights;
      // Short sums in float32 lose next to nothing.
      if (i % (16 * LANES) == 0) total += sum(totals), totals = Floats{};
    }
    total_ = total + sum(totals);
    return true;
  }

  // Each token's distance from the entropy, in surprise.
  const float* distances(const float* scores, int width) {
    double mean = 0;
    for (int i = 0; i < width; i += LANES) {
      Floats weights = load(&weights_[i]);
      mean += sum(weights > 0 ? weights * (scores_at(scores, i, width) - peak_) : Floats{});
    }
    distances_.resize(width + LANES);
    for (int i = 0; i < width; i += LANES) {
      store(&distances_[i], magnitude(scores_at(scores, i, width) - peak_ - float(mean / total_)));
    }
    return distances_.data();
  }

  // The first token at which the sum of probabilities `passes`, or else the last that has any probability.
  template <class Passes>
  Ranked crossing(const float* keys, int width, Passes passes) {
    fill_buckets(keys, width);
    double masses[BUCKETS] = {}, before = 0;
    for (int i = 0; i < width; i++) masses[buckets_[i]] += weights_[i];
    int bucket = 0, last = BUCKETS - 1;
    while (masses[last] == 0) last--;
    for (; bucket < last && !(masses[bucket] > 0 && passes((before + masses[bucket]) / total_)); bucket++) {
      before += masses[bucket];
    }
    members_.clear();
    for (int i = 0; i < width; i++) {
      if (buckets_[i] == bucket && weights_[i] > 0) members_.emplace_back(keys[i], i);
    }
    std::sort(members_.begin(), members_.end());
    for (const Ranked& member : members_) {
      if (passes((before += weights_[member.second]) / total_)) return member;
    }
    return members_.back();
  }

  // The token that has `rank` others before it.
  Ranked at_rank(const float* keys, int width, int rank) {
    members_.clear();
    for (int i = 0; i < width; i++) members_.emplace_back(keys[i], i);
    auto place = members_.begin() + std::clamp(rank, 0, width - 1);
    std::nth_element(members_.begin(), place, members_.end());
    return *place;
  }

 private:
  static constexpr int BUCKETS = 2048;

  static Floats scores_at(const float* scores, int first, int width) {
    if (first + LANES <= width) return load(scores + first);
    return lane_numbers() < width - first ? load_first(scores + first, width - first) : splat(-INFINITY);
  }

  // Evenly over the keys of the tokens that have any probability.
  void fill_buckets(const float* keys, int width) {
    Floats highs = splat(-INFINITY), negated_lows = highs;
    for (int i = 0; i < width; i += LANES) {
      Floats x = load_first(keys + i, width - i);
      Ints counts = load(&weights_[i]) > 0;
      highs = counts ? larger(x, highs) : highs, negated_lows = counts ? larger(-x, negated_lows) : negated_lows;
    }
    float low = -largest(negated_lows), scale = (BUCKETS - 1) / std::max(largest(highs) - low, 1e-6f);
    buckets_.resize(width + LANES);
    for (int i = 0; i < width; i += LANES) {
      Floats place = load(&weights_[i]) > 0 ? (load_first(keys + i, width - i) - low) * scale : Floats{};
      store(&buckets_[i], __builtin_convertvector(place, Ints));
    }
  }

  float peak_ = 0;
  // Of the weights, which are e^(score - peak).
  double total_ = 0;
  std::vector<float> weights_, distances_;
  std::vector<int32_t> buckets_;
  std::vector<Ranked> members_;
};

// Removes each token of which `is_removed(keys, ids)` holds.
template <class IsRemoved>
INLINE void remove_where(float* scores, const float* keys, int width, IsRemoved is_removed) {
  for (int i = 0; i < width; i += LANES) {
    Ints removed = is_removed(load_first(keys + i, width - i), lane_numbers() + i);
    store_first(scores + i, removed ? splat(-INFINITY) : load_first(scores + i, width - i), width - i);
  }
}

inline void cut_tail(float* scores, int width, float mass, int keep) {
  thread_local Distribution row;
  if (!row.read(scores, width)) return;
  Ranked first = row.crossing(scores, width, [&](float sum) { return sum > mass; });
  if (keep > 1) first = std::min(first, row.at_rank(scores, width, width - keep));
  remove_where(scores, scores, width, [&](Floats keys, Ints ids) {
    return (keys < first.first) | ((keys == first.first) & (ids < first.second));
  });
}

inline void keep_typical(float* scores, int width, float mass, int keep) {
  thread_local Distribution row;
  if (!row.read(scores, width)) return;
  const float* distances = row.distances(scores, width);
  // Tokens that tie with the crossing stay.
  Ranked last = {row.crossing(distances, width, [&](float sum) { return sum >= mass; }).first, width};
  if (keep > 1) last = std::max(last, row.at_rank(distances, width, keep - 1));
  remove_where(scores, distances, width, [&](Floats keys, Ints ids) {
    return (keys > last.first) | ((keys == last.first) & (ids > last.second));
  });
}
