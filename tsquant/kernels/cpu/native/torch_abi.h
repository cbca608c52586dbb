// The part of torch's stable C interface that this library uses. It is looked up at run time, so
// the build needs no torch and one binary serves every release from 2.10 on.
#pragma once

#include <cstdint>

#include "backend.h"
#include "threads.h"

namespace tsquant::torch {

using Handle = void*;
using Slot = uint64_t;  // One argument or result on the dispatcher's stack.
using BoxedKernel = void (*)(Slot* stack, uint64_t arguments, uint64_t results);

// Looks the interface up in the libtorch_cpu that the process has loaded. Throws if a part is
// missing.
void connect(const char* library_path);
void register_cpu_kernel(const char* name, BoxedKernel kernel);
ThreadPool thread_pool();

enum class DType { kFloat32, kBFloat16, kFloat16, kUInt8, kInt64, kInt32, kBool, kOther };

// Owns one reference to a CPU tensor, or nothing.
class Tensor {
 public:
  // The dispatcher hands its arguments over, so these constructors never fail.
  explicit Tensor(Slot slot) noexcept : handle_(reinterpret_cast<Handle>(slot)) {}
  static Tensor from_optional(Slot slot) noexcept;
  static Tensor empty(const int64_t* sizes, int64_t rank, DType dtype);

  Tensor(Tensor&& other) noexcept : handle_(other.handle_) { other.handle_ = nullptr; }
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  explicit operator bool() const { return handle_ != nullptr; }
  Slot release();

  int64_t rank() const;
  const int64_t* sizes() const;
  int64_t numel() const;
  DType dtype() const;
  // Copies the tensor first if it is strided.
  uint8_t* contiguous_data();
  // Copies it only if its last axis is strided. Call this before `strides`.
  const uint8_t* row_data();
  const int64_t* strides() const;
  // For results, where a copy would lose what is written. Throws if the tensor is strided.
  uint8_t* data() const;

 private:
  bool is_contiguous() const;
  Handle handle_;
};

}  // namespace tsquant::torch
