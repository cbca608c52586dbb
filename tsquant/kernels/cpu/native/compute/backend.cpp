// One backend (see kernels.h for terms). This file is compiled once for each instruction set:
// TSQ_VOCABULARY names its SIMD header and TSQ_BACKEND its table of functions. The headers below
// land in an unnamed namespace, so that the linker cannot mix code of different instruction sets.
#include "../backend.h"

#include <type_traits>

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
#include "convolution.h"
#include "rotation.h"
#include "strips.h"
#include "headroom.h"
#include "arithmetic.h"
#include "decoders.h"
#include "columns.h"
#include "energies.h"
#include "digits.h"
#include "prepare.h"
#include "tile.h"
#include "sources.h"
#include "plan.h"
#include "multiply.h"
#include "rows.h"
#include "statistics.h"
#include "search.h"
#include "encoding.h"
#include "feedback.h"
// clang-format on

}  // namespace

extern const Backend TSQ_BACKEND{plan_product,     prepare_strip, multiply_task, decode_rows,
                                 measure_energies, measure_panel, search_panel,  encode_panel,
                                 round_panel,      read_floats};

}  // namespace tsquant
