// Attention over blocks, read in place.
//
// A query's sums run over its own keys in order. Keys that only its neighbours in a tile can see get a
// weight of exactly zero, so the result does not depend on the tile, the chunk or the batch.
#pragma once

#include <vector>

#include "kv_store.h"
#include "workers.h"

constexpr int TILE_QUERIES = 6;
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;

// Queries that read one KV head of one table. They are numbered row * group + head within the group.
struct QueryTile {
  int kv_head, first, count;
  bool cold;  // The first to read these blocks, which therefore come from memory.
};

// The row's table may have no blocks before this key's.
INLINE int first_key(const AttentionOp& op, int row) {
  return op.window ? std::max<int>(0, op.indexes[row] + 1 - op.window) : 0;
}

template <class Element>
class TileAttention {
  static constexpr bool QUANTIZED = std::is_same_v<Element, int8_t>;

 public:
  TileAttention(const AttentionOp& op, const QueryTile& tile, const QueryTile* next, const float* queries)
      : op_(op), tile_(tile), next_(next && next->cold ? next : nullptr) {
    static thread_local Scratch scratch;
    int group = op.heads / op.kv_heads;
    table_ = op.tables + op.table_starts[tile.first / group];
    for (int i = 0; i < tile.count; i++) {
      int row = (tile.first + i) / group;
      Query& query = queries_[i];
      query.head = tile.kv_head * group + (tile.first + i) % group;
      query.index = op.indexes[row];
      query.begin = first_key(op, row);
      query.end = op.causal ? query.index + 1 : op.lengths[row];
      query.values = queries + (row * op.heads + query.head) * op.head_dim;
      query.output = op.output + (row * op.heads + query.head) * op.head_dim;
      begin_ = std::min(begin_, query.begin), end_ = std::max(end_, query.end);
    }
    origin_ = begin_ / LANES * LANES;
    stride_ = (ceil_div(end_ - origin_, LANES) + TILE_VECTORS) * LANES;
    weights_ = scratch.reserve<float>(tile.count * stride_);
  }

  void run() {
    with_constant<TILE_QUERIES>(tile_.count, [&](auto Q) {
      tile_.cold ? score<Q, true>() : score<Q, false>();
      for (int i = 0; i < Q; i++) softmax(queries_[i], weights_ + i * stride_);
      for (int column = 0; column < op_.head_dim; column += TILE_VECTORS * LANES) {
        with_constant<TILE_VECTORS>(ceil_div(op_.head_dim - column, LANES), [&](auto V) { mix<Q, V>(column); });
      }
    });
  }

 private:
  struct Query {
    int head, index, begin, end;
    const float* values;
    float* output;
    float total;
  };

  INLINE HeadBlock<Element> block_of(int key) const { return {op_, table_[key / BLOCK_TOKENS], tile_.kv_head}; }

  // The next tile's keys, to fetch while this one mixes values that are in the cache already.
  INLINE const Element* next_keys(int key) const {
    if (!next_) return nullptr;
    int row = next_->first / (op_.heads / op_.kv_heads);
    key += (first_key(op_, row) / BLOCK_TOKENS - begin_ / BLOCK_TOKENS) * BLOCK_TOKENS;
    if (key / BLOCK_TOKENS > (op_.lengths[row] - 1) / BLOCK_TOKENS) return nullptr;
    return HeadBlock<Element>(op_, op_.tables[op_.table_starts[row] + key / BLOCK_TOKENS], next_->kv_head).keys;
  }

  template <int Q, bool COLD>
  __attribute__((noinline)) void score() {
    int last_vector = (end_ - 1) / LANES * LANES, dim = op_.head_dim;
    int64_t to_values = BLOCK_TOKENS * op_.padded_dim;
    const float* values[Q];
    UNROLL for (int i = 0; i < Q; i++) values[i] = queries_[i].values;
    for (int first = origin_; first < end_; first += TILE_VECTORS * LANES) {
      const Element* keys[TILE_VECTORS];
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        int key = std::min(first + v * LANES, last_vector);
        keys[v] = block_of(key).keys + key % BLOCK_TOKENS;
      }
      Floats sums[Q][TILE_VECTORS];
      UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = Floats{};
      for (int d = 0; d < dim; d++) {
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
        store(weights_ + i * stride_ + first - origin_ + v * LANES, sums[i][v]);
      }
    }
  }

  // Leaves the weights unnormalised, and their sum in the query.
  __attribute__((noinline)) void softmax(Query& query, float* weights) {
    int begin = query.begin / LANES * LANES, end = ceil_div(query.end, LANES) * LANES, reach = op_.reach;
    float scale = op_.scale, cap = op_.soft_cap;
    const float* bias = op_.distance_bias ? op_.distance_bias + query.head * (2 * reach + 1) + reach : nullptr;
    auto visible = [&](int key) { return (lane_numbers() >= query.begin - key) & (lane_numbers() < query.end - key); };
    Floats peaks = splat(-INFINITY);
    for (int key = begin; key < end; key += LANES) {
      Floats scores = load(weights + key - origin_) * scale;
      if (QUANTIZED) scores *= load(block_of(key).key_scales + key % BLOCK_TOKENS);
      if (cap) scores = tanh(scores / cap) * cap;
      if (bias) scores += load(bias + std::clamp(key - query.index, -reach, reach + 1 - LANES));
      if (key == begin || key + LANES == end) scores = visible(key) ? scores : splat(-INFINITY);
      store(weights + key - origin_, scores);
      peaks = larger(scores, peaks);
    }
    float peak = largest(peaks);
    Floats totals = {};
    for (int key = begin; key < end; key += LANES) {
      Floats weight = exp(load(weights + key - origin_) - peak);
      totals += weight;
      if (QUANTIZED) weight = visible(key) ? weight * load(block_of(key).value_scales + key % BLOCK_TOKENS) : Floats{};
      store(weights + key - origin_, weight);
    }
    query.total = sum(totals);
    for (int key = origin_; key < begin; key += LANES) store(weights + key - origin_, Floats{});
    for (int key = end; key < end_; key += LANES) store(weights + key - origin_, Floats{});
  }

  template <int Q, int V>
  __attribute__((noinline)) void mix(int column) {
    Floats sums[Q][V];
    UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < V; v++) sums[i][v] = Floats{};
    int64_t width = op_.padded_dim, stride = stride_;
    for (int key = begin_; key < end_;) {
      const Element* values = block_of(key).values + key % BLOCK_TOKENS * width + column;
      const float* weights = weights_ + key - origin_;
      const Element* wanted = next_keys(key);
      wanted = wanted ? wanted + key % BLOCK_TOKENS * width + column : values;
      for (int stop = std::min(end_, (key / BLOCK_TOKENS + 1) * BLOCK_TOKENS); key < stop; key++) {
        Floats lanes[V];
        UNROLL for (int v = 0; v < V; v++) {
          lanes[v] = load_widened(values + v * LANES);
          __builtin_prefetch(wanted + v * LANES, 0, 2);
        }
        UNROLL for (int i = 0; i < Q; i++) {
          Floats weight = splat(weights[i * stride]);
          UNROLL for (int v = 0; v < V; v++) sums[i][v] = fma(weight, lanes[v], sums[i][v]);
        }
        values += width, wanted += width, weights++;
      }
    }
    Floats results[Q][V];
    UNROLL for (int i = 0; i < Q; i++) UNROLL for (int v = 0; v < V; v++) results[i][v] = sums[i][v];
    for (int i = 0; i < Q; i++) {
      for (int v = 0, at = column; v < V; v++, at += LANES) {
        store_first(queries_[i].output + at, results[i][v] / queries_[i].total, op_.head_dim - at);
      }
    }
  }

  const AttentionOp& op_;
  const QueryTile& tile_;
  const QueryTile* next_;
  const int32_t* table_;
  Query queries_[TILE_QUERIES];
  // The keys that any of the queries can see, and the key that each row of weights starts at.
  int begin_ = INT32_MAX, end_ = 0, origin_;
  int64_t stride_;
  float* weights_;
};

inline void plan_tiles(const AttentionOp& op, int rows, int threads, std::vector<QueryTile>& tiles) {
  tiles.clear();
  int group = op.heads / op.kv_heads;
  // Smaller tiles when there would be too few to occupy the threads.
  int size = std::clamp<int>(rows * op.heads / threads, 1, TILE_QUERIES);
  // Tables that have left their first blocks behind can start at one place, but then differ in length.
  auto same_table = [&](int a, int b) {
    return op.table_starts[a] == op.table_starts[b] && op.lengths[a] == op.lengths[b];
  };
  for (int row = 0, end; row < rows; row = end) {
    for (end = row + 1; end < rows && same_table(end, row);) end++;
    for (int kv_head = 0; kv_head < op.kv_heads; kv_head++) {
      for (int first = row * group; first < end * group; first += size) {
        tiles.push_back({kv_head, first, std::min(size, end * group - first), first == row * group});
      }
    }
  }
}

template <class Element>
void attention_with(const AttentionOp& op, int rows, Workers& workers) {
  static Scratch scratch;
  static std::vector<QueryTile> tiles;
  float* queries = scratch.reserve<float>(rows * op.heads * op.head_dim);
  int row_groups = ceil_div(rows, BLOCK_TOKENS);
  workers.run(op.kv_heads * row_groups, [&](int task) {
    int first = task % row_groups * BLOCK_TOKENS;
    for (int row = first; row < std::min(rows, first + BLOCK_TOKENS); row++) {
      prepare_and_store<Element>(op, row, task / row_groups, queries);
    }
  });
  plan_tiles(op, rows, workers.count(), tiles);
  workers.run(tiles.size(), [&](size_t task) {
    TileAttention<Element>(op, tiles[task], task + 1 < tiles.size() ? &tiles[task + 1] : nullptr, queries).run();
  });
}

inline void attention(const AttentionOp& op, int rows, Workers& workers) {
  op.quantized ? attention_with<int8_t>(op, rows, workers) : attention_with<float>(op, rows, workers);
}
