// Cut a strided tensor into blocks, in the order of memory, and add up their hashes.
#include "hash.h"

#include <algorithm>
#include <atomic>

#include "library.h"
#include "threads.h"

namespace shardinit {

uint64_t hash_sum_plain(const HashBlock& block) { return sum_block(block); }

namespace {

constexpr int kMostHashDims = 64;  // of size 2 or more; no tensor holds 2^64 elements
constexpr int64_t kWordsPerBlock = 1 << 14;
constexpr int64_t kWordsPerThread = 1 << 17;  // less takes as long as starting the thread

// kernels/hashing.py packs this as 64-bit integers, followed by the sizes, strides and steps.
struct HashCall {
  uint64_t data, start;
  int64_t word_bytes, path, threads, dims;
};

// Fill `dims` with at least two, the densest first and joined where possible. Returns their count.
int simplify(const HashCall& call, HashDim* dims) {
  const auto* sizes = reinterpret_cast<const int64_t*>(&call + 1);
  const int64_t *strides = sizes + call.dims, *steps = strides + call.dims;
  int listed = 0, count = 0;
  for (int64_t d = 0; d < call.dims; ++d) {
    if (sizes[d] > 1) dims[listed++] = {sizes[d], strides[d], steps[d] * kGamma};
  }
  std::sort(dims, dims + listed, [](auto& a, auto& b) { return a.stride < b.stride; });
  for (int d = 0; d < listed;) {
    HashDim dim = dims[d++];
    while (d < listed && dims[d].stride == dim.stride * dim.size &&
           dims[d].state_step == dim.state_step * dim.size) {
      dim.size *= dims[d++].size;
    }
    dims[count++] = dim;
  }
  while (count < 2) dims[count++] = {1, 0, 0};
  return count;
}

HashSum* summer(int64_t path) {
#if defined(SHARDINIT_X86)
  if (path == kAvx512) return hash_sum_avx512;
  if (path == kAvx2) return hash_sum_avx2;
#endif
  return hash_sum_plain;  // NEON has no 64-bit multiply.
}

uint64_t hash_sum(const HashCall& call) {
  HashDim dims[kMostHashDims];
  const int count = simplify(call, dims);
  int64_t lengths[kMostHashDims], parts[kMostHashDims];  // of a block, and blocks, along each dim
  int64_t blocks = 1, words = 1;
  for (int d = 0; d < count; ++d) {
    const int64_t most = d == 0 ? kWordsPerBlock : d == 1 ? kWordsPerBlock / lengths[0] : 1;
    lengths[d] = std::min(dims[d].size, most);
    parts[d] = (dims[d].size + lengths[d] - 1) / lengths[d];
    blocks *= parts[d];
    words *= dims[d].size;
  }

  const auto block_at = [&](int64_t index) {
    HashBlock block{reinterpret_cast<const char*>(call.data), call.word_bytes,
                    (call.start + 1) * kGamma, dims[1], dims[0]};
    for (int d = 0; d < count; index /= parts[d++]) {
      const int64_t first = index % parts[d] * lengths[d];
      block.data += first * dims[d].stride * call.word_bytes;
      block.state += first * dims[d].state_step;
      if (d < 2) (d ? block.rows : block.columns).size = std::min(lengths[d], dims[d].size - first);
    }
    return block;
  };

  HashSum* const sum_of = summer(call.path);
  std::atomic<uint64_t> total{0};
  const int64_t threads = std::min(call.threads, words / kWordsPerThread);
  parallel_for(blocks, threads, [&](int64_t first, int64_t last) {
    uint64_t sum = 0;
    for (int64_t index = first; index < last; ++index) sum += sum_of(block_at(index));
    total += sum;
  });
  return total;
}

}  // namespace
}  // namespace shardinit

// The tensor must have elements, and the path must be supported.
SHARDINIT_EXPORT uint64_t shardinit_hash_sum(const shardinit::HashCall* call) {
  return shardinit::hash_sum(*call);
}
