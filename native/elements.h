// Clamp, round and store a run of values. A path includes this in its own namespace, after
// forms.h and after it defines:
//
//   at_least, at_most    `x < low ? low : x` and `x > high ? high : x`, to the sign of a zero
//   store_float16, store_bfloat16

struct Float32 {
  using Element = uint32_t;
  static void store(const Formula&, const Batch<Floats>& x, Element* out) {
#pragma GCC unroll 8
    for (int w = 0; w < kWays; ++w) __builtin_memcpy(out + w * kLanes, &x.way[w], sizeof(Floats));
  }
};

struct BFloat16 {
  using Element = uint16_t;
  static void store(const Formula&, const Batch<Floats>& x, Element* out) {
#pragma GCC unroll 8
    for (int w = 0; w < kWays; w += 2) store_bfloat16(x.way[w], x.way[w + 1], out + w * kLanes);
  }
};

struct Float16 {
  using Element = uint16_t;
  static void store(const Formula&, const Batch<Floats>& x, Element* out) {
#pragma GCC unroll 8
    for (int w = 0; w < kWays; ++w) store_float16(x.way[w], out + w * kLanes);
  }
};

struct Float64 {
  using Element = uint64_t;
  static void store(const Formula& formula, const Batch<Floats>& x, Element* out) {
    float narrow[kBatch];
    __builtin_memcpy(narrow, &x, sizeof narrow);
    for (int i = 0; i < kBatch; ++i) {
      double wide = narrow[i];
      wide = wide < formula.low ? formula.low : wide;
      wide = wide > formula.high ? formula.high : wide;
      __builtin_memcpy(out + i, &wide, sizeof wide);
    }
  }
};

// Writes exactly `count` elements. `values_at(i)` gives a batch of values from the i-th on.
template <class Type, class ValuesAt>
inline void store_all(const Formula& formula, const ValuesAt& values_at, int count,
                      typename Type::Element* out) {
  using Element = typename Type::Element;
  // Float64 clamps after widening: its bounds need not be float32 values.
  const bool clamps = sizeof(Element) < 8 &&
                      (formula.low > -__builtin_inf() || formula.high < __builtin_inf());
  const Floats low = all(clamps ? formula.low : 0), high = all(clamps ? formula.high : 0);
  Element last[kBatch];
  for (int i = 0; i < count; i += kBatch) {
    Batch<Floats> x = values_at(i);
    if (clamps) x = each([&](Floats x) { return at_most(at_least(x, low), high); }, x);
    Type::store(formula, x, i + kBatch <= count ? out + i : last);
  }
  const int rest = count % kBatch;
  if (rest) __builtin_memcpy(out + count - rest, last, rest * sizeof(Element));
}

using Values = Batch<Floats>(const Formula&, const Batch<Words>&);

// Reads up to a batch past `count` words.
template <class Type, Values values>
__attribute__((flatten, noinline)) void convert(const Formula& __restrict formula,
                                                const uint32_t* __restrict words, int count,
                                                typename Type::Element* __restrict out) {
  const auto values_at = [&](int i) { return values(formula, load_batch(words + i)); };
  store_all<Type>(formula, values_at, count, out);
}

// In two passes: a processor overlaps successive batches only if each is a short chain of steps.
template <class Type>
__attribute__((flatten, noinline)) void convert_gaussian(const Formula& __restrict formula,
                                                         const uint32_t* __restrict words,
                                                         int count,
                                                         typename Type::Element* __restrict out) {
  static_assert(kTileWords % kBatch == 0);
  Batch<Floats> logs[kTileWords / kBatch];
  for (int b = 0; b * kBatch < count; ++b) {
    const Batch<Floats> t = gaussian_log(formula, load_batch(words + b * kBatch));
#pragma GCC unroll 8
    for (int w = 0; w < kWays; ++w) logs[b].way[w] = t.way[w];
  }
  const auto values_at = [&](unsigned i) { return gaussian(formula, words + i, logs[i / kBatch]); };
  store_all<Type>(formula, values_at, count, out);
}

template <class Type>
void write_elements(const Formula& formula, const uint32_t* words, int count,
                    typename Type::Element* out) {
  switch (formula.form) {
    case Form::words: return void(__builtin_memcpy(out, words, count * sizeof(uint32_t)));
    case Form::linear: return convert<Type, linear>(formula, words, count, out);
    case Form::gaussian: return convert_gaussian<Type>(formula, words, count, out);
    case Form::slice: return convert<Type, slice>(formula, words, count, out);
    case Form::narrow: return convert<Type, narrow>(formula, words, count, out);
    case Form::tail: return convert<Type, tail>(formula, words, count, out);
  }
}
