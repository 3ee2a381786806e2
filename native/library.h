// What every kernel in the library shares: the export mark and the instruction sets.
#pragma once

#define SHARDINIT_EXPORT extern "C" __attribute__((visibility("default")))

namespace shardinit {

// In the order of PATHS in kernels/library.py, slowest first.
enum Path { kPlain, kNeon, kAvx2, kAvx512 };

}  // namespace shardinit

// Whether this build has the path and this processor can run it.
SHARDINIT_EXPORT int shardinit_supports(int path);
