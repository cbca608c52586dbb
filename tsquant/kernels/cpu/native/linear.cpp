// Cuts a matrix product into tasks and spreads them over the threads. See kernels.h for terms.
#include <utility>

#include "kernels.h"

namespace tsquant {

namespace {

// Waking a thread pays only for at least this many multiply-adds.
constexpr int64_t kProductGrain = 1 << 16;
constexpr int64_t kTasksPerWorker = 8;
constexpr int64_t kLeastSpanBytes = 16384;

// Prefetching more than kFetchedBytes at once would stall until the first lines have arrived.
constexpr int64_t kFetchedBytes = 2048, kFetchedWhileWaiting = 65536;

void fetch(const void* memory, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes)
    __builtin_prefetch(static_cast<const uint8_t*>(memory) + at, 0, 2);
}

// The input rows that are packed and multiplied together.
struct RowBlock {
  int64_t first_row, rows, strips;
};

// The tiles of several weights, numbered in one sequence.
struct Tiles {
  const Product* products;
  int product_count, tile_panels;
  int64_t count = 0;

  Tiles(const Product* products, int product_count, int tile_panels)
      : products(products), product_count(product_count), tile_panels(tile_panels) {
    for (int i = 0; i < product_count; ++i)
      count += ceil_div(products[i].layout.panels, tile_panels);
  }

  struct Place {
    const Product& product;
    int64_t product_index, first_panel;

    const uint8_t* packed() const {
      return product.packed + first_panel * product.layout.panel_bytes;
    }
  };

  Place operator[](int64_t tile) const {
    const Product* product = products;
    while (tile * tile_panels >= product->layout.panels)
      tile -= ceil_div(product++->layout.panels, tile_panels);
    return {*product, product - products, tile * tile_panels};
  }
};

// One worker's part in a list of products. Each packs the input for itself, because the rounding
// depends on the weight.
struct Job {
  Worker& worker;
  const Backend& backend;
  const Plan plan;
  const Tiles tiles;

  int64_t strip_stride() const { return whole_lines(plan.strip_bytes); }
  int64_t packing_bytes() const {
    return plan.strip_rows * scratch_floats_per_row(tiles.products->layout.chunks) * sizeof(float);
  }

  // Reads ahead in a weight until the first `awaited` tasks of the region have made its input.
  void fetch_and_wait(const Tiles::Place& tile, int64_t awaited) const {
    const Product& product = tile.product;
    const Layout& layout = product.layout;
    if (product.energies) fetch(product.energies, least(layout.columns, kFetchedBytes));
    if (product.column_map.scales)
      fetch(product.column_map.scales, least(layout.columns * sizeof(float), kFetchedBytes));
    const int64_t bytes =
        least((layout.panels - tile.first_panel) * layout.panel_bytes, kFetchedWhileWaiting);
    constexpr int64_t kStep = 8 * kLineBytes;
    for (int64_t at = 0; at < bytes && (at < kFetchedBytes || !worker.has_finished(awaited));
         at += kStep)
      fetch(tile.packed() + at, least(kStep, bytes - at));
    worker.wait(awaited);
  }

  // Every worker packs a single row for itself, which is quicker than waiting for another's copy.
  void multiply_row(int64_t awaited) const {
    uint8_t* strip =
        worker.scratch(strip_stride() + most(packing_bytes(), plan.task_scratch_bytes));
    uint8_t* scratch = strip + strip_stride();
    const Product* packed_for = nullptr;
    const int64_t span_tiles = tiles_per_span();
    const Tiles spans(tiles.products, tiles.product_count, span_tiles * plan.tile_panels);
    worker.share(spans.count, [&](int64_t task, int64_t next) {
      const auto span = spans[task];
      if (std::exchange(packed_for, &span.product) != &span.product) {
        fetch_and_wait(span, awaited);
        backend.prepare_strip(span.product, plan, 0, strip, reinterpret_cast<float*>(scratch));
      }
      const uint8_t* upcoming = spans[next < spans.count ? next : task].packed();
      for (int64_t tile = 0, panel = span.first_panel;
           tile < span_tiles && panel < span.product.layout.panels;
           ++tile, panel += plan.tile_panels)
        backend.multiply(span.product, plan,
                         {panel, 0, 1, strip, 0, upcoming, scratch, tile, span_tiles});
    });
  }

  // Spans are as long as the prefetch distance, unless that leaves too few for all threads. A claim
  // moves a cache line between cores, so they are never very short.
  int64_t tiles_per_span() const {
    const int64_t tile_bytes = plan.tile_panels * tiles.products->layout.panel_bytes;
    const int64_t fair = floor_div(tiles.count * tile_bytes, worker.team_size() * kTasksPerWorker);
    const int64_t bytes =
        least(plan.tuning.prefetch_kib * int64_t{1024}, most(fair, kLeastSpanBytes));
    return most(1, floor_div(bytes + tile_bytes / 2, tile_bytes));
  }

  void pack_block(const RowBlock& block) const {
    const int64_t strips = tiles.product_count * block.strips;
    worker.reserve_shared(strips * strip_stride());
    worker.share(strips, [&](int64_t task, int64_t) {
      backend.prepare_strip(tiles.products[task / block.strips], plan,
                            block.first_row + task % block.strips * plan.strip_rows,
                            worker.shared_memory() + task * strip_stride(),
                            reinterpret_cast<float*>(worker.scratch(packing_bytes())));
    });
    worker.wait();
  }

  void multiply_block(const RowBlock& block) const {
    // A narrow layer has too few tiles for all threads, so the input rows are split as well.
    const int64_t wanted_splits = least(wanted_tasks_per_tile(), block.strips / kLeastTaskStrips);
    const int64_t task_strips =
        ceil_div(block.strips, most(wanted_splits, ceil_div(block.strips, plan.task_strips)));
    const int64_t tasks = tiles.count * ceil_div(block.strips, task_strips);
    worker.share(tasks, [&](int64_t task, int64_t next) {
      const auto tile = tiles[task % tiles.count];
      const int64_t first_strip = task / tiles.count * task_strips;
      const int64_t first_row = first_strip * plan.strip_rows;
      const int64_t strip = tile.product_index * block.strips + first_strip;
      backend.multiply(tile.product, plan,
                       {tile.first_panel, block.first_row + first_row,
                        least(task_strips * plan.strip_rows, block.rows - first_row),
                        worker.shared_memory() + strip * strip_stride(), strip_stride(),
                        tiles[(next < tasks ? next : task) % tiles.count].packed(),
                        worker.scratch(plan.task_scratch_bytes)});
    });
  }

  int64_t wanted_tasks_per_tile() const {
    return ceil_div(worker.team_size() * kTasksPerWorker, tiles.count);
  }

  // Input rows are processed in blocks of equal size, so that their strips stay in cache and take
  // bounded memory.
  void multiply_rows(int64_t all_rows) const {
    const int64_t all_strips = ceil_div(all_rows, plan.strip_rows);
    const int64_t blocks = ceil_div(all_strips, plan.task_strips * wanted_tasks_per_tile());
    const int64_t block_rows = ceil_div(all_strips, blocks) * plan.strip_rows;
    for (int64_t first_row = 0; first_row < all_rows; first_row += block_rows) {
      const int64_t rows = least(block_rows, all_rows - first_row);
      const RowBlock block{first_row, rows, ceil_div(rows, plan.strip_rows)};
      pack_block(block);
      multiply_block(block);
    }
  }
};

Plan plan_of(const Product& product) {
  const BackendChoice& choice = usable_backend(product.layout.backend);
  return choice.backend->plan(product, choice.tuning, choice.has_bf16_dot);
}

// Tells whether the tiles of `other` can be tasks of the same job as those of `product`.
bool can_join(const Product& product, const Plan& plan, const Product& other) {
  if (other.layout.backend != product.layout.backend) return false;
  const Plan own = plan_of(other);
  return own.math == plan.math && own.decodes_once == plan.decodes_once;
}

}  // namespace

void measure_energies(const Layout& layout, const uint8_t* packed, uint8_t* energies) {
  Scratch scratch;
  uint8_t* sums = scratch.reserve(layout.padded_columns() * sizeof(float));
  usable_backend(layout.backend)
      .backend->measure_energies(layout, packed, energies, reinterpret_cast<float*>(sums));
}

void linear(Worker& worker, const Product* products, int count, bool waits) {
  const Product& product = products[0];
  const BackendChoice& choice = usable_backend(product.layout.backend);
  const Plan plan = latest.product_plan = plan_of(product);
  latest.product_backend = choice.name;
  int joined = 1;
  while (joined < count && can_join(product, plan, products[joined])) ++joined;

  const Job job{worker, *choice.backend, plan, Tiles(products, joined, plan.tile_panels)};
  const int64_t awaited = waits ? worker.shared_tasks() : 0;
  if (product.rows == 1) job.multiply_row(awaited);
  worker.wait(awaited);
  if (product.rows > 1) job.multiply_rows(product.rows);
  if (joined < count) linear(worker, products + joined, count - joined, false);
}

Plan linear(const ThreadPool& pool, const Product* products, int count) {
  int64_t work = 0;
  for (int i = 0; i < count; ++i)
    work += products[i].layout.rows * products[i].layout.columns * least(products[i].rows, 4096);
  in_parallel(pool, workers_for(pool, pool.size, work, kProductGrain),
              [&](Worker& worker) { linear(worker, products, count, false); });
  return plan_of(products[0]);
}

}  // namespace tsquant
