// Attention, span by span.
//
// A query gets a partial result from each span of its keys, and folds them together in order. So a span can stay in
// the cache for many queries, be read once for sequences that share it, or go to another thread, and change no bit.
#pragma once

#include <vector>

#include "attention_tile.h"
#include "head_products.h"
#include "workers.h"

// About how many queries take their turns at a span before the next one is read.
constexpr int BAND_QUERIES = 96;
// Sharing out a band's spans takes memory for each of them. A step that would pass this has many bands to share anyway.
constexpr int64_t MOST_KEPT_PARTIALS = (32 << 20) / sizeof(Partial);

// The row's table may have no blocks before this key's.
INLINE int first_key(const AttentionOp& op, int row) {
  return op.window ? std::max<int>(0, op.indexes[row] + 1 - op.window) : 0;
}

INLINE int end_key(const AttentionOp& op, int row) {
  return op.key_ends ? op.key_ends[row] : op.causal ? op.indexes[row] + 1 : op.lengths[row];
}

INLINE int first_span(const AttentionOp& op, int row) { return first_key(op, row) / SPAN_KEYS; }
INLINE int end_span(const AttentionOp& op, int row) { return ceil_div(end_key(op, row), SPAN_KEYS); }
INLINE const int32_t* table_of(const AttentionOp& op, int row) { return op.tables + op.table_starts[row]; }

// As rows of one sequence do, and forks within their common past.
inline bool read_same_blocks(const AttentionOp& op, int a, int b, int span) {
  // Tables that have left their first blocks behind can start at one place, but then differ in length.
  if (op.table_starts[a] == op.table_starts[b] && op.lengths[a] == op.lengths[b]) return true;
  auto sees_all = [&](int row) {
    return first_key(op, row) <= span * SPAN_KEYS && (span + 1) * SPAN_KEYS <= end_key(op, row);
  };
  if (!sees_all(a) || !sees_all(b)) return false;
  const int32_t* blocks = table_of(op, a) + span * SPAN_BLOCKS;
  return std::equal(blocks, blocks + SPAN_BLOCKS, table_of(op, b) + span * SPAN_BLOCKS);
}

inline void fold(const AttentionOp& op, Partial& into, Partial& next) {
  float peak = std::max(into.peak, next.peak);
  Floats shares = exp(Floats{into.peak, next.peak} - peak);
  into.peak = peak, into.total = into.total * shares[0] + next.total * shares[1];
  for (int i = 0, dim = op.value_dim(); i < dim; i += LANES) {
    store(into.values() + i, fma(load(into.values() + i), splat(shares[0]), load(next.values() + i) * shares[1]));
  }
}

inline void write_result(const AttentionOp& op, Partial& whole, int64_t row, int head) {
  int dim = op.value_dim();
  float* output = op.output + (row * op.heads + head) * dim;
  float total = op.sinks ? whole.total + exp(splat(op.sinks[head] - whole.peak))[0] : whole.total;
  for (int i = 0; i < dim; i += LANES) store_first(output + i, load(whole.values() + i) / total, dim - i);
}

// The queries of adjacent rows that read one KV head. They are numbered row * group + head, from the band's first.
struct Band {
  int kv_head, first_row, end_row, first_span, end_span;
  // If threads share out its spans: where their partials are kept, by span and query. Otherwise -1.
  int64_t kept_at = -1;

  int64_t work() const { return int64_t(end_row - first_row) * (end_span - first_span); }
};

inline void plan_bands(const AttentionOp& op, int rows, std::vector<Band>& bands) {
  int most_rows = ceil_div(BAND_QUERIES / TILE_QUERIES, op.heads / op.kv_heads) * TILE_QUERIES;
  bands.clear();
  for (int row = 0, end; row < rows; row = end) {
    // A window may leave out part of the first span that forks share.
    int probe = ceil_div(first_key(op, row), SPAN_KEYS);
    for (end = row + 1; end < rows && read_same_blocks(op, row, end, probe);) end++;
    for (int kv_head = 0; kv_head < op.kv_heads; kv_head++) {
      for (int first = row; first < end; first += most_rows) {
        Band band{kv_head, first, std::min(end, first + most_rows), INT32_MAX, 0};
        for (int each = first; each < band.end_row; each++) {
          band.first_span = std::min(band.first_span, first_span(op, each));
          band.end_span = std::max(band.end_span, end_span(op, each));
        }
        bands.push_back(band);
      }
    }
  }
}

template <class Element>
class BandAttention {
 public:
  // `next` is the band that this thread is likely to take after this one, if any.
  BandAttention(const AttentionOp& op, const Band& band, const Band* next, const float* queries, Partial* kept)
      : op_(op), band_(band), next_(next), queries_(queries), group_(op.heads / op.kv_heads),
        size_(Partial::size_for(op)), keeps_(band.kept_at >= 0) {
    static thread_local Scratch scratch;
    int count = (band.end_row - band.first_row) * group_;
    results_ = keeps_ ? kept + band.kept_at : scratch.reserve<Partial>((count + TILE_QUERIES) * size_);
    spare_ = results_ + count * size_;
  }

  void run() {
    for (int span = band_.first_span; span < band_.end_span; span++) {
      for (int row = band_.first_row, end; row < band_.end_row; row = end) {
        for (end = row + 1; end < band_.end_row && read_same_blocks(op_, row, end, span);) end++;
        attend(span, row, end);
      }
    }
    for (int row = band_.first_row; row < band_.end_row && !keeps_; row++) {
      for (int i = 0; i < group_; i++) write_result(op_, *result_of(row, i), row, band_.kv_head * group_ + i);
    }
  }

 private:
  INLINE Partial* result_of(int row, int head) const {
    return results_ + ((row - band_.first_row) * group_ + head) * size_;
  }

  // These rows read the same blocks in this span.
  void attend(int span, int first_row, int end_row) {
    TileQuery tile[TILE_QUERIES];
    Partial* folds_into[TILE_QUERIES];
    const Element* upcoming[SPAN_BLOCKS] = {};
    find_upcoming(span, end_row, upcoming);
    int count = 0;
    bool cold = true;
    auto run_tile = [&] {
      TileAttention<Element>(op_, tile, count, table_of(op_, first_row), band_.kv_head, cold ? upcoming : nullptr).run();
      for (int i = 0; i < count; i++) {
        if (folds_into[i]) fold(op_, *folds_into[i], *tile[i].result);
      }
      count = 0, cold = false;
    };
    for (int row = first_row; row < end_row; row++) {
      int begin = std::max(first_key(op_, row), span * SPAN_KEYS), end = std::min(end_key(op_, row), (span + 1) * SPAN_KEYS);
      bool folds = !keeps_ && span > first_span(op_, row);
      for (int i = 0; i < group_ && begin < end; i++) {
        int head = band_.kv_head * group_ + i;
        const float* values = queries_ + (int64_t(row) * op_.heads + head) * op_.head_dim;
        folds_into[count] = folds ? result_of(row, i) : nullptr;
        tile[count] = {head, op_.indexes[row], begin, end, values, folds ? spare_ + count * size_ : result_of(row, i)};
        if (++count == TILE_QUERIES) run_tile();
      }
    }
    if (count) run_tile();
  }

  // The keys that are read after these, to fetch while values that are in the cache already are mixed.
  void find_upcoming(int span, int row, const Element** keys) const {
    int kv_head = band_.kv_head;
    if (row == band_.end_row) row = band_.first_row, span++;
    if (span == band_.end_span) {
      if (!next_) return;
      kv_head = next_->kv_head, row = next_->first_row, span = next_->first_span;
    }
    int first = std::max(first_key(op_, row), span * SPAN_KEYS) / BLOCK_TOKENS;
    int end = std::min<int>(ceil_div(op_.lengths[row], BLOCK_TOKENS), (span + 1) * SPAN_BLOCKS);
    for (int block = first; block < end; block++) *keys++ = HeadBlock<Element>(op_, table_of(op_, row)[block], kv_head).keys;
  }

  const AttentionOp& op_;
  const Band& band_;
  const Band* next_;
  const float* queries_;
  int group_;
  int64_t size_;
  bool keeps_;
  Partial *results_, *spare_;
};

// Makes a task of each band, or of each of its spans if it would keep one thread busy for too long.
// Returns the room that the partials of those need.
inline int64_t plan_tasks(const AttentionOp& op, std::vector<Band>& bands, int threads, std::vector<Band>& tasks) {
  int64_t work = 0, kept = 0;
  for (const Band& band : bands) work += band.work();
  tasks.clear();
  for (Band& band : bands) {
    int spans = band.end_span - band.first_span;
    int64_t span_partials = (band.end_row - band.first_row) * (op.heads / op.kv_heads) * Partial::size_for(op);
    bool is_long = threads > 1 && spans > 1 && band.work() * threads * 4 > work;
    if (!is_long || kept + spans * span_partials > MOST_KEPT_PARTIALS) {
      tasks.push_back(band);
      continue;
    }
    band.kept_at = kept;
    for (int span = band.first_span; span < band.end_span; span++) {
      tasks.push_back({band.kv_head, band.first_row, band.end_row, span, span + 1, kept});
      kept += span_partials;
    }
  }
  return kept;
}

inline void fold_kept(const AttentionOp& op, const Band& band, Partial* kept) {
  int64_t group = op.heads / op.kv_heads, count = (band.end_row - band.first_row) * group;
  for (int query = 0; query < count; query++) {
    auto partial = [&](int span) -> Partial& {
      return kept[band.kept_at + ((span - band.first_span) * count + query) * Partial::size_for(op)];
    };
    int row = band.first_row + query / group, first = first_span(op, row);
    for (int span = first + 1; span < end_span(op, row); span++) fold(op, partial(first), partial(span));
    write_result(op, partial(first), row, band.kv_head * group + query % group);
  }
}

template <class Element>
void attention_with(const AttentionOp& op, int rows, Workers& workers) {
  static Scratch query_scratch, partial_scratch;
  static std::vector<Band> bands, tasks;
  float* queries = query_scratch.reserve<float>(rows * op.heads * op.head_dim);
  int row_groups = ceil_div(rows, BLOCK_TOKENS);
  workers.run(op.kv_heads * row_groups, [&](int task) {
    int first = task % row_groups * BLOCK_TOKENS;
    for (int row = first; row < std::min(rows, first + BLOCK_TOKENS); row++) {
      prepare_and_store<Element>(op, row, task / row_groups, queries);
    }
  });
  if (op.heads == 0) return;
  if (op.key_projection) {
    Heads<const float> plain{op.input, op.query_dim - (op.head_dim - op.latent_dim), op.query_dim, op.input_width};
    project_heads(plain, op.key_projection, {queries, op.latent_dim, op.head_dim, op.heads * op.head_dim}, op.heads, rows, workers);
  }

  plan_bands(op, rows, bands);
  Partial* kept = partial_scratch.reserve<Partial>(plan_tasks(op, bands, workers.count(), tasks));
  workers.run(tasks.size(), [&](size_t task) {
    BandAttention<Element>(op, tasks[task], task + 1 < tasks.size() ? &tasks[task + 1] : nullptr, queries, kept).run();
  });
  bands.erase(std::remove_if(bands.begin(), bands.end(), [](const Band& band) { return band.kept_at < 0; }), bands.end());
  workers.run(bands.size(), [&](int band) { fold_kept(op, bands[band], kept); });
}

inline void attend(const AttentionOp& op, int rows, Workers& workers) {
  switch (op.element_bytes) {
    case 1: return attention_with<int8_t>(op, rows, workers);
    case 2: return attention_with<Float16>(op, rows, workers);
    default: return attention_with<float>(op, rows, workers);
  }
}

inline void attention(const AttentionOp& op, int rows, Workers& workers) {
  if (!op.value_projection) return attend(op, rows, workers);
  static Scratch scratch;
  AttentionOp latent = op;
  latent.output = scratch.reserve<float>(rows * op.heads * op.latent_dim);
  attend(latent, rows, workers);
  Heads<const float> mixed{latent.output, op.latent_dim, op.latent_dim, op.heads * op.latent_dim};
  project_heads(mixed, op.value_projection, {op.output, op.result_dim, op.result_dim, op.heads * op.result_dim}, op.heads, rows, workers);
}
