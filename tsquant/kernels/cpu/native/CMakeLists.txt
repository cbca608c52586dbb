cmake_minimum_required(VERSION 3.20)
project(tsquant LANGUAGES NONE)

# Without a compiler the install still succeeds, and tsquant runs on its reference kernel.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No usable C++ compiler: building tsquant without its native CPU kernel.")
  return()
endif()
enable_language(CXX)
if(MSVC)
  message(FATAL_ERROR "MSVC lacks the kernel's vector types. pyproject.toml chooses Zig's Clang on Windows.")
endif()

set(TSQUANT_SANITIZE "" CACHE STRING "The sanitizers to build with, such as address,undefined or thread")
set(TSQUANT_RUNNERS "" CACHE STRING "Sources of programs to link the kernels into, in place of the library")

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
  add_compile_options(-fsanitize=${TSQUANT_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  # These checks apply to each capture of each unrolled lambda, and multiply the build time.
  add_compile_options(-fno-sanitize-address-use-after-scope -fno-sanitize=null,object-size,vptr)
  add_link_options(-fsanitize=${TSQUANT_SANITIZE})
endif()

set(kernels attention.cpp backends.cpp convolution.cpp dequantize.cpp layout.cpp linear.cpp pack.cpp
            replay.cpp search.cpp)

# Compiles compute/<file>.cpp for one instruction set. It defines the table <file>_<vocabulary>.
function(add_backend file vocabulary)
  set(name ${file}_${vocabulary})
  add_library(${name} OBJECT compute/${file}.cpp)
  target_compile_definitions(${name} PRIVATE TSQ_BACKEND=${name} TSQ_VOCABULARY="../simd/${vocabulary}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  set(kernels ${kernels} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
foreach(file backend float_backend)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
    add_backend(${file} avx512_vnni ${avx512} -mavx512vnni)
    add_backend(${file} avx512_bw ${avx512})
    add_backend(${file} avx2 -mavx2 -mfma -mf16c)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND APPLE)
    add_backend(${file} neon)  # Every Apple processor has the dot product.
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    add_backend(${file} neon -march=armv8.2-a+dotprod)
  endif()
  add_backend(${file} portable)
endforeach()

# Adds a backend for products alone, unless the compiler is too old for its instruction set.
include(CheckCXXCompilerFlag)
macro(add_newer_backend vocabulary flag)
  string(TOUPPER TSQ_HAS_${vocabulary} is_built)
  check_cxx_compiler_flag(${flag} ${is_built})
  if(${is_built})
    add_backend(backend ${vocabulary} ${flag} ${ARGN})
    set_source_files_properties(backends.cpp PROPERTIES COMPILE_DEFINITIONS ${is_built})
  else()
    message(WARNING "The compiler lacks ${flag}: building tsquant without its ${vocabulary} kernel.")
  endif()
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_newer_backend(avx_vnni -mavxvnni -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_newer_backend(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(TSQUANT_RUNNERS)
  foreach(source ${TSQUANT_RUNNERS})
    cmake_path(GET source STEM runner)
    add_executable(${runner} ${source} ${kernels})
    target_include_directories(${runner} PRIVATE .)
  endforeach()
else()
  set(kind MODULE)
  if(APPLE)
    set(kind SHARED)  # A module would be a bundle, which only Apple's linker can make.
  endif()
  add_library(tsquant_cpu ${kind} library.cpp product_ops.cpp weight_ops.cpp torch_abi.cpp ${kernels})
  target_sources(tsquant_cpu PRIVATE attention_ops.cpp convolution_op.cpp sampling.cpp sampling_ops.cpp
                                     loader.cpp)
  target_link_libraries(tsquant_cpu PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS tsquant_cpu LIBRARY DESTINATION tsquant/kernels/cpu)
endif()
