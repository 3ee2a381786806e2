// The path for x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

#include "draw.h"

namespace shardinit {
namespace {

constexpr int kLanes = 8, kWays = 4, kBlocks = 4, kPhiloxWays = 3;
#include "vectors.h"
using namespace portable;

// A word sits in the low half of a 64-bit lane. The multiplier ignores the high half, so that
// may hold anything. The lanes hold blocks 0, 2, 1, 3, which unpack into order.
using Blocks = __m256i;
struct Halves {
  Blocks low, high;
};

inline Halves split(__m256i x) { return {x, _mm256_shuffle_epi32(x, 0xB1)}; }
inline Blocks spread(uint32_t word) { return _mm256_set1_epi32(word); }
inline Blocks mix(Blocks a, Blocks b, Blocks c) { return a ^ (b ^ c); }
inline Halves multiply(Blocks x, uint32_t by) { return split(_mm256_mul_epu32(x, spread(by))); }
inline Halves load_counters(const uint64_t* from) {
  const __m256i counters = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return split(_mm256_permute4x64_epi64(counters, 0xD8));
}
inline Blocks count_from(uint32_t first) {
  return _mm256_add_epi32(spread(first), _mm256_setr_epi64x(0, 2, 1, 3));
}

inline void store_blocks(Blocks c0, Blocks c1, Blocks c2, Blocks c3, uint32_t* out) {
  const __m256i front = _mm256_blend_epi32(c0, split(c1).high, 0xAA);
  const __m256i back = _mm256_blend_epi32(c2, split(c3).high, 0xAA);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_unpacklo_epi64(front, back));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + 8), _mm256_unpackhi_epi64(front, back));
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats at_least(Floats x, Floats low) { return _mm256_max_ps(low, x); }
inline Floats at_most(Floats x, Floats high) { return _mm256_min_ps(high, x); }
inline bool any_less(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a < b)); }

inline void store_float16(Floats x, uint16_t* out) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm256_cvtps_ph(x, 0));
}

inline void store_bfloat16(Floats a, Floats b, uint16_t* out) {
  const __m256i packed = _mm256_packus_epi32(__m256i(bfloat16(a)), __m256i(bfloat16(b)));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_permute4x64_epi64(packed, 0xD8));
}

#include "tile.h"

}  // namespace

void fill_tile_avx2(const Formula& formula, uint64_t key, const Tile& tile, void* out) {
  fill_tile(formula, key, tile, out);
}

}  // namespace shardinit
