// Cut a strided tensor into tiles and share them between threads.
#include "draw.h"

#include <algorithm>

#include "library.h"
#include "threads.h"

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

namespace shardinit {
namespace {

constexpr int kMostDims = 64;                   // of size 2 or more; no tensor holds 2^64 elements
constexpr int64_t kElementsPerThread = 1 << 17;  // less takes as long as starting the thread
constexpr int kCrosswiseColumns = 24;           // each is a stream of writes to memory

// kernels/native.py packs this as 64-bit integers, followed by the sizes, strides and steps.
struct Call {
  uint64_t out, key, start, row_starts;
  int64_t path, threads, dims;
};

struct Dim {
  int64_t size, stride;
  uint64_t step;
  const int64_t* starts;  // added to the index, if not null

  uint64_t index(int64_t i) const { return i * step + (starts ? starts[i] : 0); }
};

// The tensor as rows of consecutive global indices.
struct Rows {
  uint64_t start;
  Dim column{1, 1, 1, nullptr};
  Dim dims[kMostDims];  // the dims that count the rows; the first moves fastest
  int dim_count = 0;
  int64_t count = 1;

  // Whether neighbours in memory lie in different rows, as in a transposed tensor.
  bool crosswise() const { return column.stride > 1 && dims[0].stride < column.stride; }
};

bool continues(const Dim& inner, const Dim& outer) {
  return !inner.starts && !outer.starts && outer.stride == inner.stride * inner.size &&
         outer.step == inner.step * inner.size;
}

Rows rows_of(const Call& call) {
  const auto* sizes = reinterpret_cast<const int64_t*>(&call + 1);
  const int64_t *strides = sizes + call.dims, *steps = strides + call.dims;
  Rows rows;
  rows.start = call.start;

  Dim dims[kMostDims];
  int count = 0;
  for (int64_t d = 0; d < call.dims; ++d) {
    const auto* starts = d == 0 ? reinterpret_cast<const int64_t*>(call.row_starts) : nullptr;
    const Dim dim{sizes[d], strides[d], static_cast<uint64_t>(steps[d]), starts};
    if (dim.size == 1) rows.start += dim.index(0);
    else dims[count++] = dim;
  }
  std::sort(dims, dims + count, [](const Dim& a, const Dim& b) { return a.stride < b.stride; });

  for (int d = 0; d < count;) {
    Dim dim = dims[d++];
    while (d < count && continues(dim, dims[d])) dim.size *= dims[d++].size;
    if (dim.step == 1 && !dim.starts && rows.column.size == 1) {
      rows.column = dim;
    } else {
      rows.dims[rows.dim_count++] = dim;
      rows.count *= dim.size;
    }
  }
  if (rows.dim_count == 0) rows.dims[rows.dim_count++] = {1, INT64_MAX, 0, nullptr};
  return rows;
}

// List `tile.rows` rows from `row` on, each from `column` on.
void locate(const Rows& rows, int64_t row, int64_t column, Tile& tile) {
  const Dim inner = rows.dims[0];
  for (int listed = 0; listed < tile.rows;) {
    int64_t offset = column * rows.column.stride;
    uint64_t index = rows.start + column;
    int64_t rest = (row + listed) / inner.size;
    for (int d = 1; d < rows.dim_count; rest /= rows.dims[d++].size) {
      offset += rest % rows.dims[d].size * rows.dims[d].stride;
      index += rows.dims[d].index(rest % rows.dims[d].size);
    }
    for (int64_t i = (row + listed) % inner.size; i < inner.size && listed < tile.rows; ++i) {
      tile.offsets[listed] = offset + i * inner.stride;
      tile.indices[listed++] = index + inner.index(i);
    }
  }
}

// Rounds to nearest and keeps subnormals for its lifetime, whatever torch.set_flush_denormal did.
class StandardArithmetic {
 public:
#if defined(__SSE__)
  StandardArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(0x1F80); }
  ~StandardArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  StandardArithmetic() { asm volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved_)::"memory"); }
  ~StandardArithmetic() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }

 private:
  uint64_t saved_;
#endif
};

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whether every row starts on the first word of a Philox block.
bool aligned(const Rows& rows) {
  return rows.start % 4 == 0 &&
         std::all_of(rows.dims, rows.dims + rows.dim_count,
                     [](const Dim& dim) { return dim.step % 4 == 0 && !dim.starts; });
}

void draw(FillTile* fill_tile, const Formula& formula, const Call& call) {
  const Rows rows = rows_of(call);
  const bool crosswise = rows.crosswise();
  const int skipped = aligned(rows) ? 0 : 3;  // the most words of a block before a row starts
  const int64_t widest = (crosswise ? kCrosswiseColumns : kTileWords) - (skipped ? 4 : 0);
  const int64_t width = std::min(rows.column.size, widest);
  const int64_t height = kTileRows / divide_up(skipped + width, 4);
  const int64_t across = divide_up(rows.column.size, width), down = divide_up(rows.count, height);
  const int64_t threads =
      std::min(call.threads, rows.count * rows.column.size / kElementsPerThread);

  parallel_for(across * down, threads, [&](int64_t first, int64_t last) {
    [[maybe_unused]] const StandardArithmetic standard;
    Tile tile;
    tile.column_stride = rows.column.stride;
    for (int64_t t = first; t < last; ++t) {  // in the order of memory
      const int64_t row = (crosswise ? t % down : t / across) * height;
      const int64_t column = (crosswise ? t / down : t % across) * width;
      tile.rows = std::min(height, rows.count - row);
      tile.columns = std::min(width, rows.column.size - column);
      locate(rows, row, column, tile);
      fill_tile(formula, call.key, tile, reinterpret_cast<void*>(call.out));
    }
  });
}

FillTile* tile_filler(int64_t path) {
#if defined(SHARDINIT_X86)
  if (path == kAvx512) return fill_tile_avx512;
  if (path == kAvx2) return fill_tile_avx2;
#elif defined(SHARDINIT_ARM)
  if (path == kNeon) return fill_tile_neon;
#endif
  return fill_tile_plain;
}

}  // namespace
}  // namespace shardinit

// The tensor must have elements, none of which overlap, and the path must be supported.
SHARDINIT_EXPORT void shardinit_draw(const shardinit::Formula* formula,
                                     const shardinit::Call* call) {
  shardinit::draw(shardinit::tile_filler(call->path), *formula, *call);
}
