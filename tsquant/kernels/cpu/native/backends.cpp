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
bool has_avx2() {
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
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
  // Zen 4 shares family 19h with Zen 3, which lacks AVX-512. Older compilers have no name for it.
  unsigned signature, ebx, ecx, edx;
  __cpuid(1, signature, ebx, ecx, edx);
  return has_avx512_vnni() && __builtin_cpu_is("amd") && 0xf + (signature >> 20 & 0xff) == 0x19;
#else
  return false;
#endif
}

const BackendChoice kChoices[] = {
#if defined(__x86_64__)
    {"avx512-bf16", &backend_avx512_vnni, &float_backend_avx512_vnni, true,
     has_avx512_vnni() && __builtin_cpu_supports("avx512bf16")},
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
