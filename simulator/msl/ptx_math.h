// The transcendental functions in PTX, which has no C library. The exponentials, which softmax and
// activations spend their time in, use the hardware's. The rest are short series in double.
namespace __msl::math {

constexpr double pi = 3.14159265358979323846;
constexpr double ln2 = 0.69314718055994530942;
constexpr double ln10 = 2.30258509299404568402;

__INLINE float rsqrt(float x) {
  return __nvvm_rsqrt_approx_ftz_f(x);
}
__INLINE float exp2(float x) {
  return __nvvm_ex2_approx_ftz_f(x);
}

// The second factor restores what rounding the exponent to a float lost.
__INLINE float exp(float x) {
  float exponent = x * float(1 / ln2);
  float lost = __builtin_fmaf(exponent, -float(ln2), x) - exponent * float(ln2 - float(ln2));
  return exp2(exponent) * (__builtin_fabsf(x) < 128 ? 1 + lost : 1);
}

inline double wide_exp2(double x) {
  double whole = __builtin_fmin(__builtin_fmax(__builtin_rint(x), -500), 500);
  return exp2(float(x - whole)) * as_type<double>(long(whole + 1023) << 52);
}

// x + sign x^3 / 3 + x^5 / 5 + ...: atanh for a sign of 1, and atan for -1.
inline double odd_series(double x, double sign) {
  double sum = 0;
  for (int power = 15; power > 0; power -= 2) {
    sum = 1.0 / power + sign * x * x * sum;
  }
  return x * sum;
}

inline double wide_log(double x) {
  if (!(x > 0 && x < __builtin_inf())) {
    return x == 0 ? -__builtin_inf() : x > 0 ? x : __builtin_nan("");
  }
  long exponent = (as_type<long>(x * __builtin_sqrt(2.0)) >> 52) - 1023;
  double mantissa = as_type<double>(as_type<long>(x) - (exponent << 52));
  return exponent * ln2 + 2 * odd_series((mantissa - 1) / (mantissa + 1), 1);
}

// sin(pi * turns).
inline double wide_sinpi(double turns) {
  double whole = __builtin_rint(turns);
  double x = (turns - whole) * pi;
  double sum = 1;
  for (int power = 13; power > 1; power -= 2) {
    sum = 1 - x * x * sum * (1.0 / (power * (power - 1)));
  }
  return long(whole) % 2 ? -x * sum : x * sum;
}

inline double wide_atan2(double y, double x) {
  double rise = __builtin_fabs(y);
  double run = __builtin_fabs(x);
  double slope = rise == run ? rise != 0 : rise < run ? rise / run : run / rise;
  double angle = 2 * odd_series(slope / (1 + __builtin_sqrt(1 + slope * slope)), -1);
  angle = rise > run ? pi / 2 - angle : angle;
  return __builtin_copysign(__builtin_signbit(x) ? pi - angle : angle, y);
}

inline double wide_sinh(double x) {
  if (__builtin_fabs(x) < 0.25) {
    return x * (1 + x * x / 6 * (1 + x * x / 20 * (1 + x * x / 42)));
  }
  return (wide_exp2(x / ln2) - wide_exp2(-x / ln2)) / 2;
}

inline float exp10(float x) {
  return wide_exp2(x * (ln10 / ln2));
}
inline float log(float x) {
  return wide_log(x);
}
inline float log2(float x) {
  return wide_log(x) / ln2;
}
inline float log10(float x) {
  return wide_log(x) / ln10;
}
inline float sin(float x) {
  return wide_sinpi(x * (1 / pi));
}
inline float cos(float x) {
  return wide_sinpi(x * (1 / pi) + 0.5);
}
inline float tan(float x) {
  return wide_sinpi(x / pi) / wide_sinpi(x / pi + 0.5);
}
inline float atan2(float y, float x) {
  return wide_atan2(y, x);
}
inline float atan(float x) {
  return wide_atan2(x, 1);
}
inline float asin(float x) {
  return wide_atan2(x, __builtin_sqrt(1 - double(x) * x));
}
inline float acos(float x) {
  return wide_atan2(__builtin_sqrt(1 - double(x) * x), x);
}
inline float sinh(float x) {
  return wide_sinh(x);
}
inline float cosh(float x) {
  return (wide_exp2(x / ln2) + wide_exp2(-x / ln2)) / 2;
}
inline float acosh(float x) {
  return wide_log(x + __builtin_sqrt(double(x) * x - 1));
}

inline float tanh(float x) {
  return __builtin_fabsf(x) > 10 ? __builtin_copysignf(1, x) : sinh(x) / cosh(x);
}

inline float asinh(float x) {
  double size = __builtin_fabsf(x);
  return size < 1e-4 ? x : __builtin_copysign(wide_log(size + __builtin_sqrt(size * size + 1)), x);
}

inline float atanh(float x) {
  return __builtin_fabsf(x) < 1e-4f ? x : wide_log((1.0 + x) / (1.0 - x)) / 2;
}

inline float pow(float x, float y) {
  if (y == 0 || x == 1 || (x == -1 && __builtin_isinf(y))) {
    return 1;
  }
  bool whole = __builtin_truncf(y) == y;
  bool odd = whole && __builtin_truncf(y / 2) != y / 2;
  if (x < 0 && !whole && !__builtin_isinf(x)) {
    return __builtin_nanf("");
  }
  float size = wide_exp2(y * wide_log(__builtin_fabsf(x)) / ln2);
  return odd ? __builtin_copysignf(size, x) : size;
}

// Long division, 24 bits of the quotient at a time, so that every step is exact in double.
inline float fmod(float x, float y) {
  double rest = __builtin_fabsf(x);
  double divisor = __builtin_fabsf(y);
  if (!(divisor > 0) || !__builtin_isfinite(x)) {
    return __builtin_nanf("");
  }
  while (rest >= divisor) {
    double step = divisor;
    while (rest > step * 0x1p24) {
      step *= 0x1p24;
    }
    rest -= __builtin_trunc(rest / step) * step;
  }
  return __builtin_copysign(rest, x);
}

}  // namespace __msl::math
