#include "hash.h"

uint64_t shardinit::hash_sum_avx512(const HashBlock& block) { return sum_block(block); }
