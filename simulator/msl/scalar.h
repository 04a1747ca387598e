// The scalar types, their limits, and as_type.
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;

// A macro, because the lint's language has a keyword of this name.
#define half _Float16

template <class To, class From>
__INLINE constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of the same size");
  return __builtin_bit_cast(To, value);
}

namespace __msl {

// The float whose upper half is the bfloat nearest to `bits`, ties to even. Works on vectors too.
template <class Bits>
__INLINE constexpr Bits round_to_bfloat(Bits bits) {
  return (bits & 0x7fffffffu) > 0x7f800000u ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u);
}

// A class rather than clang's __bf16, which a float would convert to implicitly.
struct bfloat {
  ushort __bits;

  bfloat() = default;
  template <class T, when<__is_floating_point(T)> = 0>
  __INLINE constexpr explicit bfloat(T value)
      : __bits(round_to_bfloat(as_type<uint>(float(value))) >> 16) {}
  template <class T, when<__is_integral(T)> = 0>
  __INLINE constexpr bfloat(T value) : bfloat(float(value)) {}
  __INLINE constexpr operator float() const { return as_type<float>(uint(__bits) << 16); }
  __INLINE constexpr bfloat operator-() const { return bfloat(-float(*this)); }
};

template <class T>
constexpr bool promotes_to_bfloat = is_same_v<T, bfloat> || is_integral_v<T>;

#define __BFLOAT_OPERATOR(op)                                                           \
  template <class A, class B, when<promotes_to_bfloat<A> && promotes_to_bfloat<B>> = 0> \
  __INLINE constexpr bfloat operator op(A a, B b) {                                     \
    return bfloat(float(bfloat(a)) op float(bfloat(b)));                                \
  }                                                                                     \
  __INLINE bfloat operator op## = (bfloat & a, bfloat b) {                              \
    return a = a op b;                                                                  \
  }
__BFLOAT_OPERATOR(+)
__BFLOAT_OPERATOR(-)
__BFLOAT_OPERATOR(*)
__BFLOAT_OPERATOR(/)

template <class T>
struct integer_limits {
  static constexpr bool is_signed = __is_signed(T);
  static constexpr bool has_infinity = false;
  static constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + is_signed)); }
  static constexpr T min() { return is_signed ? -max() - 1 : 0; }
  static constexpr T lowest() { return min(); }
};

template <class T, class Bits, int fraction_bits>
struct float_limits {
  static constexpr Bits __unit = Bits(1) << fraction_bits;
  static constexpr Bits __infinity = Bits(Bits(-1) / 2 / __unit * __unit);
  static constexpr bool is_signed = true;
  static constexpr bool has_infinity = true;
  static constexpr T max() { return as_type<T>(Bits(__infinity - 1)); }
  static constexpr T min() { return as_type<T>(__unit); }
  static constexpr T lowest() { return -max(); }
  static constexpr T epsilon() { return T(1.0f / __unit); }
  static constexpr T infinity() { return as_type<T>(__infinity); }
  static constexpr T quiet_NaN() { return as_type<T>(Bits(__infinity | __unit / 2)); }
};

}  // namespace __msl

using __msl::bfloat;

namespace metal {

template <>
struct is_floating_point<bfloat> : true_type {};

template <class T>
struct numeric_limits : __msl::integer_limits<T> {};
template <>
struct numeric_limits<float> : __msl::float_limits<float, uint, 23> {};
template <>
struct numeric_limits<half> : __msl::float_limits<half, ushort, 10> {};
template <>
struct numeric_limits<bfloat> : __msl::float_limits<bfloat, ushort, 7> {};

template <class T, size_t length>
struct array {
  T __elements[length];
  constexpr size_t size() const { return length; }
  __INLINE constexpr T& operator[](size_t index) { return __elements[index]; }
  __INLINE constexpr const T& operator[](size_t index) const { return __elements[index]; }
};

}  // namespace metal
