// The part of torch's stable C interface that this library uses. It is looked up at run time, so
// the build needs no torch and one binary serves every release from 2.10 on.
#pragma once

#include <cstdint>

#include "backend.h"
#include "msvc_exceptions.h"
#include "threads.h"

namespace tsquant::torch {

using Handle = void*;
using Slot = uint64_t;  // One argument or result on the dispatcher's stack.
using BoxedKernel = void (*)(Slot* stack, uint64_t arguments, uint64_t results);

// Finds the interface in the libtorch_cpu that the process has loaded. Throws if part is missing.
// On Windows, `library_name` is the name of its file. Elsewhere it is the whole path.
void connect(const char* library_name);
ThreadPool thread_pool();

void register_boxed_kernel(const char* name, BoxedKernel kernel);

template <BoxedKernel kKernel>
void register_cpu_kernel(const char* name) {
#if defined(_WIN32)
  register_boxed_kernel(name, [](Slot* stack, uint64_t arguments, uint64_t results) {
    throwing_as_msvc([&] { kKernel(stack, arguments, results); });
  });
#else
  register_boxed_kernel(name, kKernel);
#endif
}

enum class DType { kFloat32, kBFloat16, kFloat16, kUInt8, kInt64, kInt32, kBool, kOther };

// Owns one reference to a CPU tensor, or nothing.
class Tensor {
 public:
  // Takes over the reference that the dispatcher passes. Neither this nor from_optional() fails.
  explicit Tensor(Slot slot) noexcept : handle_(reinterpret_cast<Handle>(slot)) {}
  static Tensor from_optional(Slot slot) noexcept;
  // Without `strides`, the tensor is contiguous.
  static Tensor empty(const int64_t* sizes, int64_t rank, DType dtype,
                      const int64_t* strides = nullptr);

  Tensor(Tensor&& other) noexcept : handle_(other.handle_) { other.handle_ = nullptr; }
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  explicit operator bool() const { return handle_ != nullptr; }
  Slot release();

  int64_t rank() const;
  const int64_t* sizes() const;
  int64_t numel() const;
  DType dtype() const;
  // Returns the data, after replacing the tensor by a contiguous copy if it is strided.
  uint8_t* contiguous_data();
  // Returns the data, and copies it only if the last axis is strided. Call this before strides().
  const uint8_t* row_data();
  const int64_t* strides() const;
  uint8_t* strided_data() const;
  // Returns the data of a result. Throws if it is strided, because a copy would lose the writes.
  uint8_t* data() const;

 private:
  bool is_contiguous() const;
  Handle handle_;
};

}  // namespace tsquant::torch
