// The fingerprint's sum, as docs/reference/fingerprint.md defines it.
#pragma once

#include <cstdint>

namespace shardinit {

constexpr uint64_t kGamma = 0x9E3779B97F4A7C15;

// One dim of a tensor of words. A word's state is (its global index + 1) * kGamma.
struct HashDim {
  int64_t size, stride;
  uint64_t state_step;
};

// Rows of words, and the state of the first word.
struct HashBlock {
  const char* data;
  int64_t word_bytes;
  uint64_t state;
  HashDim rows, columns;
};

using HashSum = uint64_t(const HashBlock&);
HashSum hash_sum_plain, hash_sum_avx2, hash_sum_avx512;

// Each instruction set's file compiles its own copy, which the compiler vectorises.
namespace {

inline uint64_t mix(uint64_t z) {
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

template <class Word, bool kDense>
uint64_t sum_rows(const HashBlock& block) {
  const HashDim rows = block.rows, columns = block.columns;
  uint64_t sum = 0;
  for (int64_t row = 0; row < rows.size; ++row) {
    const char* data = block.data + row * rows.stride * sizeof(Word);
    uint64_t state = block.state + row * rows.state_step;
    for (int64_t column = 0; column < columns.size; ++column, state += columns.state_step) {
      Word word;  // Copied, since a tensor over a file or a buffer need not be aligned.
      __builtin_memcpy(&word, data + column * (kDense ? 1 : columns.stride) * sizeof(Word),
                       sizeof(Word));
      sum += mix(state + word);
    }
  }
  return sum;
}

template <class Word>
uint64_t sum_words(const HashBlock& block) {
  return block.columns.stride == 1 ? sum_rows<Word, true>(block) : sum_rows<Word, false>(block);
}

inline uint64_t sum_block(const HashBlock& block) {
  switch (block.word_bytes) {
    case 1: return sum_words<uint8_t>(block);
    case 2: return sum_words<uint16_t>(block);
    case 4: return sum_words<uint32_t>(block);
    default: return sum_words<uint64_t>(block);
  }
}

}  // namespace
}  // namespace shardinit
