// A few queries' attention over one span of keys, read in place from their blocks.
//
// A query's sums run over its own keys in order. Keys that only its neighbours in a tile can see get a
// weight of exactly zero, so the result does not depend on the tile.
#pragma once

#include "kv_store.h"

// Spans begin at multiples of this, whatever the chunk or the batch.
constexpr int SPAN_KEYS = 256, SPAN_BLOCKS = SPAN_KEYS / BLOCK_TOKENS;
constexpr int TILE_QUERIES = 6, TILE_VECTORS = REGISTERS == 32 ? 4 : 2;

// Attention over some of a query's keys. Its weights are relative to the best score, and not yet normalised.
struct alignas(64) Partial {
  float peak, total;

  // The weighted values follow it in memory.
  INLINE float* values() { return reinterpret_cast<float*>(this + 1); }
  static INLINE int64_t size_for(const AttentionOp& op) { return 1 + op.padded_dim * sizeof(float) / sizeof(Partial); }
};

struct TileQuery {
  int head, index;
  int begin, end;  // The keys that it sees in this span.
  const float* values;
  Partial* result;
};

template <class Element>
class TileAttention {
  static constexpr bool QUANTIZED = std::is_same_v<Element, int8_t>;

 public:
  // `upcoming` is for the first tile to read these blocks, which come from memory: the keys of each block to fetch next.
  TileAttention(const AttentionOp& op, const TileQuery* queries, int count, const int32_t* table, int kv_head,
                const Element* const* upcoming)
      : op_(op), queries_(queries), count_(count), upcoming_(upcoming) {
    for (int i = 0; i < count; i++) begin_ = std::min(begin_, queries[i].begin), end_ = std::max(end_, queries[i].end);
    origin_ = begin_ / BLOCK_TOKENS * BLOCK_TOKENS;
    for (int key = origin_; key < end_; key += BLOCK_TOKENS) {
      blocks_[(key - origin_) / BLOCK_TOKENS] = {op, table[key / BLOCK_TOKENS], kv_head};
    }
  }

  void run() {
    with_constant<TILE_QUERIES>(count_, [&](auto Q) {
      upcoming_ ? score<Q, true>() : score<Q, false>();
      for (int i = 0; i < Q; i++) softmax(queries_[i], weights_[i]);
      if (op_.latent_dim) return mix_latent<Q>();
      for (int column = 0; column < op_.head_dim; column += TILE_VECTORS * LANES) {
        with_constant<TILE_VECTORS>(ceil_div(op_.head_dim - column, LANES), [&](auto V) {
          upcoming_ ? mix<Q, V, true>(column) : mix<Q, V, false>(column);
        });
      }
    });
  }

 private:
  // From here on, keys are counted from `origin_`.
  INLINE const HeadBlock<Element>& block_of(unsigned key) const { return blocks_[key / BLOCK_TOKENS]; }

  template <int Q, bool COLD>
  __attribute__((noinline)) void score() {
    unsigned end = end_ - origin_, last_vector = (end - 1) / LANES * LANES;
    int64_t dim = op_.head_dim, to_values = blocks_[0].values - blocks_[0].keys;
    const float* values[Q];
    UNROLL for (int i = 0; i < Q; i++) values[i] = queries_[i].values;
    for (unsigned first = 0; first < end; first += TILE_VECTORS * LANES) {
      const Element* keys[TILE_VECTORS];
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        unsigned key = std::min(first + v * LANES, last_vector);
        keys[v] = block_of(key).keys + key % BLOCK_TOKENS;
      }
      Floats sums[Q][TILE_VECTORS];
      UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = Floats{};
      for (int64_t d = 0; d < dim; d++) {
        Floats lanes[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
          lanes[v] = load_widened(keys[v] + d * BLOCK_TOKENS);
          if (COLD) __builtin_prefetch(keys[v] + d * BLOCK_TOKENS + to_values, 0, 2);
        }
        UNROLL for (int i = 0; i < Q; i++) {
          Floats value = splat(values[i][d]);
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = fma(value, lanes[v], sums[i][v]);
        }
      }
      UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        store(weights_[i] + first + v * LANES, sums[i][v]);
      }
    }
  }

  __attribute__((noinline)) void softmax(const TileQuery& query, float* weights) {
    int first = query.begin - origin_, last = query.end - origin_, reach = op_.reach;
    int begin = first / LANES * LANES, end = ceil_div(last, LANES) * LANES;
    float scale = op_.scale, cap = op_.soft_cap;
    const float* bias = op_.distance_bias ? op_.distance_bias + query.head * (2 * reach + 1) + reach : nullptr;
    auto visible = [&](int key) { return (lane_numbers() >= first - key) & (lane_numbers() < last - key); };
    Floats peaks = splat(-INFINITY);
    for (int key = begin; key < end; key += LANES) {
      Floats scores = load(weights + key) * scale;
      if (QUANTIZED) scores *= load(block_of(key).key_scales + key % BLOCK_TOKENS);
      if (cap) scores = tanh(scores / cap) * cap;
      if (bias) scores += load(bias + std::clamp(origin_ + key - query.index, -reach, reach + 1 - LANES));
      if (key == begin || key + LANES == end) scores = visible(key) ? scores : splat(-INFINITY);
      store(weights + key, scores);
      peaks = larger(scores, peaks);
    }
    float peak = largest(peaks);
    Floats totals = {};
    for (int key = begin; key < end; key += LANES) {
      Floats weight = exp(load(weights + key) - peak);
      totals += weight;
      if (QUANTIZED) weight = visible(key) ? weight * load(block_of(key).value_scales + key % BLOCK_TOKENS) : Floats{};
      store(weights + key, weight);
    }
    query.result->peak = peak, query.result->total = sum(totals);
    for (int key = 0; key < begin; key += LANES) store(weights + key, Floats{});
    for (int key = end; key < end_ - origin_; key += LANES) store(weights + key, Floats{});
  }

  template <int Q, int V, bool COLD>
  __attribute__((noinline)) void mix(int column) {
    Floats sums[Q][V];
    UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < V; v++) sums[i][v] = Floats{};
    int64_t width = op_.padded_dim;
    for (int64_t key = begin_ - origin_, end = end_ - origin_; key < end;) {
      int64_t at = key % BLOCK_TOKENS * width + column;
      const Element *values = block_of(key).values, *wanted = COLD ? upcoming_[key / BLOCK_TOKENS] : nullptr;
      if (!wanted) wanted = values;
      for (int64_t stop = std::min(end, (key / BLOCK_TOKENS + 1) * BLOCK_TOKENS); key < stop; key++, at += width) {
        Floats lanes[V];
        UNROLL for (int v = 0; v < V; v++) {
          lanes[v] = load_widened(values + at + v * LANES);
          if (COLD && v * LANES * sizeof(Element) % 64 == 0) __builtin_prefetch(wanted + at + v * LANES, 0, 2);
        }
        UNROLL for (int i = 0; i < Q; i++) {
          Floats weight = splat(weights_[i][key]);
          UNROLL for (int v = 0; v < V; v++) sums[i][v] = fma(weight, lanes[v], sums[i][v]);
        }
      }
    }
    UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < V; v++) {
      store(queries_[i].result->values() + column + v * LANES, sums[i][v]);
    }
  }

  // The values lie as keys do, so a lane sums the keys at its own place in each vector, and the lanes are added last.
  template <int Q>
  __attribute__((noinline)) void mix_latent() {
    int first = begin_ - origin_, last = end_ - origin_;
    for (int column = 0; column < op_.latent_dim; column += TILE_VECTORS) {
      // Past the last column, that one is done again.
      int columns[TILE_VECTORS];
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) columns[v] = std::min<int>(column + v, op_.latent_dim - 1);
      Floats sums[Q][TILE_VECTORS];
      UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = Floats{};
      for (int key = first / LANES * LANES; key < last; key += LANES) {
        const Element *values = block_of(key).values, *wanted = upcoming_ ? upcoming_[key / BLOCK_TOKENS] : nullptr;
        // The other slots may hold any bytes, and zero times NaN is not zero.
        Ints written = (lane_numbers() >= first - key) & (lane_numbers() < last - key);
        Floats lanes[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
          int at = columns[v] * BLOCK_TOKENS + key % BLOCK_TOKENS;
          lanes[v] = (Floats)((Ints)load_widened(values + at) & written);
          if (wanted) __builtin_prefetch(wanted + at, 0, 2);
        }
        UNROLL for (int i = 0; i < Q; i++) {
          Floats weight = load(weights_[i] + key);
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = fma(weight, lanes[v], sums[i][v]);
        }
      }
      UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        queries_[i].result->values()[columns[v]] = sum(sums[i][v]);
      }
    }
  }

  const AttentionOp& op_;
  const TileQuery* queries_;
  int count_;
  const Element* const* upcoming_;
  // The keys that any of the queries can see, and the first key of the first of their blocks.
  int begin_ = INT32_MAX, end_ = 0, origin_;
  HeadBlock<Element> blocks_[SPAN_BLOCKS];
  alignas(64) float weights_[TILE_QUERIES][SPAN_KEYS];
};
