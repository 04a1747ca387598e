// <metal_simdgroup_matrix>.
namespace __msl {

#if !defined(__NVPTX__) && !__USES_THREAD_ELEMENTS

// On the CPU lane 0 holds the whole matrix and the other lanes do nothing, so that no operation
// needs a switch between fibers. The operations stay out of line: unrolled at every call, they
// take seconds to compile.
#define __MATRIX_OPERATION __attribute__((noinline))

template <class T>
struct matrix_storage {
  T __held[64];
};
constexpr int held_elements = 64;
__INLINE bool holds_elements() {
  return simd_lane() == 0;
}
__INLINE uint first_element() {
  return 0;
}

template <class A, class B>
__INLINE void accumulate_product(float* sums, const A* a, const B* b, int) {
  using Row = native<float, 8>;
  float left[64];
  Row right[8];
  for (int index = 0; index < 64; ++index) {
    left[index] = a[index];
    reinterpret_cast<float*>(right)[index] = b[index];
  }
  for (int row = 0; row < 8; ++row) {
    Row& sum = reinterpret_cast<Row*>(sums)[row];
    for (int k = 0; k < 8; ++k) {
      sum += left[row * 8 + k] * right[k];
    }
  }
}

#else

#define __MATRIX_OPERATION __INLINE

template <class T>
struct matrix_storage {
  union {
    T __held[2];
    vec<T, 2> __pair;
  };
  __INLINE vec<T, 2>& thread_elements() { return __pair; }
  __INLINE const vec<T, 2>& thread_elements() const { return __pair; }
};
constexpr int held_elements = 2;
__INLINE bool holds_elements() {
  return true;
}
__INLINE uint first_element() {
  return 2 * fragment_of_lane(simd_lane());
}

#if !defined(__NVPTX__) && !defined(__OPENCL_CPP_VERSION__)
struct product_share {
  float left[2], right[2], sums[2];
};

inline void combine_product(void* const* lanes) {
  float left[64], right[64];
  for (uint index = 0; index < 64; ++index) {
    auto share = static_cast<const product_share*>(lanes[lane_of_fragment(index / 2)]);
    left[index] = share ? share->left[index % 2] : __builtin_nanf("");
    right[index] = share ? share->right[index % 2] : __builtin_nanf("");
  }
#pragma nounroll
  for (uint index = 0; index < 64; ++index) {
    auto share = static_cast<product_share*>(lanes[lane_of_fragment(index / 2)]);
    for (uint k = 0; share && k < 8; ++k) {
      share->sums[index % 2] += left[index / 8 * 8 + k] * right[k * 8 + index % 8];
    }
  }
}

template <class A, class B>
__INLINE void accumulate_product(float* sums, const A* a, const B* b, int line) {
  product_share share{{float(a[0]), float(a[1])}, {float(b[0]), float(b[1])}, {sums[0], sums[1]}};
  anodize_fiber_collective(&share, combine_product, line);
  sums[0] = share.sums[0];
  sums[1] = share.sums[1];
}
#endif

#endif

// Calls visit(index, row, column) for each element that this thread holds.
template <class Visit>
__INLINE void for_held_elements(Visit visit) {
  constexpr int columns = held_elements < 8 ? held_elements : 8;
  if (holds_elements()) {
    for (int row = 0; row < held_elements / columns; ++row) {
      for (int column = 0; column < columns; ++column) {
        visit(row * 8 + column, first_element() / 8 + row, first_element() % 8 + column);
      }
    }
  }
}

// Copies between the elements that this thread holds and an 8x8 block of memory.
template <bool load, bool transpose, class Held, class Memory>
__MATRIX_OPERATION void transfer(Held* __restrict held, Memory* __restrict block, ulong stride) {
  for_held_elements([&](int index, uint row, uint column) {
    Memory& element = block[transpose ? column * stride + row : row * stride + column];
    if constexpr (load) {
      held[index] = element;
    } else {
      element = held[index];
    }
  });
}

template <bool load, class Held, class Memory>
__INLINE void transfer(Held* held, Memory* memory, ulong stride, ulong2 origin, bool transpose) {
  Memory* block = memory + origin.y * stride + origin.x;
  if (holds_elements()) {
    transpose ? transfer<load, true>(held, block, stride)
              : transfer<load, false>(held, block, stride);
  }
}

template <class R, class A, class B, class C>
__MATRIX_OPERATION void multiply_add(R* result, const A* a, const B* b, const C* c, int line) {
  alignas(32) float sums[held_elements];
  for (int index = 0; index < held_elements; ++index) {
    sums[index] = c[index];
  }
  accumulate_product(sums, a, b, line);
  for (int index = 0; index < held_elements; ++index) {
    result[index] = R(sums[index]);
  }
}

}  // namespace __msl

namespace metal {

template <class T, int columns, int rows = columns>
struct simdgroup_matrix : __msl::matrix_storage<T> {
  static_assert(is_floating_point_v<T> && columns == 8 && rows == 8,
                "a simdgroup_matrix is 8x8, of half, bfloat or float");

  simdgroup_matrix() = default;
  // A multiple of the identity, not a filled matrix.
  __INLINE explicit simdgroup_matrix(T diagonal) {
    __msl::for_held_elements([&](int index, uint row, uint column) {
      this->__held[index] = row == column ? diagonal : T(0);
    });
  }
};
using simdgroup_half8x8 = simdgroup_matrix<half, 8, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8, 8>;
using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;

template <class T, int columns, int rows = columns, class Value>
__INLINE simdgroup_matrix<T, columns, rows> make_filled_simdgroup_matrix(Value value) {
  simdgroup_matrix<T, columns, rows> matrix;
  __msl::for_held_elements([&](int index, uint, uint) { matrix.__held[index] = T(value); });
  return matrix;
}

#define __LOAD_AND_STORE(space)                                                                \
  template <class T>                                                                           \
  __INLINE void simdgroup_load(simdgroup_matrix<T, 8, 8>& matrix, const space T* source,       \
                               ulong stride = 8, ulong2 origin = 0, bool transpose = false) {  \
    __msl::transfer<true>(matrix.__held, source, stride, origin, transpose);                   \
  }                                                                                            \
  template <class T>                                                                           \
  __INLINE void simdgroup_store(const simdgroup_matrix<T, 8, 8>& matrix, space T* target,      \
                                ulong stride = 8, ulong2 origin = 0, bool transpose = false) { \
    __msl::transfer<false>(matrix.__held, target, stride, origin, transpose);                  \
  }
__LOAD_AND_STORE(__DEVICE)
#if defined(__OPENCL_CPP_VERSION__)
__LOAD_AND_STORE(__THREADGROUP)
#endif

template <class R, class A, class B, class C>
__INLINE void simdgroup_multiply_accumulate(simdgroup_matrix<R, 8, 8>& result,
                                            const simdgroup_matrix<A, 8, 8>& a,
                                            const simdgroup_matrix<B, 8, 8>& b,
                                            const simdgroup_matrix<C, 8, 8>& c, __CALLER) {
  if (__msl::holds_elements()) {
    __msl::multiply_add(result.__held, a.__held, b.__held, c.__held, line);
  }
}

template <class R, class A, class B>
__INLINE void simdgroup_multiply(simdgroup_matrix<R, 8, 8>& result,
                                 const simdgroup_matrix<A, 8, 8>& a,
                                 const simdgroup_matrix<B, 8, 8>& b, __CALLER) {
  simdgroup_multiply_accumulate(result, a, b, make_filled_simdgroup_matrix<float, 8, 8>(0), line);
}

}  // namespace metal
