// Attention and loops for one instruction set. This file is compiled as backend.cpp is.
#include "../float_backend.h"

#include <initializer_list>

#include "../unroll.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tsquant {
namespace {

// clang-format off
#include TSQ_VOCABULARY
#include "convert.h"
#include "functions.h"
#include "attend.h"
#include "loops.h"
// clang-format on

}  // namespace

extern const FloatBackend TSQ_BACKEND{attend,   join_segments, quantize_row,
                                      run_rows, kLanes,        kTileQueries};

}  // namespace tsquant
