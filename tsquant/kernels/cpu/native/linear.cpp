// Cuts a matrix product into tasks and spreads them over the threads. See kernels.h for terms.
#include "kernels.h"

namespace tsquant {

namespace {

// Waking a thread pays only for at least this many multiply-adds, or input values to pack.
constexpr int64_t kProductGrain = 1 << 16;
constexpr int64_t kPrepareGrain = 1 << 13;
constexpr int64_t kTasksPerWorker = 8;

// The input rows that are packed and multiplied together.
struct RowBlock {
  int64_t first_row, rows, strips;
};

// The tiles of several weights, numbered in one sequence.
struct Tiles {
  const Product* products;
  int product_count, tile_panels;
  int64_t count = 0, outputs = 0;

  Tiles(const Product* products, int product_count, int tile_panels)
      : products(products), product_count(product_count), tile_panels(tile_panels) {
    for (int i = 0; i < product_count; ++i) {
      count += ceil_div(products[i].layout.panels, tile_panels);
      outputs += products[i].layout.rows;
    }
  }

  struct Place {
    const Product& product;
    int64_t product_index, first_panel;
  };

  Place operator[](int64_t tile) const {
    const Product* product = products;
    while (tile * tile_panels >= product->layout.panels)
      tile -= ceil_div(product++->layout.panels, tile_panels);
    return {*product, product - products, tile * tile_panels};
  }
};

// Packs a block of input rows into strips, once per product, as rounding depends on the weight.
void prepare_block(const ThreadPool& pool, const Backend& backend, const Tiles& weights,
                   const Plan& plan, const RowBlock& block, const Scratch& strips) {
  const Layout& layout = weights.products->layout;
  const int64_t tasks = weights.product_count * block.strips;
  const int64_t workers =
      workers_for(pool, tasks, weights.product_count * block.rows * layout.columns, kPrepareGrain);
  const Scratch rows(workers,
                     plan.strip_rows * scratch_floats_per_row(layout.chunks) * sizeof(float));
  for_each_task(pool, tasks, workers, [&](int64_t task, int64_t worker) {
    backend.prepare_strip(weights.products[task / block.strips], plan,
                          block.first_row + task % block.strips * plan.strip_rows, strips[task],
                          reinterpret_cast<float*>(rows[worker]));
  });
}

void multiply_block(const ThreadPool& pool, const Backend& backend, const Tiles& weights,
                    const Plan& plan, const RowBlock& block, const Scratch& strips) {
  const Layout& layout = weights.products->layout;
  const int64_t tiles = weights.count;
  // A narrow layer has too few tiles for all threads, so the input rows are split as well. Each
  // split decodes the weight again, which is why a task keeps several strips.
  const int64_t wanted_splits =
      least(ceil_div(pool.size * kTasksPerWorker, tiles), block.strips / 8);
  const int64_t task_strips =
      ceil_div(block.strips, most(wanted_splits, ceil_div(block.strips, kMaxTaskStrips)));
  const int64_t tasks = tiles * ceil_div(block.strips, task_strips);
  const int64_t workers = workers_for(
      pool, tasks, weights.outputs * layout.columns * least(block.rows, 64), kProductGrain);

  const Scratch scratch(workers, plan.task_scratch_bytes);
  TaskQueue queue(tasks, workers);
  on_workers(pool, workers, [&](int64_t worker) {
    for (auto run = queue.claim(); !run.empty();) {
      const int64_t index = run.begin++;
      if (run.empty()) run = queue.claim();
      const auto tile = weights[index % tiles];
      const auto next = weights[(run.empty() ? index : run.begin) % tiles];
      const int64_t first_strip = index / tiles * task_strips;
      const int64_t first_row = first_strip * plan.strip_rows;
      backend.multiply(
          tile.product, plan,
          {tile.first_panel, block.first_row + first_row,
           least(task_strips * plan.strip_rows, block.rows - first_row),
           strips[tile.product_index * block.strips + first_strip], strips.stride(),
           next.product.packed + next.first_panel * layout.panel_bytes, scratch[worker]});
    }
  });
}

}  // namespace

void measure_energies(const Layout& layout, const uint8_t* packed, uint8_t* energies) {
  const Scratch sums(1, layout.padded_columns() * sizeof(float));
  usable_backend(layout.backend)
      .backend->measure_energies(layout, packed, energies, reinterpret_cast<float*>(sums[0]));
}

Plan linear(const ThreadPool& pool, const Product* products, int count) {
  const Product& product = products[0];
  const BackendChoice& choice = usable_backend(product.layout.backend);
  const Backend& backend = *choice.backend;
  const Plan plan = backend.plan(product, choice.has_bf16_dot);
  if (product.rows == 0) return plan;

  // Input rows are processed in blocks of equal size, so that their strips stay in cache and take
  // bounded memory.
  const Tiles tiles(products, count, plan.tile_panels);
  const int64_t all_strips = ceil_div(product.rows, plan.strip_rows);
  const int64_t largest_block = kMaxTaskStrips * ceil_div(pool.size * kTasksPerWorker, tiles.count);
  const int64_t block_strips = ceil_div(all_strips, ceil_div(all_strips, largest_block));
  const int64_t block_rows = block_strips * plan.strip_rows;

  const Scratch strips(count * block_strips, plan.strip_bytes);
  for (int64_t first_row = 0; first_row < product.rows; first_row += block_rows) {
    const int64_t rows = least(block_rows, product.rows - first_row);
    const RowBlock block{first_row, rows, ceil_div(rows, plan.strip_rows)};
    prepare_block(pool, backend, tiles, plan, block, strips);
    multiply_block(pool, backend, tiles, plan, block, strips);
  }
  return plan;
}

}  // namespace tsquant
