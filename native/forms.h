// Words to float32 values: stream/reference.py, operation for operation. A path includes this in
// its own namespace, after vectors.h and after it defines:
//
//   kWays                independent vectors in flight, to hide the latency of Horner's rule
//   fma, exponent, mantissa, any_less

template <class Vector>
struct Batch {
  Vector way[kWays];
};

constexpr int kBatch = kWays * kLanes;

// Apply `f` way by way.
template <class F, class... Vectors>
inline auto each(const F& f, const Batch<Vectors>&... batches) {
  Batch<decltype(f(batches.way[0]...))> result;
#pragma GCC unroll 8
  for (int w = 0; w < kWays; ++w) result.way[w] = f(batches.way[w]...);
  return result;
}

inline Batch<Words> load_batch(const uint32_t* words) {
  Batch<Words> batch;
#pragma GCC unroll 8
  for (int w = 0; w < kWays; ++w) {
    __builtin_memcpy(&batch.way[w], words + w * kLanes, sizeof(Words));
  }
  return batch;
}

inline Floats all(float value) { return value - Floats{}; }  // adding would lose the sign of -0

template <int kTerms>
inline Batch<Floats> horner(const float* coefficients, const Batch<Floats>& x) {
  Batch<Floats> total = each([&](Floats) { return all(coefficients[0]); }, x);
#pragma GCC unroll 16
  for (int k = 1; k < kTerms; ++k) {
    total = each([&](Floats t, Floats x) { return fma(t, x, all(coefficients[k])); }, total, x);
  }
  return total;
}

inline Batch<Floats> affine(const Batch<Floats>& x, float scale, float shift) {
  return each([&](Floats x) { return fma(x, all(scale), all(shift)); }, x);
}

inline Floats edge(Words word) {
  return fma(__builtin_convertvector(Ints(word), Floats), all(0x1p-32f), all(0x1p-33f));
}

inline Floats centred(Words word) { return edge(word ^ 0x80000000); }

inline Floats complement(Words word) { return (Ints(word) < 0 ? all(0) : all(1)) - edge(word); }

inline Batch<Floats> log(const Formula& formula, const Batch<Floats>& y) {
  const Batch<Floats> m = each(mantissa, y);
  return each(fma, horner<kLogTerms>(formula.log, m), m, each(exponent, y));
}

// Takes the log of the product, which the caller can then compute ahead. `centred()` is called
// last, or its result would be spilled from the registers.
template <class Centred>
inline Batch<Floats> quantile(const Formula& formula, const Centred& centred,
                              const Batch<Floats>& t) {
  Batch<Floats> ratio = horner<kBodyTerms>(formula.body, t);
  Floats least = t.way[0];
#pragma GCC unroll 8
  for (int w = 1; w < kWays; ++w) least = at_most(least, t.way[w]);
  if (__builtin_expect(any_less(least, all(formula.tail_start)), false)) {
    const auto shifted = each([&](Floats t) { return t + formula.tail_shift; }, t);
    const auto choose = [&](Floats t, Floats tail, Floats body) {
      return t < formula.tail_start ? tail : body;
    };
    ratio = each(choose, t, horner<kTailTerms>(formula.tail, shifted), ratio);
  }
  return each([](Floats x, Floats r) { return x * r; }, centred(), ratio);
}

inline Batch<Words> mirror_if(bool mirror, const Batch<Words>& words) {
  return each([&](Words word) { return word ^ (mirror ? ~0u : 0u); }, words);
}

inline Batch<Floats> linear(const Formula& formula, const Batch<Words>& words) {
  const float a = formula.scalars[0], b = formula.scalars[1], width = formula.scalars[2];
  return each([&](Words w) { return fma(edge(w), all(width), Ints(w) < 0 ? all(b) : all(a)); },
              words);
}

inline Batch<Floats> gaussian_log(const Formula& formula, const Batch<Words>& words) {
  const auto product = [](Words word) {
    const Floats near = Floats(Words(edge(word)) & 0x7FFFFFFF);
    return fma(-near, near, near);
  };
  return log(formula, each(product, words));
}

inline Batch<Floats> gaussian(const Formula& formula, const uint32_t* words,
                              const Batch<Floats>& t) {
  const float mean = formula.scalars[0], std = formula.scalars[1];
  const auto x = [&] { return each(centred, load_batch(words)); };
  return affine(quantile(formula, x, t), std, mean);
}

inline Batch<Floats> slice(const Formula& formula, const Batch<Words>& words) {
  const float* s = formula.scalars;
  const float mean = s[0], std = s[1], below = s[2], above = s[3], mass = s[4], centre = s[5];
  const auto product = [&](Words word) {
    return fma(complement(~word), all(mass), all(below)) *
           fma(complement(word), all(mass), all(above));
  };
  const auto x = [&] { return affine(each(centred, words), mass, centre); };
  return affine(quantile(formula, x, log(formula, each(product, words))), std, mean);
}

inline Batch<Floats> narrow(const Formula& formula, const Batch<Words>& words) {
  const float bound = formula.scalars[0], span = formula.scalars[1];
  const Batch<Floats> x = each(centred, mirror_if(span < 0, words));
  return affine(horner<kCurveTerms>(formula.scalars + 2, x), span, bound);
}

inline Batch<Floats> tail(const Formula& formula, const Batch<Words>& words) {
  const float* s = formula.scalars;
  const float bound = s[0], span = s[1], mass = s[2], beyond = s[3], gain = s[4], bias = s[5];
  const Batch<Floats> further = affine(each(complement, mirror_if(span < 0, words)), mass, beyond);
  return affine(horner<kCurveTerms>(s + 6, affine(log(formula, further), gain, bias)), span, bound);
}
