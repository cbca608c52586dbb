// Replays a list of steps in one parallel region. Every worker walks the whole list, and takes part
// in the tasks of each step.
#include "replay.h"

#include "kernels.h"

namespace tsquant {

namespace {

// Work is counted in multiply-adds. An elementwise operation takes about as long as this many.
constexpr int64_t kElementWork = 16;
// Waking a thread pays only for this much work, and a loop's task should have this much.
constexpr int64_t kRegionGrain = 1 << 16, kLoopTaskWork = 1 << 17;
// A region ends after this much work, so that Python can act on Ctrl-C within a second or so.
constexpr int64_t kRegionWork = int64_t{1} << 34;

// Returns the array that follows a record in the list of steps.
template <class Next, class Record>
const Next* after(const Record* record) {
  return reinterpret_cast<const Next*>(record + 1);
}

// Turns the references in a step into the numbers of this call.
struct Resolver {
  const int64_t* table;

  int64_t operator[](Number number) const { return table[number]; }
  template <class Type = uint8_t>
  Type* at(Address address) const {
    return reinterpret_cast<Type*>(table[address.base] + table[address.offset]);
  }
  Heads heads(const HeadsRecord& record) const {
    return {at(record.data), table[record.strides[0]], table[record.strides[1]],
            table[record.strides[2]]};
  }
};

struct MissingRow {
  std::atomic<bool> is_noted{false};
  int64_t index, rows;
};

void run_linear(Worker& worker, Resolver n, bool waits, const LinearRecord& step) {
  Product products[kMaxJoinedProducts];
  const auto type = static_cast<FloatType>(step.type);
  for (int i = 0; i < step.count; ++i) {
    const WeightRecord& weight = after<WeightRecord>(&step)[i];
    products[i] = {parse_layout(n[weight.descriptor], n[weight.rows], n[step.columns],
                                n.at<float>(weight.levels)),
                   n.at(weight.packed),
                   {n.at(step.input), type, n[step.columns]},
                   {n.at(weight.output), type, n[weight.rows]},
                   n.at(weight.bias),
                   n[step.rows],
                   {n.at<float>(weight.column_scales), n.at<int32_t>(weight.permutation)},
                   n.at(weight.energies)};
  }
  linear(worker, products, step.count, waits);
}

void run_attention(Worker& worker, Resolver n, int backend, const AttentionRecord& step) {
  attention(worker, backend,
            {n.heads(step.queries), n.heads(step.keys), n.heads(step.values),
             n.heads(step.mask),    n.at(step.output),  static_cast<FloatType>(step.type),
             n[step.batch],         n[step.key_heads],  n[step.group],
             n[step.tokens],        n[step.length],     n[step.key_width],
             n[step.value_width],   step.scale,         step.is_causal != 0,
             n.heads(step.bias),    n.at(step.sinks),   step.softcap,
             step.key_bits,         step.value_bits});
}

void run_quantize(Worker& worker, Resolver n, int backend, const QuantizeRecord& step) {
  quantize_heads(worker, backend,
                 {n.heads(step.input), n.at(step.output), static_cast<FloatType>(step.type),
                  n[step.batch], n[step.heads], n[step.tokens], n[step.width], step.bits});
}

// A row that does not exist is left unwritten, and noted in `missing`.
void run_lookup(Worker& worker, Resolver n, const LookupRecord& step, MissingRow& missing) {
  const Layout layout =
      parse_layout(n[step.descriptor], n[step.rows], n[step.columns], n.at<float>(step.levels));
  const Matrix output{n.at(step.output), static_cast<FloatType>(step.type), layout.columns};
  worker.share(n[step.count], [&](int64_t i, int64_t) {
    const int64_t index = n.at<int64_t>(step.indices)[i];
    if (index >= 0 && index < layout.rows)
      look_up_row(layout, n.at(step.packed), index, output.from_row(i));
    else if (!missing.is_noted.exchange(true))
      missing.index = index, missing.rows = layout.rows;
  });
}

// Fills in `loop`, and returns its scratch memory.
float* resolve_loop(Worker& worker, Resolver n, const LoopRecord& step, Loop& loop) {
  const OperandRecord* operands = after<OperandRecord>(&step);
  const InstructionRecord* instructions = after<InstructionRecord>(operands + step.operands - 1);
  for (int axis = 0; axis < kRowAxes; ++axis) loop.sizes[axis] = n[step.sizes[axis]];
  loop.operand_count = step.operands;
  loop.instruction_count = step.instructions;
  loop.widest = 1;
  for (int i = 0; i < step.instructions; ++i) {
    const auto& [operation, width, result, sources] = instructions[i];
    loop.instructions[i] = {
        static_cast<Operation>(operation), n[width], result, {sources[0], sources[1], sources[2]}};
    loop.widest = most(loop.widest, n[width]);
  }

  const int64_t pitch = padded_floats(loop.widest) * sizeof(float);
  uint8_t* scratch = worker.scratch((kConvertedRows + step.registers) * pitch);
  for (int i = 0; i < step.operands; ++i) {
    const OperandRecord& record = operands[i];
    Operand& operand = loop.operands[i];
    operand.type = static_cast<OperandType>(record.type);
    operand.data = operand.type == OperandType::kRegister
                       ? scratch + (kConvertedRows + record.data.base) * pitch
                       : n.at(record.data);
    for (int axis = 0; axis < kRowAxes; ++axis) operand.row_strides[axis] = n[record.strides[axis]];
    operand.column_stride = n[record.strides[kRowAxes]];
  }
  return reinterpret_cast<float*>(scratch);
}

void run_loop(Worker& worker, Resolver n, int backend, int64_t work, const LoopRecord& step) {
  int64_t rows = 1;
  for (const Number size : step.sizes) rows *= n[size];
  if (work == 0) return;
  const int64_t task_rows = ceil_div(rows, ceil_div(work, kLoopTaskWork));
  Loop loop;
  float* scratch = nullptr;
  worker.share(ceil_div(rows, task_rows), [&](int64_t task, int64_t) {
    if (!scratch) scratch = resolve_loop(worker, n, step, loop);
    const int64_t first = task * task_rows;
    usable_backend(backend).floats->run_rows(loop, first, least(task_rows, rows - first), scratch);
  });
}

int64_t work_of(const Step& step, Resolver n) {
  return n[step.size] * (step.kind >= StepKind::kLoop ? kElementWork : 1);
}

}  // namespace

int64_t replay(const ThreadPool& pool, int backend, const int32_t* words, int64_t begin,
               int64_t end, const int64_t* table) {
  const Resolver n{table};
  const auto step_at = [&](int64_t word) { return reinterpret_cast<const Step*>(words + word); };
  int64_t work = 0;
  for (int64_t at = begin; at < end && work < pool.size * kRegionGrain; at += step_at(at)->length)
    work += work_of(*step_at(at), n);

  std::atomic<int64_t> stopped_at;
  MissingRow missing;
  in_parallel(pool, workers_for(pool, pool.size, work, kRegionGrain), [&](Worker& worker) {
    int64_t at = begin;
    for (int64_t done = 0; at < end && done < kRegionWork; at += step_at(at)->length) {
      const Step* step = step_at(at);
      const int64_t work = work_of(*step, n);
      done += work;
      if (step->waits && step->kind != StepKind::kLinear) worker.wait();
      if (step->kind == StepKind::kLinear)
        run_linear(worker, n, step->waits, *after<LinearRecord>(step));
      else if (step->kind == StepKind::kAttention)
        run_attention(worker, n, backend, *after<AttentionRecord>(step));
      else if (step->kind == StepKind::kLookup)
        run_lookup(worker, n, *after<LookupRecord>(step), missing);
      else if (step->kind == StepKind::kQuantize)
        run_quantize(worker, n, backend, *after<QuantizeRecord>(step));
      else
        run_loop(worker, n, backend, work, *after<LoopRecord>(step));
    }
    stopped_at.store(at, std::memory_order_relaxed);
  });
  if (missing.is_noted) check_row(missing.index, missing.rows);
  return stopped_at;
}

}  // namespace tsquant
