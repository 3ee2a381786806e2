// Philox4x32-10 on vectors of counters. A path includes this in its namespace, after it defines:
//
//   Blocks, kBlocks      one 32-bit word from each of kBlocks blocks
//   Halves               the `low` and `high` Blocks of 64-bit counters or products
//   kPhiloxWays          independent vectors in flight, to hide the multiplier's latency
//   mix                  the exclusive or of three Blocks
//   spread, count_from, load_counters, multiply, store_blocks

constexpr int kBlocksPerBatch = kBlocks * kPhiloxWays;
static_assert(kTileWords % (4 * kBlocksPerBatch) == 0);

// Write the words of `blocks` blocks, rounded up to a batch. `counters_at(b)` gives the counters
// from the b-th on. Meanwhile, fetch `ahead` into the cache, at `kAheadBytes` for each word.
template <int kAheadBytes, class CountersAt>
inline void philox(uint64_t key, int blocks, const CountersAt& counters_at, uint32_t* words,
                   const char* ahead) {
  constexpr int kRounds = 10;
  constexpr uint32_t kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
  Blocks k0[kRounds], k1[kRounds];
  for (uint32_t round = 0; round < kRounds; ++round) {
    k0[round] = spread(static_cast<uint32_t>(key) + round * 0x9E3779B9);
    k1[round] = spread(static_cast<uint32_t>(key >> 32) + round * 0xBB67AE85);
  }

  for (int block = 0; block < blocks; block += kBlocksPerBatch) {
    Blocks c0[kPhiloxWays], c1[kPhiloxWays], c2[kPhiloxWays], c3[kPhiloxWays];
#pragma GCC unroll 8
    for (int w = 0; w < kPhiloxWays; ++w) {  // the first round, where half of the counter is zero
      const Halves counters = counters_at(block + w * kBlocks);
      const auto [low, high] = multiply(counters.low, kMultiplier0);
      c0[w] = counters.high ^ k0[0], c1[w] = Blocks{}, c2[w] = high ^ k1[0], c3[w] = low;
    }
#pragma GCC unroll 16
    for (int round = 1; round < kRounds; ++round) {
      if (const int line = (round - 1) * 64; line < 4 * kBlocksPerBatch * kAheadBytes) {
        __builtin_prefetch(ahead + 4 * block * kAheadBytes + line, 1);
      }
#pragma GCC unroll 8
      for (int w = 0; w < kPhiloxWays; ++w) {
        const auto [low0, high0] = multiply(c0[w], kMultiplier0);
        const auto [low1, high1] = multiply(c2[w], kMultiplier1);
        c0[w] = mix(high1, c1[w], k0[round]), c1[w] = low1;
        c2[w] = mix(high0, c3[w], k1[round]), c3[w] = low0;
      }
    }
#pragma GCC unroll 8
    for (int w = 0; w < kPhiloxWays; ++w) {
      store_blocks(c0[w], c1[w], c2[w], c3[w], words + 4 * (block + w * kBlocks));
    }
  }
}
