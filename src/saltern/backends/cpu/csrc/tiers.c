// Which tiers this CPU runs. Only the scalar library is asked, since any CPU can load it.
#define _GNU_SOURCE  // for syscall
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

#if defined(BUILT_AMX) || defined(TIER_AMX)
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the tiles only once it has asked, since they enlarge its signal frames.
static int may_use_amx(void) {
  enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
  const unsigned needed = 1u << 22 | 1u << 24;  // BF16 and tiles
  unsigned features, unused;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) &&
         (features & needed) == needed &&
         syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}
#endif
#ifdef TIER_AMX
__attribute__((constructor)) static void ask_for_amx(void) { may_use_amx(); }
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
#ifdef BUILT_AMX
  if (may_use_amx())
    return HAS("avx512bf16") ? "scalar avx2 avx512 avx512_bf16 avx512_vnni amx"
                             : "scalar avx2 avx512 avx512_vnni amx";  // a hypervisor hides it
#endif
  if (!HAS("avx512bf16")) return "scalar avx2 avx512 avx512_vnni";
  // Intel's vector instruction for BF16 has a third of fixed point's speed.
  if (__builtin_cpu_is("intel")) return "scalar avx2 avx512 avx512_bf16 avx512_vnni";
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
