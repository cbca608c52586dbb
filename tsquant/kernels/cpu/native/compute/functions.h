// Elementary functions of vectors, each accurate to a few units in the last place of float32.
#pragma once

// Evaluates a polynomial whose coefficients start with that of the highest power.
template <class... Rest>
TSQ_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = splat(first);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

TSQ_INLINE Floats magnitude(Floats x) { return (Floats)magnitude_bits(x); }
TSQ_INLINE Floats power_of_two(Ints power) { return (Floats)((Words)(power + 127) << 23); }

// Returns e^x / 2^power, where `power` is the nearest integer to x / ln 2.
TSQ_INLINE Floats exponential_of_rest(Floats x, Ints power) {
  const Floats rest =
      fma(to_floats(power), splat(2.12194440e-4f), fma(to_floats(power), splat(-0.693359375f), x));
  return polynomial(rest, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f);
}

// Returns e^x for x <= 0. NaN stays NaN.
TSQ_INLINE Floats exponential(Floats x) {
  const Ints power = round_to_int(smaller(larger(x, splat(-87)), Floats{}) * 1.44269504f);
  return x < -87 ? Floats{} : exponential_of_rest(x, power) * power_of_two(power);
}

// Returns e^x for any x. The power of two comes in two halves, so that it can underflow or
// overflow.
TSQ_INLINE Floats any_exponential(Floats x) {
  const Floats bounded = smaller(larger(x, splat(-110)), splat(90));
  const Ints power = round_to_int(bounded * 1.44269504f), half = power >> 1;
  const Floats rest = exponential_of_rest(x == x ? bounded : x, power);
  return rest * power_of_two(half) * power_of_two(power - half);
}

TSQ_INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(-magnitude(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

TSQ_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats small = exponential(-2 * magnitude(x)), far = (1 - small) / (1 + small);
  // Near zero that quotient cancels, so the Taylor series takes over.
  const Floats near = x * polynomial(x * x, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f);
  return magnitude(x) < 0.25f ? near : x < 0 ? -far : far;
}

// The normal distribution's tail is from Abramowitz and Stegun, 7.1.26, and is within 1e-7.
TSQ_INLINE Floats gelu(Floats x) {
  const Floats t = 1 / fma(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
  const Floats series =
      polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
  const Floats tail = series * (0.5f * t) * exponential(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

TSQ_INLINE Floats tanh_gelu(Floats x) {
  return x * sigmoid(x * polynomial(x * x, 1.59576912f * 0.044715f, 1.59576912f));
}

// Returns sin(x + kQuarters * pi / 2). Rotary angles are large, so they are reduced in float64.
template <int kQuarters>
TSQ_INLINE Floats sine(Floats x) {
  if (!(max_lane(magnitude_bits(x)) < ((Ints)splat(0x1p22f))[0])) {
    for (int i = 0; i < kLanes; ++i) x[i] = kQuarters ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    return x;
  }
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  const Doubles wide = __builtin_convertvector(x, Doubles);
  const Ints turns = __builtin_convertvector(wide * 0.6366197723675814 + (0x1p23 + 0.5), Ints) -
                     (1 << 23),
             quarters = turns + kQuarters;
  const Floats rest = __builtin_convertvector(
      wide - __builtin_convertvector(turns, Doubles) * 1.5707963267948966, Floats);
  const Floats square = rest * rest;
  const Floats odd = polynomial(square, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f);
  const Floats even = polynomial(square, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f);
  const Floats value = (quarters & 1) != 0 ? even : odd * rest;
  return (quarters & 2) != 0 ? -value : value;
}
