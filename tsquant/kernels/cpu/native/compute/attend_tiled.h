// Attention for many query rows, as in a prefill. Each block is read once for all tiles of a task,
// and both products run in register tiles. See attend.h for the method.
#pragma once

// One value for each query of a tile. With queries in the lanes, the softmax never crosses lanes.
struct PerQuery {
  Floats vectors[kTileVectors];
  TSQ_INLINE float& operator[](int64_t row) { return reinterpret_cast<float*>(vectors)[row]; }
};

template <class Body>
TSQ_INLINE void for_each_cell(Body body) {
  unroll<kTileDepth * kTileVectors>(
      [&](auto cell) TSQ_LAMBDA { body(cell / kTileVectors, cell % kTileVectors); });
}

// The micro-kernel of both products, for i below kTileDepth. It is not inlined, or GCC would spill.
// results[i] = the sum over k of factors[i * step + k * term_step] * terms[k]
template <class Block>
__attribute__((noinline)) void multiply_tile(const float* factors, int64_t step, int64_t term_step,
                                             const PerQuery* terms, int64_t count,
                                             PerQuery* results) {
  typename Block::Sums sums[kTileDepth][kTileVectors];
  for_each_cell([&](int i, int v) TSQ_LAMBDA { sums[i][v] = typename Block::Sums{}; });
  const PerQuery* const end = terms + count;
  do {
    for_each_cell([&](int i, int v) TSQ_LAMBDA {
      sums[i][v] = Block::add_product(sums[i][v], splat(factors[i * step]), terms->vectors[v]);
    });
    factors += term_step;
  } while (++terms < end);
  for_each_cell([&](int i, int v) TSQ_LAMBDA {
    results[i].vectors[v] = __builtin_convertvector(sums[i][v], Floats);
  });
}

// Up to kTileQueries rows, and their partial results.
template <class Block>
struct Tile {
  PerQuery factors, peaks, totals;
  PerQuery *queries, *sums;
  const QueryRow* rows;
  int64_t size;

  // Takes its memory from `scratch`, and returns what is left of that.
  PerQuery* start(const Block& block, PerQuery* scratch, float* spare) {
    queries = scratch;
    sums = queries + block.key_terms;
    __builtin_memset(queries, 0, (block.key_terms + block.value_width) * sizeof(PerQuery));
    factors = totals = {};
    for (Floats& peak : peaks.vectors) peak = splat(kNoPeak);
    for (int64_t r = 0; r < size; ++r) {
      factors[r] = block.read_query(rows[r], spare, spare + block.key_terms);
      for (int64_t i = 0; i < block.key_terms; ++i) queries[i][r] = spare[i];
    }
    return sums + block.value_width;
  }

  View view_of(int64_t first, int64_t count) const {
    const View view = rows[0].view_of(first, count);
    for (int64_t r = 1; r < size && view != View::kPart; ++r)
      if (!rows[r].sees_as(rows[r - 1]) && rows[r].view_of(first, count) != view)
        return View::kPart;
    return view;
  }

  // Writes the scores of `count` keys, and hides those that fill up the last register tile.
  void score(const Block& block, int64_t first, int64_t count, View view, PerQuery* scores) {
    const Attention& job = block.job;
    for (int64_t key = 0; key < count; key += kTileDepth) {
      multiply_tile<Block>(block.keys + key * block.key_terms, block.key_terms, 1, queries,
                           block.key_terms, scores + key);
      for_each_cell([&](int i, int v) TSQ_LAMBDA {
        Floats score = scores[key + i].vectors[v] * factors.vectors[v];
        if constexpr (Block::kIsQuantized) score *= block.key_scales[key + i];
        scores[key + i].vectors[v] = score;
      });
    }
    for (int64_t key = 0; key < count && job.softcap; ++key)
      for (Floats& each : scores[key].vectors) each = soft_capped(each, job.softcap);
    for (int64_t r = 0; r < size && job.bias.data; ++r) {
      float bias[kKeyBlock];
      rows[r].read_bias(job.type, first, count, bias);
      for (int64_t key = 0; key < count; ++key) scores[key][r] += bias[key];
    }
    for (int64_t r = 0; r < size && view == View::kPart; ++r)
      for (int64_t key = rows[r].mask ? 0 : most(0, rows[r].end - first); key < count; ++key)
        if (!rows[r].sees(first + key)) scores[key][r] = kHidden;
    for (int64_t key = count; key % kTileDepth; ++key)
      for (Floats& each : scores[key].vectors) each = splat(kHidden);
  }

  // Turns scores into the terms of softmax weights, in place, and adds the values that they weigh.
  void add_values(const Block& block, int64_t count, PerQuery* scores) {
    PerQuery tops, total{};
    for (Floats& top : tops.vectors) top = splat(kNoPeak);
    for (int64_t key = 0; key < count; ++key)
      unroll<kTileVectors>([&](auto v) TSQ_LAMBDA {
        tops.vectors[v] = larger(scores[key].vectors[v], tops.vectors[v]);
      });
    for (int64_t key = 0; key < count; key += 2)
      unroll<kTileVectors>([&](auto v) TSQ_LAMBDA {
        const Floats even = Block::weight_of(scores[key].vectors[v] - tops.vectors[v]);
        const Floats odd = Block::weight_of(scores[key + 1].vectors[v] - tops.vectors[v]);
        total.vectors[v] += even + odd;
        if constexpr (Block::kIsQuantized) {
          scores[key / 2].vectors[v] =
              (Floats)pair_of(round_to_int(even * block.value_factors[key]),
                              round_to_int(odd * block.value_factors[key + 1]));
        } else {
          scores[key].vectors[v] = even;
          scores[key + 1].vectors[v] = odd;
        }
      });

    Rescaling rescalings[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      rescalings[v] = raise_peak(peaks.vectors[v], tops.vectors[v]);
      totals.vectors[v] = rescalings[v].join(totals.vectors[v], total.vectors[v]);
      if constexpr (Block::kIsQuantized) rescalings[v].share *= block.value_step;
    }
    const int64_t terms = Block::kIsQuantized ? ceil_div(count, 2) : count;
    for (int64_t column = 0; column < block.value_width; column += kTileDepth) {
      PerQuery added[kTileDepth], *const old = sums + column;
      multiply_tile<Block>(block.values + column, 1, block.value_width, scores, terms, added);
      for_each_cell([&](int i, int v) TSQ_LAMBDA {
        old[i].vectors[v] = rescalings[v].join(old[i].vectors[v], added[i].vectors[v]);
      });
    }
  }
};

template <class Block>
void attend_tiled(const Attention& job, const AttentionTask& task, const QueryRow* rows) {
  Block block{job, task};
  float *partial = block.free_scratch, *spare = partial + partial_floats(job.value_width);
  PerQuery* scores = reinterpret_cast<PerQuery*>(spare + spare_floats(job));
  PerQuery* unused = scores + kKeyBlock;
  Tile<Block> tiles[kMaxAttentionRows / kTileQueries];
  const int64_t tile_count = ceil_div(task.rows, kTileQueries);
  for (int64_t t = 0; t < tile_count; ++t) {
    tiles[t].rows = rows + t * kTileQueries;
    tiles[t].size = least(kTileQueries, task.rows - t * kTileQueries);
    unused = tiles[t].start(block, unused, spare);
  }

  const int64_t end = least(task.end_key, rows[task.rows - 1].end);
  for (int64_t first = task.first_key; first < end; first += kKeyBlock) {
    bool is_read = false;
    for (Tile<Block>* tile = tiles; tile < tiles + tile_count; ++tile) {
      const int64_t count = least(kKeyBlock, tile->rows[tile->size - 1].end - first);
      const View view = tile->view_of(first, count);
      if (view == View::kNone) continue;
      if (!is_read) block.read(first, end);
      is_read = true;
      tile->score(block, first, count, view, scores);
      tile->add_values(block, count, scores);
    }
  }

  for (int64_t r = 0; r < task.rows; ++r) {
    Tile<Block>& tile = tiles[r / kTileQueries];
    const int64_t lane = r % kTileQueries;
    Partial& result = Partial::at(partial) = {tile.peaks[lane], tile.totals[lane]};
    for (int64_t i = 0; i < block.value_width; ++i) result.sums()[i] = tile.sums[i][lane];
    hand_over(job, task, rows[r], r, partial, spare);
  }
}
