// <metal_math>, <metal_common>, <metal_integer>, <metal_relational> and <metal_geometric>.
//
// Scalars are overloads rather than templates, as Apple's are, so that `max(x, 0)` on a float is
// ambiguous here too. There are none for bfloat: it converts to float.

// Lifts the scalar overloads declared so far to vectors.
#define __LIFT(name, ...) \
  return __msl::map<N>([](auto... scalars) { return name(scalars...); }, __VA_ARGS__);
#define __VECTOR metal::vec<T, N>
#define __LIFT1(name)              \
  template <class T, int N>        \
  __INLINE auto name(__VECTOR x) { \
    __LIFT(name, x)                \
  }
#define __LIFT2(name)                                                      \
  template <class T, int N>                                                \
  __INLINE auto name(__VECTOR x, __msl::same<__VECTOR> y) {                \
    __LIFT(name, x, y)                                                     \
  }                                                                        \
  template <class S, class T, int N, __msl::when<__msl::splats<S, T>> = 0> \
  __INLINE auto name(S x, __VECTOR y) {                                    \
    __LIFT(name, __VECTOR(x), y)                                           \
  }
#define __LIFT3(name)                                                                \
  template <class T, int N>                                                          \
  __INLINE auto name(__VECTOR x, __msl::same<__VECTOR> y, __msl::same<__VECTOR> z) { \
    __LIFT(name, x, y, z)                                                            \
  }

// Defines a function of x (y, z) for float, for half by way of float, and for their vectors.
#define __FLOAT1(name, ...)      \
  __INLINE float name(float x) { \
    return __VA_ARGS__;          \
  }                              \
  __INLINE half name(half x) {   \
    return name(float(x));       \
  }                              \
  __LIFT1(name)
#define __FLOAT2(name, ...)               \
  __INLINE float name(float x, float y) { \
    return __VA_ARGS__;                   \
  }                                       \
  __INLINE half name(half x, half y) {    \
    return name(float(x), float(y));      \
  }                                       \
  __LIFT2(name)
#define __FLOAT3(name, ...)                        \
  __INLINE float name(float x, float y, float z) { \
    return __VA_ARGS__;                            \
  }                                                \
  __INLINE half name(half x, half y, half z) {     \
    return name(float(x), float(y), float(z));     \
  }                                                \
  __LIFT3(name)
#define __PREDICATE(name)              \
  __INLINE bool name(float x) {        \
    return __builtin_##name(x);        \
  }                                    \
  __INLINE bool name(half x) {         \
    return __builtin_##name(float(x)); \
  }                                    \
  __LIFT1(name)

// clang-format off
#define __INTEGER_FUNCTIONS(T)                                                                \
  __INLINE constexpr T min(T x, T y) { return y < x ? y : x; }                                \
  __INLINE constexpr T max(T x, T y) { return x < y ? y : x; }                                \
  __INLINE constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }           \
  __INLINE constexpr T abs(T x) { return x < 0 ? T(0ul - x) : x; }                            \
  __INLINE T popcount(T x) { return __builtin_popcountg(make_unsigned_t<T>(x)); }             \
  __INLINE T clz(T x) { return __builtin_clzg(make_unsigned_t<T>(x), int(8 * sizeof(T))); }   \
  __INLINE T ctz(T x) { return __builtin_ctzg(make_unsigned_t<T>(x), int(8 * sizeof(T))); }   \
  __INLINE T extract_bits(T x, uint offset, uint bits) {                                      \
    return bits == 0 ? 0 : T(ulong(x) << (8 * sizeof(T) - offset - bits)) >> (8 * sizeof(T) - bits); \
  }

// The functions that `metal`, `metal::precise` and `metal::fast` all have. The fast tanh is a
// quotient of exponentials, which overflows to NaN as it does on Apple's GPUs.
#define __MATH_FUNCTIONS(is_fast)                                                             \
  __FLOAT1(exp, __msl::exp(x)) __FLOAT1(exp2, __msl::exp2(x)) __FLOAT1(exp10, __msl::exp10(x)) \
  __FLOAT1(log, __msl::log(x)) __FLOAT1(log2, __msl::log2(x)) __FLOAT1(log10, __msl::log10(x)) \
  __FLOAT1(sin, __msl::sin(x)) __FLOAT1(cos, __msl::cos(x)) __FLOAT1(tan, __msl::tan(x))      \
  __FLOAT1(asin, __msl::asin(x)) __FLOAT1(acos, __msl::acos(x)) __FLOAT1(atan, __msl::atan(x)) \
  __FLOAT1(sinh, __msl::sinh(x)) __FLOAT1(cosh, __msl::cosh(x))                               \
  __FLOAT1(tanh, is_fast ? (exp(2 * x) - 1) / (exp(2 * x) + 1) : __msl::tanh(x))              \
  __FLOAT1(asinh, __msl::asinh(x)) __FLOAT1(acosh, __msl::acosh(x))                           \
  __FLOAT1(atanh, __msl::atanh(x)) __FLOAT2(atan2, __msl::atan2(x, y))                        \
  __FLOAT1(sqrt, __builtin_sqrtf(x)) __FLOAT1(rsqrt, __msl::rsqrt(x))                         \
  __FLOAT2(pow, __msl::pow(x, y)) __FLOAT2(powr, exp2(y * log2(x)))                           \
  __FLOAT2(divide, x / y) __FLOAT2(fmod, __msl::fmod(x, y))                                   \
  __FLOAT1(floor, __builtin_floorf(x)) __FLOAT1(ceil, __builtin_ceilf(x))                     \
  __FLOAT1(trunc, __builtin_truncf(x)) __FLOAT1(rint, __builtin_rintf(x))                     \
  __FLOAT1(round, __builtin_roundf(x))                                                        \
  __FLOAT1(fabs, __builtin_fabsf(x)) __FLOAT1(abs, __builtin_fabsf(x))                        \
  __FLOAT2(copysign, __builtin_copysignf(x, y)) __FLOAT3(fma, __builtin_fmaf(x, y, z))        \
  __FLOAT2(fmin, __builtin_fminf(x, y)) __FLOAT2(min, __builtin_fminf(x, y))                  \
  __FLOAT2(fmax, __builtin_fmaxf(x, y)) __FLOAT2(max, __builtin_fmaxf(x, y))                  \
  __FLOAT3(clamp, fmin(fmax(x, y), z)) __FLOAT1(saturate, clamp(x, 0.0f, 1.0f))               \
  __FLOAT1(fract, fmin(x - floor(x), 0x1.fffffep-1f))

namespace metal {

namespace precise { __MATH_FUNCTIONS(false) }
namespace fast { __MATH_FUNCTIONS(true) }

__INTEGER_FUNCTIONS(char) __INTEGER_FUNCTIONS(uchar)
__INTEGER_FUNCTIONS(short) __INTEGER_FUNCTIONS(ushort)
__INTEGER_FUNCTIONS(int) __INTEGER_FUNCTIONS(uint)
__INTEGER_FUNCTIONS(long) __INTEGER_FUNCTIONS(ulong)
__INLINE int mulhi(int x, int y) { return long(x) * y >> 32; }
__INLINE uint mulhi(uint x, uint y) { return ulong(x) * y >> 32; }
__LIFT1(popcount) __LIFT1(clz) __LIFT1(ctz) __LIFT2(mulhi)

__MATH_FUNCTIONS(__USES_FAST_MATH)
__FLOAT1(sign, x > 0 ? 1.0f : x < 0 ? -1.0f : x == 0 ? x : 0.0f)
__FLOAT2(step, y < x ? 0.0f : 1.0f)
__FLOAT3(mix, x + (y - x) * z)
__PREDICATE(isnan) __PREDICATE(isinf) __PREDICATE(isfinite) __PREDICATE(signbit)
    // clang-format on

    template <class T, __msl::when<is_arithmetic_v<T>> = 0>
    __INLINE T select(T otherwise, T chosen, bool condition) {
  return condition ? chosen : otherwise;
}
template <class T, int N>
__INLINE vec<T, N> select(vec<T, N> otherwise, vec<T, N> chosen,
                          __msl::same<vec<bool, N>> condition){
    __LIFT(select, otherwise, chosen, condition)}

__INLINE bool any(bool x) {
  return x;
}
__INLINE bool all(bool x) {
  return x;
}
template <int N>
__INLINE bool any(vec<bool, N> x) {
  return __builtin_reduce_or(x.__native());
}
template <int N>
__INLINE bool all(vec<bool, N> x) {
  return __builtin_reduce_and(x.__native());
}

template <class T, int N, __msl::when<__is_floating_point(T)> = 0>
__INLINE T dot(vec<T, N> x, __msl::same<vec<T, N>> y) {
  T sum = x[0] * y[0];
#pragma unroll
  for (int index = 1; index < N; ++index) {
    sum += x[index] * y[index];
  }
  return sum;
}

}  // namespace metal
