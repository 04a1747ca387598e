// The transcendental functions, from the C library.
namespace __msl::math {

#define __FROM_LIBM(name)          \
  __INLINE float name(float x) {   \
    return __builtin_##name##f(x); \
  }
// clang-format off
__FROM_LIBM(exp) __FROM_LIBM(exp2) __FROM_LIBM(exp10)
__FROM_LIBM(log) __FROM_LIBM(log2) __FROM_LIBM(log10)
__FROM_LIBM(sin) __FROM_LIBM(cos) __FROM_LIBM(tan)
__FROM_LIBM(asin) __FROM_LIBM(acos) __FROM_LIBM(atan)
__FROM_LIBM(sinh) __FROM_LIBM(cosh) __FROM_LIBM(tanh)
__FROM_LIBM(asinh) __FROM_LIBM(acosh) __FROM_LIBM(atanh)
__INLINE float pow(float x, float y) { return __builtin_powf(x, y); }
__INLINE float atan2(float y, float x) { return __builtin_atan2f(y, x); }
__INLINE float fmod(float x, float y) { return __builtin_fmodf(x, y); }
__INLINE float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
// clang-format on

}  // namespace __msl::math
