// The ops for attention and its quantized KV cache. See kernels.h for terms.
#include <algorithm>

#include "ops.h"

namespace tsquant {

namespace {

// Returns a tensor's data and byte strides. An axis of size 1 is broadcast.
Heads heads_in(Tensor& tensor, int element_size) {
  const uint8_t* data = tensor.row_data();
  const auto stride = [&](int axis) {
    return tensor.sizes()[axis] == 1 ? 0 : tensor.strides()[axis] * element_size;
  };
  return {data, stride(0), stride(1), stride(2)};
}

// Returns the last size of a tensor of keys or values. Quantized rows are held as int32 words.
int64_t stored_width(int64_t width, int bits) {
  return bits ? quantized_row_bytes(width, bits) / 4 : width;
}

void check_mask(const Tensor& mask, const Tensor& query, int64_t length) {
  const bool has_its_type = mask.dtype() == query.dtype() || mask.dtype() == DType::kBool;
  check(has_its_type && mask.rank() == 4 && mask.sizes()[3] == length,
        "the mask must be boolean or of the queries' dtype, with four axes and an entry for each "
        "key");
  for (int axis = 0; axis < 3; ++axis)
    check(mask.sizes()[axis] == 1 || mask.sizes()[axis] == query.sizes()[axis],
          "the mask's sizes do not match the queries'");
}

void attention_op(Slot* stack, uint64_t, uint64_t) {
  Tensor query(stack[0]), key(stack[1]), value(stack[2]), mask = Tensor::from_optional(stack[3]);
  Tensor sinks = Tensor::from_optional(stack[7]);
  const float scale = double_in(stack[4]), softcap = double_in(stack[8]);
  const bool is_causal = stack[5] & 1;
  const int backend = stack[6] & 31, key_bits = stack[9], value_bits = stack[10];
  check((key_bits == 0 && value_bits == 0) || (key_bits == 8 && value_bits == 8) ||
            (key_bits == 5 && value_bits == 4),
        "quantized keys and values must have 8 and 8 bits, or 5 and 4");
  const DType dtype = query.dtype(), stored = key_bits ? DType::kInt32 : dtype;
  const FloatType type = float_type(dtype);
  check(key.dtype() == stored && value.dtype() == stored && query.rank() == 4 && key.rank() == 4 &&
            value.rank() == 4,
        "queries, keys and values must have four axes and one dtype, or int32 if quantized");
  const int64_t batch = query.sizes()[0], heads = query.sizes()[1], tokens = query.sizes()[2];
  const int64_t key_heads = key.sizes()[1], length = key.sizes()[2], key_width = query.sizes()[3];
  const int64_t value_width = value_bits ? static_cast<int32_t>(stack[11]) : value.sizes()[3];
  check(key.sizes()[0] == batch && std::equal(key.sizes(), key.sizes() + 3, value.sizes()) &&
            key_width > 0 && key.sizes()[3] == stored_width(key_width, key_bits) &&
            value_width > 0 && value.sizes()[3] == stored_width(value_width, value_bits),
        "the sizes of queries, keys and values do not match");
  check(key_heads > 0 && heads % key_heads == 0,
        "each head of keys must serve equally many heads of queries");
  check(!sinks || (sinks.dtype() == dtype && sinks.numel() == heads),
        "the sinks must have the queries' dtype, and one value for each of their heads");
  if (mask) check_mask(mask, query, length);

  const int64_t sizes[] = {batch, tokens, heads, value_width};
  Tensor output = Tensor::empty(sizes, 4, dtype);
  const int size = size_of(type), stored_size = key_bits ? 4 : size;
  const bool is_bias = mask && mask.dtype() == dtype;
  attention(torch::thread_pool(), backend,
            {heads_in(query, size),
             heads_in(key, stored_size),
             heads_in(value, stored_size),
             mask && !is_bias ? heads_in(mask, 1) : Heads{},
             output.data(),
             type,
             batch,
             key_heads,
             heads / key_heads,
             tokens,
             length,
             key_width,
             value_width,
             scale,
             is_causal,
             is_bias ? heads_in(mask, size) : Heads{},
             sinks ? sinks.contiguous_data() : nullptr,
             softcap,
             key_bits,
             value_bits});
  stack[0] = output.release();
}

void quantize_heads_op(Slot* stack, uint64_t, uint64_t) {
  Tensor input(stack[0]);
  const int bits = stack[1], backend = stack[2] & 31;
  const FloatType type = float_type(input.dtype());
  check(bits == 4 || bits == 5 || bits == 8, "a quantized cache has 4, 5 or 8 bits");
  check(input.rank() == 4 && input.sizes()[3] > 0, "keys and values must have four axes");
  const int64_t width = input.sizes()[3];
  const int64_t sizes[] = {input.sizes()[0], input.sizes()[1], input.sizes()[2],
                           stored_width(width, bits)};
  Tensor output = Tensor::empty(sizes, 4, DType::kInt32);
  quantize_heads(torch::thread_pool(), backend,
                 {heads_in(input, size_of(type)), output.data(), type, sizes[0], sizes[1], sizes[2],
                  width, bits});
  stack[0] = output.release();
}

}  // namespace

void register_attention_ops() {
  torch::register_cpu_kernel<attention_op>("cpu_attention");
  torch::register_cpu_kernel<quantize_heads_op>("cpu_quantize_heads");
}

}  // namespace tsquant
