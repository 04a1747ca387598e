// vec<T, N> and packed_vec<T, N>: classes round clang's vectors, which lack Metal's constructors.
namespace __msl {

template <class T, int N>
using native = T __attribute__((ext_vector_type(N)));

// How a component lies in memory, and what arithmetic on it is done in.
template <class T>
using stored = metal::conditional_t<is_same_v<T, bool>, uchar,
                                    metal::conditional_t<is_same_v<T, bfloat>, ushort, T>>;
template <class T>
using computed = metal::conditional_t<is_same_v<T, bfloat>, float, stored<T>>;

// x86-64 passes a small struct in integer registers, and the shifts that pack a vector into them
// survive inlining. A struct with a misaligned member is passed in memory, which leaves no trace.
struct __attribute__((packed)) misaligned {
  char first;
  short second;
};
template <class T>
using in_memory = metal::conditional_t<sizeof(T) >= 2, misaligned, T>;

// clang-format off
// `Whole` gives a vector its size and alignment; a packed one has none of its own.
template <class T, int N, class Whole>
struct components {
  static_assert(N == 2, "a vector has 2, 3 or 4 components");
  union {
    struct { T x, y; };
    struct { T r, g; };
    T __elements[2];
    Whole __whole;
    in_memory<T> __unused;
  };
  components() = default;
  __INLINE constexpr components(T x, T y, T, T) : x(x), y(y) {}
};
template <class T, class Whole>
struct components<T, 3, Whole> {
  union {
    struct { T x, y, z; };
    struct { T r, g, b; };
    T __elements[3];
    Whole __whole;
    in_memory<T> __unused;
  };
  components() = default;
  __INLINE constexpr components(T x, T y, T z, T) : x(x), y(y), z(z) {}
};
template <class T, class Whole>
struct components<T, 4, Whole> {
  union {
    struct { T x, y, z, w; };
    struct { T r, g, b, a; };
    T __elements[4];
    Whole __whole;
    in_memory<T> __unused;
  };
  components() = default;
  __INLINE constexpr components(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
};
// clang-format on

template <class T, int N>
struct vec;
template <class Vector>
struct packed;
template <class T, int N>
struct fusable;

template <class T>
struct shape {
  using component = T;
  static constexpr int width = 1;
};
template <class T, int N>
struct shape<vec<T, N>> {
  using component = T;
  static constexpr int width = N;
};
template <class Vector>
struct shape<packed<Vector>> : shape<Vector> {};
template <class T, int N>
struct shape<fusable<T, N>> : shape<vec<T, N>> {};
template <class T>
using component_of = typename shape<T>::component;
template <class T>
constexpr int width_of = shape<T>::width;

// Component `index` of a constructor's arguments laid end to end.
template <class T, int index, class First, class... Rest>
__INLINE constexpr T pick(First first, Rest... rest) {
  if constexpr (index >= width_of<First> && sizeof...(Rest) == 0) {
    return T();
  } else if constexpr (index >= width_of<First>) {
    return pick<T, index - width_of<First>>(rest...);
  } else if constexpr (width_of<First> == 1) {
    return first;
  } else {
    static_assert(is_same_v<component_of<First>, T>, "convert this vector explicitly");
    return first[index];
  }
}

// Whether a scalar converts to a vector of T without a cast.
template <class Scalar, class T>
constexpr bool splats = is_arithmetic_v<Scalar> && __is_convertible(Scalar, T) &&
                        !(is_floating_point_v<Scalar> && is_integral_v<T>);

#define __FOR_ALL_BUT_PRODUCTS(apply) \
  apply(+) apply(-) apply(/) apply(%) apply(&) apply(|) apply(^) apply(<<) apply(>>)
#define __FOR_ARITHMETIC(apply) apply(*) __FOR_ALL_BUT_PRODUCTS(apply)
#define __FOR_COMPARISONS(apply) \
  apply(==) apply(!=) apply(<) apply(<=) apply(>) apply(>=) apply(&&) apply(||)

// What `v.xy` is rewritten to when it is assigned.
template <class T, int... indices>
struct swizzle_target {
  using Value = vec<T, sizeof...(indices)>;
  T* elements;

  __INLINE void operator=(Value value) {
    int next = 0;
    ((elements[indices] = value[next++]), ...);
  }
#define __UPDATE(op)                              \
  __INLINE void operator op## = (Value value) {   \
    *this = Value(elements[indices]...) op value; \
  }
  __FOR_ARITHMETIC(__UPDATE)
};

template <class T, int N, class Whole>
struct indexable : components<T, N, Whole> {
  using components<T, N, Whole>::components;

  __INLINE constexpr T& operator[](size_t index) { return this->__elements[index]; }
  __INLINE constexpr const T& operator[](size_t index) const { return this->__elements[index]; }

  template <int... indices>
  __INLINE vec<T, sizeof...(indices)> __swizzle() const {
    static_assert(((indices < N) && ...), "the vector has no such component");
    return {this->__elements[indices]...};
  }
  template <int... indices>
  __INLINE swizzle_target<T, indices...> __swizzle_target() {
    static_assert(((indices < N) && ...), "the vector has no such component");
    return {this->__elements};
  }
};

template <class T, int N>
struct vec : indexable<T, N, native<stored<T>, N>> {
  using __Base = indexable<T, N, native<stored<T>, N>>;
  using __Native = native<computed<T>, N>;

  vec() = default;
  template <class Scalar, when<splats<Scalar, T>> = 0>
  __INLINE constexpr vec(Scalar value) : __Base(T(value), T(value), T(value), T(value)) {}
  template <class Scalar, when<is_arithmetic_v<Scalar> && !splats<Scalar, T>> = 0>
  __INLINE constexpr explicit vec(Scalar value) : vec(T(value)) {}
  template <class... Parts, when<(sizeof...(Parts) > 1 && (width_of<Parts> + ... + 0) == N)> = 0>
  __INLINE constexpr vec(Parts... parts)
      : __Base(pick<T, 0>(parts...), pick<T, 1>(parts...), pick<T, 2>(parts...),
               pick<T, 3>(parts...)) {}
  template <class U>
  __INLINE explicit vec(vec<U, N> other) : vec(__from(other.__native())) {}
  template <class U, when<!is_same_v<U, T>> = 0>
  __INLINE explicit vec(packed<vec<U, N>> other) : vec(vec<U, N>(other)) {}

  __INLINE __Native __native() const {
    if constexpr (is_same_v<T, bfloat>) {
      return as_type<__Native>(__builtin_convertvector(this->__whole, native<uint, N>) << 16);
    } else {
      return this->__whole;
    }
  }

  template <class Native>
  __INLINE static vec __from(Native value) {
    using Whole = native<stored<T>, N>;
    vec result;
    if constexpr (is_same_v<T, bool>) {
      result.__whole = __builtin_convertvector(-(value != Native()), Whole);
    } else if constexpr (is_same_v<T, bfloat>) {
      auto bits = as_type<native<uint, N>>(__builtin_convertvector(value, __Native));
      result.__whole = __builtin_convertvector(round_to_bfloat(bits) >> 16, Whole);
    } else {
      result.__whole = __builtin_convertvector(value, Whole);
    }
    return result;
  }

  // Friends are not templates, so a scalar or a packed vector converts on either side.
#define __ARITHMETIC(op)                                 \
  __INLINE friend vec operator op(vec a, vec b) {        \
    return __from(a.__native() op b.__native());         \
  }                                                      \
  __INLINE friend vec operator op## = (vec & a, vec b) { \
    return a = a op b;                                   \
  }
#define __COMPARISON(op)                                       \
  __INLINE friend vec<bool, N> operator op(vec a, vec b) {     \
    return vec<bool, N>::__from(a.__native() op b.__native()); \
  }
  __FOR_ALL_BUT_PRODUCTS(__ARITHMETIC)
  __INLINE friend auto operator*(vec a, vec b) {
    const vec rounded = __from(a.__native() * b.__native());
    if constexpr (is_same_v<T, float> || is_same_v<T, half>) {
      return fusable<T, N>{rounded, a, b};
    } else {
      return rounded;
    }
  }
  __INLINE friend vec operator*=(vec& a, vec b) { return a = a * b; }
  __FOR_COMPARISONS(__COMPARISON)
  __INLINE friend vec operator+(vec a) { return a; }
  __INLINE friend vec operator-(vec a) { return __from(-a.__native()); }
  __INLINE friend vec operator~(vec a) { return __from(~a.__native()); }
  __INLINE friend vec<bool, N> operator!(vec a) { return a == vec(); }
};

// Apple's compiler fuses a product with a sum in the same expression, which is to say while the
// product is a temporary. Of two products it takes the first.
template <class T, int N>
struct fusable : vec<T, N> {
  using __Vector = vec<T, N>;
  __Vector __a, __b;

#define __FUSED(op)                                                       \
  __INLINE friend __Vector operator op(fusable&& p, __Vector c) {         \
    return __Vector::__from(p.__a.__whole * p.__b.__whole op c.__whole);  \
  }                                                                       \
  __INLINE friend __Vector operator op(__Vector c, fusable&& p) {         \
    return __Vector::__from(c.__whole op p.__a.__whole * p.__b.__whole);  \
  }                                                                       \
  __INLINE friend __Vector operator op(fusable&& p, fusable&& q) {        \
    return static_cast<fusable&&>(p) op __Vector(q);                      \
  }                                                                       \
  __INLINE friend __Vector operator op## = (__Vector & c, fusable && p) { \
    return c = c op static_cast<fusable&&>(p);                            \
  }
  __FUSED(+)
  __FUSED(-)
};

template <class T, int N>
struct packed<vec<T, N>> : indexable<T, N, T> {
  using __Base = indexable<T, N, T>;

  packed() = default;
  __INLINE packed(vec<T, N> v) : __Base(v[0], v[1], v[2 % N], v[3 % N]) {}
  template <class... Parts, when<__is_constructible(vec<T, N>, Parts...)> = 0>
  __INLINE explicit(sizeof...(Parts) == 1) packed(Parts... parts) : packed(vec<T, N>(parts...)) {}
  __INLINE operator vec<T, N>() const {
    vec<T, N> result;
    for (int index = 0; index < N; ++index) {
      result[index] = this->__elements[index];
    }
    return result;
  }
};

// Applies a scalar function to each component.
template <int N, class Function, class... Vectors>
__INLINE auto map(Function function, Vectors... vectors) {
  vec<decltype(function(vectors[0]...)), N> result;
#pragma unroll
  for (int index = 0; index < N; ++index) {
    result[index] = function(vectors[index]...);
  }
  return result;
}

}  // namespace __msl

template <class To, class T, int N>
__INLINE To as_type(__msl::fusable<T, N> value) {
  return as_type<To>(__msl::vec<T, N>(value));
}

namespace metal {
template <class T, int N>
using vec = __msl::vec<T, N>;
template <class T, int N>
using packed_vec = __msl::packed<vec<T, N>>;
}  // namespace metal

#define __VECTOR_NAME(T, N)      \
  using T##N = metal::vec<T, N>; \
  using packed_##T##N = metal::packed_vec<T, N>;
#define __FOR_SCALARS(apply, N)                                                                \
  apply(bool, N) apply(char, N) apply(uchar, N) apply(short, N) apply(ushort, N) apply(int, N) \
      apply(uint, N) apply(long, N) apply(ulong, N) apply(half, N) apply(bfloat, N)            \
          apply(float, N)
__FOR_SCALARS(__VECTOR_NAME, 2)
__FOR_SCALARS(__VECTOR_NAME, 3)
__FOR_SCALARS(__VECTOR_NAME, 4)
