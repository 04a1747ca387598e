// Functions on one element that generated code calls, where Metal's own differ from PyTorch's.

#include <metal_stdlib>

using namespace metal;

#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define INLINE inline __attribute__((always_inline))

// Integer division rounds down, as in Python. A divisor of 0 gives 0.
template <typename T>
INLINE T floor_divide(T a, T b) {
  if (b == 0 || b == -1) {
    return a * b;
  }
  const T quotient = a / b;
  return (a % b != 0 && (a < 0) != (b < 0)) ? quotient - 1 : quotient;
}

template <typename T>
INLINE T floor_remainder(T a, T b) {
  return a - floor_divide(a, b) * b;
}

// Metal's max and min drop a NaN, and PyTorch's keep it.
template <typename T>
INLINE T maximum(T a, T b) {
  return (a > b || a != a) ? a : b;
}

template <typename T>
INLINE T minimum(T a, T b) {
  return (a < b || a != a) ? a : b;
}

INLINE float sigmoid(float x) {
  return 1.0f / (1.0f + precise::exp(-x));
}

// Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7;
// near 0, where that would be a large share of the result, it is the Taylor series.
INLINE float error_function(float x) {
  const float square = x * x;
  const float t = 1.0f / fma(0.3275911f, abs(x), 1.0f);
  float tail = fma(t, 1.061405429f, -1.453152027f);
  tail = fma(t, tail, 1.421413741f);
  tail = fma(t, tail, -0.284496736f);
  tail = fma(t, tail, 0.254829592f);
  const float far = copysign(1.0f - t * tail * precise::exp(-square), x);
  const float series = fma(square, fma(square, fma(square, -1.0f / 42, 0.1f), -1.0f / 3), 1.0f);
  return square < 0.0625f ? 1.1283791671f * x * series : far;
}

INLINE float sum_of_eight(thread const float* x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}
