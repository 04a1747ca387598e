// A thread's place in the grid, and how an entry point's arguments are made.
namespace __msl {

constexpr uint simd_width = 32;

// A SIMD group holds an 8x8 matrix two elements to a lane. Fragment f is row f / 4, columns
// 2 * (f % 4) and the next: NVIDIA's order. Source that calls thread_elements() assumes Apple's
// order, in which three bits of the lane number have moved.
__INLINE constexpr uint fragment_of_lane(uint lane) {
  return __USES_THREAD_ELEMENTS ? (lane & ~14u) | (lane & 8) >> 2 | (lane & 6) << 1 : lane;
}
__INLINE constexpr uint lane_of_fragment(uint fragment) {
  return __USES_THREAD_ELEMENTS ? (fragment & ~14u) | (fragment & 2) << 2 | (fragment & 12) >> 1
                                : fragment;
}

// One function for each attribute that a kernel's argument may carry.
struct position {
  uint3 group, groups, threads;
  uint index;

  __INLINE uint3 threadgroup_position_in_grid() const { return group; }
  __INLINE uint3 threadgroups_per_grid() const { return groups; }
  __INLINE uint3 threads_per_threadgroup() const { return threads; }
  __INLINE uint3 threads_per_grid() const { return groups * threads; }
  __INLINE uint thread_index_in_threadgroup() const { return index; }
  __INLINE uint thread_index_in_simdgroup() const { return index % simd_width; }
  __INLINE uint simdgroup_index_in_threadgroup() const { return index / simd_width; }
  __INLINE uint threads_per_simdgroup() const { return simd_width; }
  __INLINE uint simdgroups_per_threadgroup() const {
    return (threads.x * threads.y * threads.z + simd_width - 1) / simd_width;
  }
  __INLINE uint3 thread_position_in_threadgroup() const {
    if (threads.y * threads.z == 1) {
      return {index, 0, 0};
    }
    return {index % threads.x, index / threads.x % threads.y, index / threads.x / threads.y};
  }
  __INLINE uint3 thread_position_in_grid() const {
    return group * threads + thread_position_in_threadgroup();
  }
};

#if !defined(__OPENCL_CPP_VERSION__)

// The host reads these numbers back from the symbol's name, alike in an ELF file and in PTX.
template <int... numbers>
__attribute__((used)) char reflect_argument;
template <int... numbers>
__attribute__((used)) char reflect_threadgroup;
template <int... numbers>
__attribute__((used)) char reflect_thread_limit;

template <int index, class... Parameters>
__type_pack_element<index, Parameters...> parameter(void (*kernel)(Parameters...));

template <class Parameter, int slot, bool used>
__INLINE Parameter buffer_argument(void* address) {
  using Element = __remove_pointer(__remove_reference_t(Parameter));
  using Sized = metal::conditional_t<__is_void(Element), char, Element>;
  (void)reflect_argument<slot, used, !__is_const(Element), alignof(Sized), sizeof(Sized)>;
  if constexpr (__is_pointer(Parameter)) {
    return static_cast<Element*>(address);
  } else {
    return *static_cast<Element*>(address);
  }
}

template <class Parameter, class Value>
__INLINE Parameter position_argument(Value value) {
  using Component = component_of<Parameter>;
  static_assert(is_same_v<Component, uint> || is_same_v<Component, ushort>,
                "a position or an index is made of uint or ushort");
  static_assert(width_of<Parameter> <= width_of<Value>, "too many components for this attribute");
  if constexpr (width_of<Parameter> == width_of<Value>) {
    return Parameter(value);
  } else if constexpr (width_of<Parameter> == 2) {
    return {value.x, value.y};
  } else {
    return value.x;
  }
}

#endif

}  // namespace __msl
