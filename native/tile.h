// Fill one tile. A path includes this in its own namespace, after it defines what the three
// headers below ask for. They include nothing: the linker must never share an inline function
// between paths, or a processor could be handed instructions that it lacks.

#include "philox.h"
#include "forms.h"
#include "elements.h"

using Counts = uint64_t __attribute__((vector_size(4 * kLanes)));
constexpr int kCounts = kLanes / 2;

// Room for the whole vectors and batches that run past the end of a tile.
constexpr int kSlack = kBatch + 4 * kBlocksPerBatch;

// The words of rows that may start anywhere in a block, with `pitch` blocks to a row.
template <int kAheadBytes>
void words_of_rows(uint64_t key, const Tile& tile, int pitch, uint32_t* words, const char* ahead) {
  alignas(64) uint64_t counters[kTileRows + kSlack];
  Counts ramp;
  for (int i = 0; i < kCounts; ++i) ramp[i] = i;
  const int rows = tile.rows;
  for (int r = 0; r < rows; ++r) {
    Counts run = ramp + tile.indices[r] / 4;
    for (int b = 0; b < pitch; b += kCounts, run += kCounts) {
      __builtin_memcpy(counters + r * pitch + b, &run, sizeof run);
    }
  }
  __builtin_memset(counters + rows * pitch, 0, kBlocksPerBatch * sizeof(uint64_t));
  const auto counters_at = [&](int block) { return load_counters(counters + block); };
  philox<kAheadBytes>(key, rows * pitch, counters_at, words, ahead);
}

// The tile's words, row after row with no gaps, somewhere in `scratch`.
template <int kAheadBytes>
uint32_t* words_of(uint64_t key, const Tile& tile, uint32_t (*scratch)[kTileWords + kSlack],
                   const char* ahead) {
  const int rows = tile.rows, columns = tile.columns;
  int skipped = 0;
  for (int r = 0; r < rows; ++r) skipped |= tile.indices[r] % 4;
  const int pitch = (skipped + columns + 3) / 4;

  const uint64_t first = tile.indices[0] / 4;
  if (rows == 1 && first >> 32 == (first + pitch) >> 32) {
    const Blocks high = spread(first >> 32);
    const auto counters_at = [&](int block) { return Halves{count_from(first + block), high}; };
    philox<kAheadBytes>(key, pitch, counters_at, scratch[0], ahead);
    return scratch[0] + skipped;
  }

  words_of_rows<kAheadBytes>(key, tile, pitch, scratch[0], ahead);
  if (4 * pitch == columns) return scratch[0];
  for (int r = 0; r < rows; ++r) {
    const uint32_t* row = scratch[0] + 4 * pitch * r + tile.indices[r] % 4;
    for (int c = 0; c < columns; c += kLanes) {
      __builtin_memcpy(scratch[1] + r * columns + c, row + c, sizeof(Words));
    }
  }
  return scratch[1];
}

template <class Element>
void scatter(const Element* elements, const Tile& tile, Element* out) {
  const int rows = tile.rows, columns = tile.columns;
  const int64_t stride = tile.column_stride;
  if (stride == 1 && columns >= 8) {
    for (int r = 0; r < rows; ++r) {
      __builtin_memcpy(out + tile.offsets[r], elements + r * columns, columns * sizeof(Element));
    }
  } else if (rows > 1 && (columns < 8 || tile.offsets[1] - tile.offsets[0] < stride)) {
    for (int c = 0; c < columns; ++c) {
#pragma GCC unroll 4
      for (int r = 0; r < rows; ++r) out[tile.offsets[r] + c * stride] = elements[r * columns + c];
    }
  } else {
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < columns; ++c) out[tile.offsets[r] + c * stride] = *elements++;
    }
  }
}

inline bool is_dense(const Tile& tile) {
  int64_t gaps = tile.column_stride - 1;
  for (int r = 1; r < tile.rows; ++r) gaps |= tile.offsets[r] - tile.offsets[r - 1] - tile.columns;
  return gaps == 0;
}

// Whether each column is a run in memory, as in a transposed tensor.
inline bool is_transposed(const Tile& tile) {
  int64_t gaps = 0;
  for (int r = 1; r < tile.rows; ++r) gaps |= tile.offsets[r] - tile.offsets[r - 1] - 1;
  return gaps == 0 && tile.rows >= 16 && tile.columns >= 4;
}

// Reads `rows` by `columns` words, and writes them column after column. Both are at least 4.
inline void transpose(const uint32_t* __restrict from, int rows, int columns,
                      uint32_t* __restrict to) {
  using Four = uint32_t __attribute__((vector_size(16)));
  const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  for (int column = 0; column < columns; column += 4) {
    const int c = column + 4 <= columns ? column : columns - 4;  // the last square may overlap
    for (int row = 0; row < rows; row += 4) {
      const int r = row + 4 <= rows ? row : rows - 4;
      Four x[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) __builtin_memcpy(&x[i], from + (r + i) * columns + c, 16);
      const Four y[4] = {low(x[0], x[2]), low(x[1], x[3]), high(x[0], x[2]), high(x[1], x[3])};
      const Four z[4] = {low(y[0], y[1]), high(y[0], y[1]), low(y[2], y[3]), high(y[2], y[3])};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) __builtin_memcpy(to + (c + i) * rows + r, &z[i], 16);
    }
  }
}

// Write a transposed tile's elements, a column at a time. `spare` has room for the words.
template <class Type>
void write_columns(const Formula& formula, const uint32_t* words, uint32_t* spare, const Tile& tile,
                   typename Type::Element* first) {
  const int rows = tile.rows, columns = tile.columns;
  transpose(words, rows, columns, spare);
  __builtin_memset(spare + rows * columns, 0x40, kBatch * sizeof(uint32_t));
  for (int c = 0; c < columns; ++c) {
    auto* run = first + c * tile.column_stride;
    // The next tile goes on where this one ends.
    for (int r = 0; r < rows; r += 64 / sizeof *run) __builtin_prefetch(run + rows + r, 1);
    write_elements<Type>(formula, spare + c * rows, rows, run);
  }
}

template <class Type>
void fill_as(const Formula& formula, uint64_t key, const Tile& tile, void* base) {
  using Element = typename Type::Element;
  alignas(64) uint32_t scratch[2][kTileWords + kSlack];
  Element* out = static_cast<Element*>(base);
  Element* first = out + tile.offsets[0];
  const int count = tile.rows * tile.columns;

  uint32_t* words = words_of<sizeof(Element)>(key, tile, scratch, reinterpret_cast<char*>(first));
  __builtin_memset(words + count, 0x40, kBatch * sizeof(uint32_t));  // padding that is no tail
  if (is_dense(tile)) return write_elements<Type>(formula, words, count, first);
  if (is_transposed(tile)) {
    return write_columns<Type>(formula, words, scratch[words < scratch[1]], tile, first);
  }
  alignas(64) Element elements[kTileWords];
  write_elements<Type>(formula, words, count, elements);
  scatter(elements, tile, out);
}

inline void fill_tile(const Formula& formula, uint64_t key, const Tile& tile, void* out) {
  switch (formula.dtype) {
    case Dtype::int32:
    case Dtype::float32: return fill_as<Float32>(formula, key, tile, out);
    case Dtype::bfloat16: return fill_as<BFloat16>(formula, key, tile, out);
    case Dtype::float16: return fill_as<Float16>(formula, key, tile, out);
    case Dtype::float64: return fill_as<Float64>(formula, key, tile, out);
  }
}
