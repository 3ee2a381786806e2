// The path for x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

#include "draw.h"

namespace shardinit {
namespace {

constexpr int kLanes = 8, kWays = 4, kBlocks = 8, kPhiloxWays = 2;
#include "vectors.h"
using namespace portable;

// The low half of a vector holds the even blocks, and the high half the odd ones. `multiply` swaps
// the middle two words of each half. Philox sends the products of c0 to c2 and c3, and those of c2
// to c0 and c1, so c2 and c3 stay swapped throughout and no round has to put them back.
using Blocks = __m256i;
struct Halves {
  Blocks low, high;
};

inline Halves split(__m256i a, __m256i b) {
  return {Blocks(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88)),
          Blocks(_mm256_shuffle_ps(__m256(a), __m256(b), 0xDD))};
}
inline Blocks spread(uint32_t word) { return _mm256_set1_epi32(word); }
inline Blocks mix(Blocks a, Blocks b, Blocks c) {
  Blocks early = b ^ c;
  asm("" : "+x"(early));  // or GCC takes `a` first, and both steps wait for its multiplication
  return a ^ early;
}
inline Halves multiply(Blocks x, uint32_t by) {
  const __m256i odd = _mm256_srli_epi64(x, 32);
  return split(_mm256_mul_epu32(x, spread(by)), _mm256_mul_epu32(odd, spread(by)));
}
inline Halves load_counters(const uint64_t* from) {
  const auto* counters = reinterpret_cast<const __m256i*>(from);
  return split(_mm256_permute4x64_epi64(_mm256_loadu_si256(counters), 0xD8),
               _mm256_permute4x64_epi64(_mm256_loadu_si256(counters + 1), 0xD8));
}
inline Blocks count_from(uint32_t first) {
  return _mm256_add_epi32(spread(first), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
}

inline void store_blocks(Blocks c0, Blocks c1, Blocks c2, Blocks c3, uint32_t* out) {
  const __m256i front01 = _mm256_unpacklo_epi32(c0, c1), front23 = _mm256_unpackhi_epi32(c0, c1);
  const __m256i back02 = _mm256_unpacklo_epi32(c2, c3), back13 = _mm256_unpackhi_epi32(c2, c3);
  auto* pairs = reinterpret_cast<__m256i*>(out);
  _mm256_storeu_si256(pairs, _mm256_unpacklo_epi64(front01, back02));
  _mm256_storeu_si256(pairs + 1, _mm256_alignr_epi8(back13, front01, 8));
  _mm256_storeu_si256(pairs + 2, _mm256_blend_epi32(front23, back02, 0xCC));
  _mm256_storeu_si256(pairs + 3, _mm256_unpackhi_epi64(front23, back13));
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
