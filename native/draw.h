// What Python hands to the kernel, and what the kernel hands to an instruction set's path.
#pragma once

#include <cstdint>

namespace shardinit {

// In the order of FORMS and DTYPES in stream/forms.py.
enum class Form : int32_t { words, linear, gaussian, slice, narrow, tail };
enum class Dtype : int32_t { int32, float32, bfloat16, float16, float64 };

constexpr int kLogTerms = 6, kBodyTerms = 8, kTailTerms = 9, kCurveTerms = 13;

// kernels/native.py packs this. The coefficients travel with it, so they stand only in Python.
struct Formula {
  double low, high;
  Form form;
  Dtype dtype;
  float log[kLogTerms], body[kBodyTerms], tail[kTailTerms];
  float tail_start, tail_shift;
  float scalars[6 + kCurveTerms];  // the form's fields, in order
};

// Words in one tile: it stays in the L1 cache, and is a multiple of every path's batch.
constexpr int kTileWords = 1536;
constexpr int kTileRows = kTileWords / 4;

// A few rows of consecutive global indices. Offsets and the stride count elements.
struct Tile {
  int rows, columns;
  int64_t column_stride;
  int64_t offsets[kTileRows];
  uint64_t indices[kTileRows];
};

using FillTile = void(const Formula& formula, uint64_t key, const Tile& tile, void* out);

FillTile fill_tile_plain, fill_tile_avx2, fill_tile_avx512, fill_tile_neon;

}  // namespace shardinit
