#include "torch_abi.h"

#include <utility>
#include <vector>

#include "check.h"
#include "loader.h"

namespace tsquant::torch {

namespace {

using Status = int32_t;

// Written once, by connect(), before any kernel is registered.
struct {
  Status (*init_impl)(const char*, const char*, const char*, uint32_t, Handle*);
  Status (*impl)(Handle, const char*, BoxedKernel);
  Status (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  Status (*thread_count)(uint32_t*);
  Status (*delete_tensor)(Handle);
  Status (*delete_slot)(Slot*);  // From torch 2.13 on.
  Status (*empty_strided)(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t,
                          Handle*);
  Status (*copy)(Handle, Handle, int32_t);
  Status (*rank)(Handle, int64_t*);
  Status (*sizes)(Handle, int64_t**);
  Status (*strides)(Handle, int64_t**);
  Status (*numel)(Handle, int64_t*);
  Status (*dtype)(Handle, int32_t*);
  Status (*is_contiguous)(Handle, bool*);
  Status (*data)(Handle, void**);
  int32_t cpu, dtypes[static_cast<int>(DType::kOther)];
  Handle library;
} api;

template <class Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(exported_function(library, name));
  if (!function) throw std::runtime_error(std::string("this torch does not export ") + name);
}

int32_t constant(void* library, const char* name) {
  int32_t (*getter)();
  find(library, name, getter);
  return getter();
}

void require(Status status) {
  if (status != 0) throw std::runtime_error("tsquant: a call into torch failed");
}

template <class Value>
Value ask(Status (*getter)(Handle, Value*), Handle tensor) {
  Value value;
  require(getter(tensor, &value));
  return value;
}

Tensor allocate(const int64_t* sizes, int64_t rank, int32_t dtype, const int64_t* given = nullptr) {
  std::vector<int64_t> strides(rank, 1);
  for (int64_t axis = rank - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * most(sizes[axis], 1);
  Handle handle;
  if (api.empty_strided(rank, sizes, given ? given : strides.data(), dtype, api.cpu, 0, &handle) !=
      0)
    throw std::bad_alloc();
  return Tensor(reinterpret_cast<Slot>(handle));
}

}  // namespace

void connect(const char* library_name) {
  void* library = loaded_library(library_name);
  find(library, "aoti_torch_library_init_impl", api.init_impl);
  find(library, "aoti_torch_library_impl", api.impl);
  find(library, "torch_parallel_for", api.parallel_for);
  find(library, "torch_get_num_threads", api.thread_count);
  find(library, "aoti_torch_delete_tensor_object", api.delete_tensor);
  find(library, "aoti_torch_empty_strided", api.empty_strided);
  find(library, "aoti_torch_copy_", api.copy);
  find(library, "aoti_torch_get_dim", api.rank);
  find(library, "aoti_torch_get_sizes", api.sizes);
  find(library, "aoti_torch_get_strides", api.strides);
  find(library, "aoti_torch_get_numel", api.numel);
  find(library, "aoti_torch_get_dtype", api.dtype);
  find(library, "aoti_torch_is_contiguous", api.is_contiguous);
  find(library, "aoti_torch_get_data_ptr", api.data);
  api.delete_slot =
      reinterpret_cast<Status (*)(Slot*)>(exported_function(library, "torch_delete_stable_ivalue"));
  api.cpu = constant(library, "aoti_torch_device_type_cpu");
  int32_t* dtype = api.dtypes;
  for (const char* name : {"float32", "bfloat16", "float16", "uint8", "int64", "int32", "bool"})
    *dtype++ = constant(library, (std::string("aoti_torch_dtype_") + name).c_str());
  require(api.init_impl("tsquant", "CPU", "torch_abi.cpp", __LINE__, &api.library));
}

void register_boxed_kernel(const char* name, BoxedKernel kernel) {
  require(api.impl(api.library, name, kernel));
}

ThreadPool thread_pool() {
  uint32_t threads;
  require(api.thread_count(&threads));
  return {most(threads, 1),
          [](int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
            require(api.parallel_for(0, count, 1, body, context));
          }};
}

Tensor Tensor::from_optional(Slot slot) noexcept {
  Slot* boxed = reinterpret_cast<Slot*>(slot);
  if (!boxed) return Tensor(0);
  Tensor tensor(*boxed);
  if (api.delete_slot)
    api.delete_slot(boxed);
  else
    delete boxed;  // On Windows too, torch and this library share the heap of one C runtime.
  return tensor;
}

Tensor Tensor::empty(const int64_t* sizes, int64_t rank, DType dtype, const int64_t* strides) {
  return allocate(sizes, rank, api.dtypes[static_cast<int>(dtype)], strides);
}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  std::swap(handle_, other.handle_);
  return *this;
}

Tensor::~Tensor() {
  if (handle_) api.delete_tensor(handle_);
}

Slot Tensor::release() { return reinterpret_cast<Slot>(std::exchange(handle_, nullptr)); }
int64_t Tensor::rank() const { return ask(api.rank, handle_); }
const int64_t* Tensor::sizes() const { return ask(api.sizes, handle_); }
const int64_t* Tensor::strides() const { return ask(api.strides, handle_); }
int64_t Tensor::numel() const { return ask(api.numel, handle_); }
bool Tensor::is_contiguous() const { return ask(api.is_contiguous, handle_); }

DType Tensor::dtype() const {
  const int32_t code = ask(api.dtype, handle_);
  int index = 0;
  while (index < static_cast<int>(DType::kOther) && api.dtypes[index] != code) ++index;
  return static_cast<DType>(index);
}

uint8_t* Tensor::strided_data() const { return static_cast<uint8_t*>(ask(api.data, handle_)); }

uint8_t* Tensor::contiguous_data() {
  if (!is_contiguous()) {
    Tensor copy = allocate(sizes(), rank(), ask(api.dtype, handle_));
    require(api.copy(copy.handle_, handle_, 0));
    *this = std::move(copy);
  }
  return strided_data();
}

const uint8_t* Tensor::row_data() {
  if (strides()[rank() - 1] != 1) return contiguous_data();
  return strided_data();
}

uint8_t* Tensor::data() const {
  check(is_contiguous(), "a result tensor must be contiguous");
  return strided_data();
}

}  // namespace tsquant::torch
