cmake_minimum_required(VERSION 3.20)
project(tsquant LANGUAGES NONE)

# Without a compiler the install still succeeds, and tsquant runs on its reference kernel.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No usable C++ compiler: building tsquant without its native CPU kernel.")
  return()
endif()
enable_language(CXX)

option(TSQUANT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(TSQUANT_RUNNER "" CACHE FILEPATH "Source of a program to link the kernels into, in place of the library")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
# Contraction is off so that decoding rounds exactly as the reference kernel does.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-strict-aliasing)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 warns about the deliberately undefined vectors inside its own AVX-512 intrinsics.
  add_compile_options(-Wno-uninitialized -Wno-maybe-uninitialized)
endif()
if(TSQUANT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  # These checks apply to each capture of each unrolled lambda, and multiply the build time.
  add_compile_options(-fno-sanitize-address-use-after-scope -fno-sanitize=null,object-size,vptr)
  add_link_options(-fsanitize=address,undefined)
endif()

set(kernels attention.cpp backends.cpp dequantize.cpp layout.cpp linear.cpp pack.cpp search.cpp)

function(add_backend name)
  add_library(${name} OBJECT compute/backend.cpp)
  target_compile_definitions(${name} PRIVATE TSQ_BACKEND=backend_${name} TSQ_VOCABULARY="../simd/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  set(kernels ${kernels} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_backend(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
  add_backend(avx2 -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_backend(neon -march=armv8.2-a+dotprod)
endif()
add_backend(portable)

if(TSQUANT_RUNNER)
  add_executable(runner ${TSQUANT_RUNNER} ${kernels})
  target_include_directories(runner PRIVATE .)
else()
  add_library(tsquant_cpu MODULE library.cpp product_ops.cpp weight_ops.cpp torch_abi.cpp ${kernels})
  target_link_libraries(tsquant_cpu PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS tsquant_cpu LIBRARY DESTINATION tsquant/kernels/cpu)
endif()
