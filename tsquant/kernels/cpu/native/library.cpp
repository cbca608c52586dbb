// The C entry points, which kernels/cpu/library.py calls.
#include <cstdio>

#include "ops.h"
#include "replay.h"

#if defined(_WIN32)
#define TSQ_EXPORT extern "C" __declspec(dllexport)
#else
#define TSQ_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace tsquant {

// Registers the ops with torch's dispatcher. Returns null on success, or else the error message.
TSQ_EXPORT const char* tsquant_register(const char* torch_library_name) {
  static std::string failure;
  try {
    torch::connect(torch_library_name);
    register_weight_ops();
    register_convolution_op();
    register_product_ops();
    register_attention_ops();
    register_sampling_ops();
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}

TSQ_EXPORT const char* tsquant_backend_name(int index) {
  return backend_choice(index) ? backend_choice(index)->name : nullptr;
}

TSQ_EXPORT bool tsquant_backend_is_supported(int index) {
  return backend_choice(index) && backend_choice(index)->is_supported;
}

// Returns the settings of an existing backend, which the caller may change while no product runs.
TSQ_EXPORT Tuning* tsquant_tuning(int index) { return &backend_choice(index)->tuning; }

TSQ_EXPORT void tsquant_prefer_huge_pages(uint8_t* memory, int64_t bytes) {
  prefer_huge_pages(memory, bytes);
}

// Calls replay(). If that fails, it returns minus one of these, and keeps the message.
enum Failure { kIndexError = 1, kMemoryError, kRuntimeError };
thread_local std::string replay_failure;

TSQ_EXPORT int64_t tsquant_replay(int backend, const int32_t* words, int64_t begin, int64_t end,
                                  const int64_t* table) {
  try {
    return replay(torch::thread_pool(), backend, words, begin, end, table);
  } catch (const std::exception& error) {
    replay_failure = error.what();
    if (dynamic_cast<const std::out_of_range*>(&error)) return -kIndexError;
    return dynamic_cast<const std::bad_alloc*>(&error) ? -kMemoryError : -kRuntimeError;
  }
}

TSQ_EXPORT const char* tsquant_replay_failure() { return replay_failure.c_str(); }

// Describes this thread's latest product and forgets it. Null if there has been none since.
TSQ_EXPORT const char* tsquant_take_last_product() {
  thread_local char text[64];
  if (!latest.product_backend) return nullptr;
  const char* const maths[] = {"int8", "int16", "float32", "bfloat16"};
  std::snprintf(text, sizeof text, "%s %s %s", latest.product_backend,
                maths[static_cast<int>(latest.product_plan.math)],
                latest.product_plan.decodes_once ? "tiled" : "streamed");
  latest.product_backend = nullptr;
  return text;
}

// Describes this thread's latest attention call and forgets it. Null if there has been none since.
TSQ_EXPORT const char* tsquant_take_last_attention() {
  thread_local char text[64];
  if (!latest.attention_backend) return nullptr;
  const auto [is_tiled, is_quantized, is_split] = latest.attention_plan;
  std::snprintf(text, sizeof text, "%s %s%s%s", latest.attention_backend,
                is_quantized ? "int16 " : "", is_tiled ? "tiled" : "streamed",
                is_split ? " split" : "");
  latest.attention_backend = nullptr;
  return text;
}

}  // namespace tsquant
