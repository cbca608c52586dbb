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

extern const Backend backend_avx512_vnni, backend_avx512_bw, backend_avx2, backend_neon,
    backend_portable;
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

bool has_avx512() {
  return has_avx2() && system_saves(kAvx512State) &&
         has_all(cpuid(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

bool has_avx512_vnni() { return has_avx512() && has_all(cpuid(7).ecx, bit_AVX512VNNI); }

bool has_avx512_bf16() {
  return has_avx512_vnni() && cpuid(7).eax >= 1 && has_all(cpuid(7, 1).eax, bit_AVX512BF16);
}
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
#endif

bool is_zen4() {
#if defined(__x86_64__)
  // Zen 4 shares family 19h with Zen 3, which lacks AVX-512.
  const bool is_amd = cpuid(0).ebx == signature_AMD_ebx;
  return has_avx512_vnni() && is_amd && 0xf + (cpuid(1).eax >> 20 & 0xff) == 0x19;
#else
  return false;
#endif
}

const BackendChoice kChoices[] = {
#if defined(__x86_64__)
    {"avx512-bf16", &backend_avx512_vnni, &float_backend_avx512_vnni, true, has_avx512_bf16()},
    {"avx512-vnni", &backend_avx512_vnni, &float_backend_avx512_vnni, false, has_avx512_vnni()},
    {"avx512", &backend_avx512_bw, &float_backend_avx512_bw, false, has_avx512()},
    {"avx2", &backend_avx2, &float_backend_avx2, false, has_avx2()},
#elif defined(__aarch64__)
    {"neon", &backend_neon, &float_backend_neon, false, has_dot_product()},
#endif
    {"portable", &backend_portable, &float_backend_portable, false, true},
};

constexpr int kChoiceCount = std::size(kChoices);

}  // namespace

const bool kStreamsToSecondLevel = is_zen4();

const BackendChoice* backend_choice(int index) {
  return index >= 0 && index < kChoiceCount ? &kChoices[index] : nullptr;
}

const BackendChoice& usable_backend(int index) {
  for (; index < kChoiceCount - 1; ++index)
    if (kChoices[index].is_supported) return kChoices[index];
  return kChoices[kChoiceCount - 1];
}

}  // namespace tsquant
