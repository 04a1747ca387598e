// <metal_type_traits>.
namespace metal {

template <class T, T number>
struct integral_constant {
  static constexpr T value = number;
  using value_type = T;
  using type = integral_constant;
  constexpr operator T() const { return number; }
};
template <bool condition>
using bool_constant = integral_constant<bool, condition>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};
template <bool condition, class T = void>
using enable_if_t = typename enable_if<condition, T>::type;

template <bool condition, class T, class F>
struct conditional {
  using type = __type_pack_element<condition, F, T>;
};
template <bool condition, class T, class F>
using conditional_t = typename conditional<condition, T, F>::type;

#define __TRANSFORMATION(name) \
  template <class T>           \
  struct name {                \
    using type = __##name(T);  \
  };                           \
  template <class T>           \
  using name##_t = typename name<T>::type;
__TRANSFORMATION(remove_cv)
__TRANSFORMATION(remove_const)
__TRANSFORMATION(make_signed)
__TRANSFORMATION(make_unsigned)

#define __RELATION(name)                          \
  template <class T, class U>                     \
  struct name : bool_constant<__##name(T, U)> {}; \
  template <class T, class U>                     \
  constexpr bool name##_v = name<T, U>::value;
__RELATION(is_same)
__RELATION(is_convertible)

#define __PROPERTY(name, condition)          \
  template <class T>                         \
  struct name : bool_constant<condition> {}; \
  template <class T>                         \
  constexpr bool name##_v = name<T>::value;
__PROPERTY(is_integral, __is_integral(T))
__PROPERTY(is_unsigned, __is_unsigned(T))
__PROPERTY(is_floating_point, __is_floating_point(T))
__PROPERTY(is_signed, __is_signed(T) || is_floating_point_v<T>)
__PROPERTY(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>)

}  // namespace metal

namespace __msl {

using metal::is_arithmetic_v;
using metal::is_floating_point_v;
using metal::is_integral_v;
using metal::is_same_v;

// A template parameter that removes an overload: `template <class T, when<...> = 0>`.
template <bool condition>
using when = metal::enable_if_t<condition, int>;

// A parameter of this type converts its argument instead of deducing from it.
template <class T>
using same = metal::enable_if_t<true, T>;

}  // namespace __msl
