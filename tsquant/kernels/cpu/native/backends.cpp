// Lists the backends of this build, and finds out which of them this processor can run.
#include <iterator>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tsquant {

extern const Backend backend_avx512_vnni, backend_avx512_bw, backend_avx_vnni, backend_avx2,
    backend_neon_i8mm, backend_neon, backend_portable;
extern const FloatBackend float_backend_avx512_vnni, float_backend_avx512_bw, float_backend_avx2,
    float_backend_neon, float_backend_portable;

namespace {

#if defined(__x86_64__)
// The processor is asked directly, because __builtin_cpu_supports needs a runtime library that not
// every toolchain has.
struct Registers {
  unsigned eax, ebx, ecx, edx;
};

// Returns zeros for a leaf that the processor does not have.
Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
  Registers answer{};
  __get_cpuid_count(leaf, subleaf, &answer.eax, &answer.ebx, &answer.ecx, &answer.edx);
  return answer;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Tells whether the operating system saves these registers when it switches between threads.
constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe6;
bool system_saves(unsigned state) {
  if (!has_all(cpuid(1).ecx, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, state);
}

bool has_avx2() {
  return system_saves(kAvxState) && has_all(cpuid(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
         has_all(cpuid(7).ebx, bit_AVX2);
}

// Returns the flags of leaf 7's first subleaf, which has the newer extensions.
unsigned newer_flags() { return cpuid(7).eax >= 1 ? cpuid(7, 1).eax : 0; }

#ifdef TSQ_HAS_AVX_VNNI
constexpr unsigned kAvxVnniFlag = 1 << 4;
bool has_avx_vnni() { return has_avx2() && has_all(newer_flags(), kAvxVnniFlag); }
#endif

bool has_avx512() {
  return has_avx2() && system_saves(kAvx512State) &&
         has_all(cpuid(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

bool has_avx512_vnni() { return has_avx512() && has_all(cpuid(7).ecx, bit_AVX512VNNI); }

bool has_avx512_bf16() { return has_avx512_vnni() && has_all(newer_flags(), bit_AVX512BF16); }
#elif defined(__aarch64__)
bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

#ifdef TSQ_HAS_NEON_I8MM
// The bit is HWCAP2_I8MM, which the headers of kernels before 5.6 lack.
bool has_matrix_product() { return has_dot_product() && getauxval(AT_HWCAP2) >> 13 & 1; }
#endif
#endif

// Only the AVX2 tuning is measured, on a Zen 3. The others start from it, but stream floats only
// for as many rows as fill one strip.
constexpr int32_t kAnyRows = INT32_MAX;
#if defined(__x86_64__)
// Prefetching into the first level is about as fast on a Zen 3, and a fifth slower on a Zen 4.
constexpr Tuning kAvx2{8, 8, kAnyRows, 24, 8192, 2, 64};
constexpr Tuning kAvx512Vnni{8, 4, kAnyRows, 24, 8192, 2, 64};
// Processors with AVX-512 but no VNNI issue two vector instructions in a cycle, of any kind. So the
// 35 that int16 needs for a chunk lose to the 32 of float32, except where decoding counts most.
constexpr Tuning kAvx512{8, 4, 32, 24, 8192, 2, 64};
#elif defined(__aarch64__)
constexpr Tuning kNeon{8, 2, kAnyRows, 24, 8192, 1, 16};
#endif
constexpr Tuning kPortable{8, 1, kAnyRows, 24, 8192, 1, 16};

BackendChoice choices[] = {
#if defined(__x86_64__)
    {"avx512-bf16", &backend_avx512_vnni, &float_backend_avx512_vnni, true, has_avx512_bf16(),
     kAvx512Vnni},
    {"avx512-vnni", &backend_avx512_vnni, &float_backend_avx512_vnni, false, has_avx512_vnni(),
     kAvx512Vnni},
    {"avx512", &backend_avx512_bw, &float_backend_avx512_bw, false, has_avx512(), kAvx512},
#ifdef TSQ_HAS_AVX_VNNI
    {"avx-vnni", &backend_avx_vnni, &float_backend_avx2, false, has_avx_vnni(), kAvx2},
#endif
    {"avx2", &backend_avx2, &float_backend_avx2, false, has_avx2(), kAvx2},
#elif defined(__aarch64__)
#ifdef TSQ_HAS_NEON_I8MM
    {"neon-i8mm", &backend_neon_i8mm, &float_backend_neon, false, has_matrix_product(), kNeon},
#endif
    {"neon", &backend_neon, &float_backend_neon, false, has_dot_product(), kNeon},
#endif
    {"portable", &backend_portable, &float_backend_portable, false, true, kPortable},
};

constexpr int kChoiceCount = std::size(choices);

}  // namespace

BackendChoice* backend_choice(int index) {
  return index >= 0 && index < kChoiceCount ? &choices[index] : nullptr;
}

const BackendChoice& usable_backend(int index) {
  for (; index < kChoiceCount - 1; ++index)
    if (choices[index].is_supported) return choices[index];
  return choices[kChoiceCount - 1];
}

}  // namespace tsquant
