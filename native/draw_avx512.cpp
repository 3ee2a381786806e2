// The path for x86-64 with AVX-512 F, DQ, BW and VL.
#include <immintrin.h>

#include "draw.h"

namespace shardinit {
namespace {

constexpr int kLanes = 16, kWays = 4, kBlocks = 8, kPhiloxWays = 4;
#include "vectors.h"

// A word sits in the low half of a 64-bit lane. The multiplier ignores the high half, so that
// may hold anything.
using Blocks = __m512i;
struct Halves {
  Blocks low, high;
};

inline Halves split(__m512i x) { return {x, _mm512_shuffle_epi32(x, _MM_PERM_CDAB)}; }
inline Blocks spread(uint32_t word) { return _mm512_set1_epi32(word); }
inline Blocks mix(Blocks a, Blocks b, Blocks c) { return _mm512_ternarylogic_epi32(a, b, c, 0x96); }
inline Halves multiply(Blocks x, uint32_t by) { return split(_mm512_mul_epu32(x, spread(by))); }
inline Halves load_counters(const uint64_t* from) { return split(_mm512_loadu_si512(from)); }
inline Blocks count_from(uint32_t first) {
  return _mm512_add_epi32(spread(first), _mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7));
}

inline void store_blocks(Blocks c0, Blocks c1, Blocks c2, Blocks c3, uint32_t* out) {
  const __m512i front = _mm512_mask_shuffle_epi32(c0, 0xAAAA, c1, _MM_PERM_CDAB);
  const __m512i back = _mm512_mask_shuffle_epi32(c2, 0xAAAA, c3, _MM_PERM_CDAB);
  const __m512i order = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
  _mm512_storeu_si512(out, _mm512_permutex2var_epi64(front, order, back));
  _mm512_storeu_si512(out + 16, _mm512_permutex2var_epi64(front, order + 4, back));
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats at_least(Floats x, Floats low) { return _mm512_max_ps(low, x); }
inline Floats at_most(Floats x, Floats high) { return _mm512_min_ps(high, x); }
inline bool any_less(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
inline Floats exponent(Floats y) { return _mm512_getexp_ps(y); }
inline Floats mantissa(Floats y) {
  return _mm512_getmant_ps(y, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_src);
}

inline void store_float16(Floats x, uint16_t* out) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm512_cvtps_ph(x, 0));
}

// Rounds both vectors at once, in 16-bit lanes.
inline void store_bfloat16(Floats a, Floats b, uint16_t* out) {
  const __m512i swap = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
  const __m512i high = _mm512_mask_shuffle_epi8(__m512i(b), 0x3333333333333333, __m512i(a), swap);
  const __m512i low = _mm512_mask_shuffle_epi8(__m512i(a), 0xCCCCCCCCCCCCCCCC, __m512i(b), swap);
  const __m512i one = _mm512_set1_epi16(1), half = _mm512_set1_epi16(-0x8000);
  const __mmask32 up = _mm512_cmpgt_epu16_mask(low | (high & one), half);  // a tie goes to even
  const __m512i order = _mm512_set_epi16(31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1,
                                         30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
  const __m512i rounded = _mm512_mask_add_epi16(high, up, high, one);
  _mm512_storeu_si512(out, _mm512_permutexvar_epi16(order, rounded));
}

#include "tile.h"

}  // namespace

void fill_tile_avx512(const Formula& formula, uint64_t key, const Tile& tile, void* out) {
  fill_tile(formula, key, tile, out);
}

}  // namespace shardinit
