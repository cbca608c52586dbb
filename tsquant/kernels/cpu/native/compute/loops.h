// Runs a loop's instructions, one row at a time and in float32. See float_backend.h for the types.
#pragma once

// A row as float vectors. A step of zero repeats one vector.
struct Source {
  const float* data;
  int64_t step;

  TSQ_INLINE Floats operator[](int64_t vector) const { return load<Floats>(data + vector * step); }
};

TSQ_INLINE float read_value(const uint8_t* from, OperandType type) {
  if (type == OperandType::kFloat32 || type == OperandType::kRegister) return load<float>(from);
  if (type == OperandType::kBool) return *from != 0;
  if (type == OperandType::kInt32) return load<int32_t>(from);
  if (type == OperandType::kInt64) return load<int64_t>(from);
  const Words bits = Words{} + load<uint16_t>(from);
  return load_floats(&bits, static_cast<FloatType>(type))[0];
}

TSQ_INLINE bool is_float_row(const Operand& operand) {
  return operand.type <= OperandType::kFloat16 &&
         operand.column_stride == size_of(static_cast<FloatType>(operand.type));
}

// Returns true if whole vectors can be loaded from a row and stored to it. A register is padded.
TSQ_INLINE bool is_direct(const Operand& operand, int64_t width) {
  return operand.type == OperandType::kRegister ||
         (operand.type == OperandType::kFloat32 && operand.column_stride == sizeof(float) &&
          width % kLanes == 0);
}

// Fetches the row that follows. It was last written by another core, or has left this one's cache.
TSQ_INLINE void prefetch_next_row(const Operand& operand, const uint8_t* row, int64_t width) {
  const int64_t stride = operand.row_strides[kRowAxes - 1];
  if (stride == 0 || !is_float_row(operand)) return;
  for (int64_t byte = 0; byte < width * operand.column_stride; byte += kLineBytes)
    prefetch<kSecondLevel>(reinterpret_cast<uintptr_t>(row) + stride + byte);
}

TSQ_INLINE Source read_operand(const Operand& operand, const uint8_t* row, int64_t width,
                               float* spare) {
  if (operand.column_stride == 0) {
    store(spare, splat(read_value(row, operand.type)));
    return {spare, 0};
  }
  prefetch_next_row(operand, row, width);
  if (is_direct(operand, width)) return {reinterpret_cast<const float*>(row), kLanes};
  const int64_t padded = ceil_div(width, kLanes) * kLanes;
  if (is_float_row(operand)) {
    read_row(row, static_cast<FloatType>(operand.type), width, spare, padded);
  } else {
    store(spare + padded - kLanes, Floats{});
    for (int64_t i = 0; i < width; ++i)
      spare[i] = read_value(row + i * operand.column_stride, operand.type);
  }
  return {spare, kLanes};
}

// Returns the larger value, or NaN if either is NaN.
template <class Value>
TSQ_INLINE Value maximum(Value a, Value b) {
  return a != a ? a : larger(a, b);
}

template <class Combine>
TSQ_INLINE float reduce(Source from, int64_t width, float neutral, Combine combine) {
  Floats even = splat(neutral), odd = even;
  int64_t v = 0;
  for (; (v + 2) * kLanes <= width; v += 2) {
    even = combine(even, from[v]);
    odd = combine(odd, from[v + 1]);
  }
  Ints columns;
  for (int lane = 0; lane < kLanes; ++lane) columns[lane] = lane;
  for (; v * kLanes < width; ++v) {
    const int32_t left = width - v * kLanes;
    even = combine(even, columns < left ? from[v] : splat(neutral));
  }
  even = combine(even, odd);
  for (int count = kLanes; count > 1; count /= 2)
    even = combine((Floats)alternate_lanes<0>((Ints)even, (Ints)even),
                   (Floats)alternate_lanes<1>((Ints)even, (Ints)even));
  return even[0];
}

void compute(Operation operation, int64_t width, const Source (&sources)[3], float* to) {
  const Source a = sources[0], b = sources[1], c = sources[2];
  const auto map = [&](auto function) TSQ_LAMBDA {
    for (int64_t v = 0; v * kLanes < width; ++v) store(to + v * kLanes, function(v));
  };
  const auto sum = [&] { return reduce(a, width, 0, [](Floats x, Floats y) { return x + y; }); };
#define TSQ_MAP(name, expression) \
  case Operation::name:           \
    return map([&](int64_t v) TSQ_LAMBDA { return expression; })
  switch (operation) {
    TSQ_MAP(kCopy, a[v]);
    TSQ_MAP(kAbs, magnitude(a[v]));
    TSQ_MAP(kSqrt, square_root(a[v]));
    TSQ_MAP(kExp, any_exponential(a[v]));
    TSQ_MAP(kTanh, hyperbolic_tangent(a[v]));
    TSQ_MAP(kSigmoid, sigmoid(a[v]));
    TSQ_MAP(kSilu, a[v] * sigmoid(a[v]));
    TSQ_MAP(kGelu, gelu(a[v]));
    TSQ_MAP(kGeluTanh, tanh_gelu(a[v]));
    TSQ_MAP(kSin, sine<0>(a[v]));
    TSQ_MAP(kCos, sine<1>(a[v]));
    TSQ_MAP(kAdd, a[v] + b[v]);
    TSQ_MAP(kSub, a[v] - b[v]);
    TSQ_MAP(kMul, a[v] * b[v]);
    TSQ_MAP(kDiv, a[v] / b[v]);
    TSQ_MAP(kMaximum, maximum(a[v], b[v]));
    TSQ_MAP(kMinimum, -maximum(-a[v], -b[v]));
    TSQ_MAP(kWhere, a[v] != 0 ? b[v] : c[v]);
    case Operation::kSum:
      return store(to, splat(sum()));
    case Operation::kMean:
      return store(to, splat(sum() / width));
    case Operation::kAmax:
      return store(to, splat(reduce(a, width, -__builtin_inff(), maximum<Floats>)));
  }
#undef TSQ_MAP
}

// Results are registers, or contiguous rows of floats.
void run_rows(const Loop& loop, int64_t first_row, int64_t rows, float* scratch) {
  const int64_t pitch = padded_floats(loop.widest);
  int64_t index[kRowAxes];
  for (int axis = kRowAxes - 1; axis >= 0; --axis) {
    const int64_t outer = floor_div(first_row, loop.sizes[axis]);
    index[axis] = first_row - outer * loop.sizes[axis];
    first_row = outer;
  }
  const auto row_of = [&](const Operand& operand) TSQ_LAMBDA {
    uint8_t* row = operand.data;
    if (operand.type != OperandType::kRegister)
      unroll<kRowAxes>([&](auto i) TSQ_LAMBDA { row += index[i] * operand.row_strides[i]; });
    return row;
  };

  for (; rows > 0; --rows) {
    for (int i = 0; i < loop.instruction_count; ++i) {
      const Instruction& instruction = loop.instructions[i];
      Source sources[3] = {};
      for (int s = 0; s < 3 && instruction.sources[s] >= 0; ++s) {
        const Operand& operand = loop.operands[instruction.sources[s]];
        sources[s] = read_operand(operand, row_of(operand), instruction.width, scratch + s * pitch);
      }
      const Operand& result = loop.operands[instruction.result];
      const int64_t width = instruction.operation >= Operation::kSum ? 1 : instruction.width;
      const bool writes_directly = is_direct(result, width);
      prefetch_next_row(result, row_of(result), width);
      float* to = writes_directly ? reinterpret_cast<float*>(row_of(result)) : scratch + 3 * pitch;
      compute(instruction.operation, instruction.width, sources, to);
      if (!writes_directly)
        write_row(to, width, row_of(result), static_cast<FloatType>(result.type));
    }
    for (int axis = kRowAxes - 1; axis >= 0 && ++index[axis] == loop.sizes[axis]; --axis)
      index[axis] = 0;
  }
}
