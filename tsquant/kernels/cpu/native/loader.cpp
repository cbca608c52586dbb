#include "loader.h"

#include <stdexcept>
#include <string>

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace tsquant {

void* loaded_library(const char* name) {
#if defined(_WIN32)
  void* library = GetModuleHandleA(name);
#else
  void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
#endif
  if (!library) throw std::runtime_error(std::string(name) + " is not loaded");
  return library;
}

void* exported_function(void* library, const char* name) {
#if defined(_WIN32)
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
#else
  return dlsym(library, name);
#endif
}

}  // namespace tsquant
