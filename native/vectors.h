// The vector types of a path, which includes this in its own namespace after it defines kLanes.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// For paths with no better instruction.
namespace portable {

inline Floats exponent(Floats y) { return __builtin_convertvector((Ints(y) >> 23) - 127, Floats); }
inline Floats mantissa(Floats y) { return Floats((Words(y) & 0x007FFFFF) | 0x3F800000); }

// The bits of x rounded to bfloat16, ties to even, in the low half of each lane.
inline Words bfloat16(Floats x) { return (Words(x) + 0x7FFF + (Words(x) >> 16 & 1)) >> 16; }

}  // namespace portable
