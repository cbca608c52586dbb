// Passes exceptions to a caller that was built with MSVC, as torch is on Windows.
//
// There, this library is built with MinGW's C++ ABI. MSVC's code cannot catch its exceptions, so
// one that reached torch would end the process.
#pragma once

#include <cstdio>
#include <new>
#include <stdexcept>

#include "loader.h"

namespace tsquant {

// Returns the exported name of the function of MSVC's C++ library that throws the same type.
inline const char* msvc_thrower_of(const std::exception& error) {
  if (dynamic_cast<const std::invalid_argument*>(&error))
    return "?_Xinvalid_argument@std@@YAXPEBD@Z";
  if (dynamic_cast<const std::out_of_range*>(&error)) return "?_Xout_of_range@std@@YAXPEBD@Z";
  if (dynamic_cast<const std::bad_alloc*>(&error)) return "?_Xbad_alloc@std@@YAXXZ";
  return "?_Xruntime_error@std@@YAXPEBD@Z";
}

// Calls body(). If that throws, MSVC's C++ library throws an exception of the same type and text.
template <class Body>
void throwing_as_msvc(Body body) {
  // MSVC's exception runs no destructor in this library, so nothing here may need one.
  const char* thrower;
  char message[512];
  try {
    return body();
  } catch (const std::exception& error) {
    thrower = msvc_thrower_of(error);
    std::snprintf(message, sizeof message, "%s", error.what());
  }
  // torch links this library. The thrower of bad_alloc ignores the register with the message.
  void* function = exported_function(loaded_library("msvcp140.dll"), thrower);
  reinterpret_cast<void (*)(const char*)>(function)(message);
}

}  // namespace tsquant
