#include "library.h"

// Raise this, and ABI in kernels/library.py, when an exported function or struct changes.
SHARDINIT_EXPORT int shardinit_abi() { return 1; }

SHARDINIT_EXPORT int shardinit_supports(int path) {
  switch (path) {
    case shardinit::kPlain:
      return true;
#if defined(SHARDINIT_X86)
    case shardinit::kAvx2:  // every processor with these two also has F16C
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    case shardinit::kAvx512:
      return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#elif defined(SHARDINIT_ARM)
    case shardinit::kNeon:
      return true;
#endif
    default:
      return false;
  }
}
