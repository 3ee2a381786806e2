// The path for 64-bit Arm.
#include <arm_neon.h>

#include "draw.h"

namespace shardinit {
namespace {

constexpr int kLanes = 4, kWays = 4, kBlocks = 4, kPhiloxWays = 4;
#include "vectors.h"
using namespace portable;

using Blocks = uint32x4_t;
struct Halves {
  Blocks low, high;
};

inline Halves split(uint64x2_t first, uint64x2_t second) {
  const uint32x4_t a = vreinterpretq_u32_u64(first), b = vreinterpretq_u32_u64(second);
  return {vuzp1q_u32(a, b), vuzp2q_u32(a, b)};
}
inline Blocks spread(uint32_t word) { return vdupq_n_u32(word); }
inline Blocks mix(Blocks a, Blocks b, Blocks c) { return a ^ (b ^ c); }
inline Halves multiply(Blocks x, uint32_t by) {
  return split(vmull_n_u32(vget_low_u32(x), by), vmull_high_n_u32(x, by));
}
inline Halves load_counters(const uint64_t* from) {
  return split(vld1q_u64(from), vld1q_u64(from + 2));
}
inline Blocks count_from(uint32_t first) { return spread(first) + Blocks{0, 1, 2, 3}; }

inline void store_blocks(Blocks c0, Blocks c1, Blocks c2, Blocks c3, uint32_t* out) {
  const uint32x4x4_t words{{c0, c1, c2, c3}};
  vst4q_u32(out, words);
}

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats at_least(Floats x, Floats low) { return x < low ? low : x; }  // FMAX orders zeros
inline Floats at_most(Floats x, Floats high) { return x > high ? high : x; }
inline bool any_less(Floats a, Floats b) { return vmaxvq_u32(vcltq_f32(a, b)); }

inline void store_float16(Floats x, uint16_t* out) {
  vst1_u16(out, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

inline void store_bfloat16(Floats a, Floats b, uint16_t* out) {
  vst1q_u16(out, vmovn_high_u32(vmovn_u32(bfloat16(a)), bfloat16(b)));
}

#include "tile.h"

}  // namespace

void fill_tile_neon(const Formula& formula, uint64_t key, const Tile& tile, void* out) {
  fill_tile(formula, key, tile, out);
}

}  // namespace shardinit
