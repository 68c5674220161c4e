// Which tiers this CPU runs. Only the scalar library is asked, since any CPU can load it.
#include "saltern.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>

// Older compilers have no name for it. It is AMD's family 0x1a, which CPUID gives as 0xf + 0xb.
__attribute__((unused)) static int is_zen5(void) {
  unsigned signature, unused;
  return __builtin_cpu_is("amd") && __get_cpuid(1, &signature, &unused, &unused, &unused) &&
         (signature & 0x0ff00f00) == 0x00b00f00;
}
#endif

const char *saltern_tiers(void) {
#if defined(EMULATE_AVX512)
  return "scalar avx2 avx512 avx512_vnni avx512_bf16 avx512_zen5";
#elif defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)  // checks the system's support too
  if (!HAS("avx2") || !HAS("fma")) return "scalar";
  if (!HAS("avx512f") || !HAS("avx512bw") || !HAS("avx512dq") || !HAS("avx512vl"))
    return "scalar avx2";
  if (!HAS("avx512vnni")) return "scalar avx2 avx512";
  if (!HAS("avx512bf16")) return "scalar avx2 avx512 avx512_vnni";
  if (!is_zen5()) return "scalar avx2 avx512 avx512_vnni avx512_bf16";
  return "scalar avx2 avx512 avx512_vnni avx512_bf16 avx512_zen5";
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "scalar neon" : "scalar";
#elif defined(__aarch64__) && defined(__APPLE__)
  return "scalar neon";
#else
  return "scalar";
#endif
}
