// The path for any processor: no intrinsics, and no libm.
#include "draw.h"

namespace shardinit {
namespace {

constexpr int kLanes = 4, kWays = 2, kBlocks = 1, kPhiloxWays = 2;
#include "vectors.h"
using namespace portable;

using Blocks = uint32_t;
struct Halves {
  Blocks low, high;
};

inline Halves split(uint64_t x) { return {static_cast<Blocks>(x), static_cast<Blocks>(x >> 32)}; }
inline Blocks spread(uint32_t word) { return word; }
inline Blocks mix(Blocks a, Blocks b, Blocks c) { return a ^ (b ^ c); }
inline Halves multiply(Blocks x, uint32_t by) { return split(uint64_t{x} * by); }
inline Halves load_counters(const uint64_t* from) { return split(*from); }
inline Blocks count_from(uint32_t first) { return first; }

inline void store_blocks(Blocks c0, Blocks c1, Blocks c2, Blocks c3, uint32_t* out) {
  out[0] = c0, out[1] = c1, out[2] = c2, out[3] = c3;
}

inline Floats at_least(Floats x, Floats low) { return x < low ? low : x; }
inline Floats at_most(Floats x, Floats high) { return x > high ? high : x; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
inline bool any_less(Floats a, Floats b) { return any(a < b); }

#if defined(__FP_FAST_FMAF)
inline Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#else
// As fma in stream/reference.py: the exact product, and a sum that is rounded to odd.
__attribute__((noinline)) Floats fma_through_odd(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) {
    const double product = double{a[i]} * b[i];
    double total = product + c[i];
    const double c_part = total - product;
    const double error = (product - (total - c_part)) + (c[i] - c_part);
    uint64_t bits;
    __builtin_memcpy(&bits, &total, sizeof bits);
    bits = (bits - (error * total < 0)) | (error != 0);
    __builtin_memcpy(&total, &bits, sizeof bits);
    c[i] = total;
  }
  return c;
}

inline Floats fma(Floats a, Floats b, Floats c) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  using Longs = uint64_t __attribute__((vector_size(8 * kLanes)));
  const Doubles total = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles) +
                        __builtin_convertvector(c, Doubles);
  const Floats rounded = __builtin_convertvector(total, Floats);
  // Rounding twice can only go wrong halfway between two floats, or among the subnormals.
  const Ints halfway = __builtin_convertvector(Longs(total), Words) << 3 == 0x80000000;
  const Ints tiny = (Ints(rounded) & 0x7FFFFFFF) <= 0x00800000;
  return any(halfway | tiny) ? fma_through_odd(a, b, c) : rounded;
}
#endif

// For values that do not overflow.
inline void store_float16(Floats x, uint16_t* out) {
  const Words magnitude = Words(x) & 0x7FFFFFFF;
  const Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7FF;  // 0.5 has float16's least ulp
  const Words bits = (Floats(magnitude) < 0x1p-14f ? subnormal : normal) | (Words(x) >> 31 << 15);
  for (int i = 0; i < kLanes; ++i) out[i] = bits[i];
}

inline void store_bfloat16(Floats a, Floats b, uint16_t* out) {
  for (int i = 0; i < kLanes; ++i) out[i] = bfloat16(a)[i], out[kLanes + i] = bfloat16(b)[i];
}

#include "tile.h"

}  // namespace

void fill_tile_plain(const Formula& formula, uint64_t key, const Tile& tile, void* out) {
  fill_tile(formula, key, tile, out);
}

}  // namespace shardinit
