// <metal_simdgroup> and the barriers. Each takes its caller's line, by which the CPU executor
// tells whether all threads wait at the same place.
#define __CALLER int line = __builtin_LINE()

namespace __msl {

template <class T, class Component = component_of<T>>
constexpr bool simd_operand =
    (__is_arithmetic(Component) && !is_same_v<Component, bool> && sizeof(Component) <= 4);

// fmin and fmax ignore a NaN, which makes it their identity.
template <class T>
constexpr T nan_or(T integer) {
  if constexpr (is_integral_v<T>) {
    return integer;
  } else {
    return metal::numeric_limits<T>::quiet_NaN();
  }
}

#define __OPERATION(name, identity_value, result) \
  struct name {                                   \
    template <class T>                            \
    static constexpr T identity() {               \
      return identity_value;                      \
    }                                             \
    template <class T>                            \
    __INLINE T operator()(T a, T b) const {       \
      return result;                              \
    }                                             \
  };
__OPERATION(sum, 0, a + b)
__OPERATION(product, 1, (a * b))
__OPERATION(minimum, nan_or(metal::numeric_limits<T>::max()), metal::min(a, b))
__OPERATION(maximum, nan_or(metal::numeric_limits<T>::lowest()), metal::max(a, b))
__OPERATION(bit_and, ~0, (a & b))
__OPERATION(bit_or, 0, a | b)
__OPERATION(bit_xor, 0, a ^ b)

}  // namespace __msl

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };

constexpr mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

// A barrier that orders no memory is left out, so a kernel that relies on one reads stale data.
__INLINE void threadgroup_barrier(mem_flags flags, __CALLER) {
  if (flags != mem_flags::mem_none) {
    __msl::wait_for_threadgroup(line);
  }
}
__INLINE void simdgroup_barrier(mem_flags flags, __CALLER) {
  if (flags != mem_flags::mem_none) {
    __msl::wait_for_simdgroup(line);
  }
}

#define __FOLD(name, operation, end)                          \
  template <class T, __msl::when<__msl::simd_operand<T>> = 0> \
  __INLINE T name(T value, __CALLER) {                        \
    return __msl::fold<__msl::operation>(value, end, line);   \
  }
__FOLD(simd_sum, sum, __msl::simd_width)
__FOLD(simd_product, product, __msl::simd_width)
__FOLD(simd_min, minimum, __msl::simd_width)
__FOLD(simd_max, maximum, __msl::simd_width)
__FOLD(simd_and, bit_and, __msl::simd_width)
__FOLD(simd_or, bit_or, __msl::simd_width)
__FOLD(simd_xor, bit_xor, __msl::simd_width)
__FOLD(simd_prefix_exclusive_sum, sum, __msl::simd_lane())
__FOLD(simd_prefix_inclusive_sum, sum, __msl::simd_lane() + 1)
__FOLD(simd_prefix_exclusive_product, product, __msl::simd_lane())
__FOLD(simd_prefix_inclusive_product, product, __msl::simd_lane() + 1)

#define __SHUFFLE(name, source)                               \
  template <class T, __msl::when<__msl::simd_operand<T>> = 0> \
  __INLINE T name(T value, ushort operand, __CALLER) {        \
    uint lane = __msl::simd_lane();                           \
    return __msl::shuffle(value, source, line);               \
  }
__SHUFFLE(simd_shuffle, operand)
__SHUFFLE(simd_broadcast, operand)
__SHUFFLE(simd_shuffle_xor, lane ^ operand)
__SHUFFLE(simd_shuffle_up, lane >= operand ? lane - operand : lane)
__SHUFFLE(simd_shuffle_down, lane + operand < __msl::simd_width ? lane + operand : lane)
__SHUFFLE(simd_shuffle_rotate_up, (lane - operand) % __msl::simd_width)
__SHUFFLE(simd_shuffle_rotate_down, (lane + operand) % __msl::simd_width)

template <class T, __msl::when<__msl::simd_operand<T>> = 0>
__INLINE T simd_shuffle_and_fill_up(T value, T filling, ushort delta, __CALLER) {
  bool wraps = __msl::simd_lane() + delta >= __msl::simd_width;
  return simd_shuffle_rotate_up(wraps ? filling : value, delta, line);
}
template <class T, __msl::when<__msl::simd_operand<T>> = 0>
__INLINE T simd_broadcast_first(T value, __CALLER) {
  return simd_broadcast(value, simd_min(__msl::simd_lane(), line), line);
}
template <class T, __msl::when<__msl::simd_operand<T>> = 0>
__INLINE T quad_sum(T value, __CALLER) {
  value += simd_shuffle_xor(value, 1, line);
  return value + simd_shuffle_xor(value, 2, line);
}
__INLINE bool simd_is_first(__CALLER) {
  return simd_min(__msl::simd_lane(), line) == __msl::simd_lane();
}
__INLINE bool simd_any(bool value, __CALLER) {
  return simd_or(uint(value), line);
}
__INLINE bool simd_all(bool value, __CALLER) {
  return simd_and(uint(value), line);
}

}  // namespace metal
