// <metal_atomic>: 32-bit values and relaxed order, which is all that MSL 3.1 has.
namespace metal {

enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  static_assert(sizeof(T) == 4, "an atomic holds an int, a uint or a float");
  T __value;
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;

template <class T>
__INLINE T atomic_load_explicit(const volatile atomic<T>* object, memory_order) {
  return object->__value;
}
template <class T>
__INLINE void atomic_store_explicit(volatile atomic<T>* object, __msl::same<T> value,
                                    memory_order) {
  object->__value = value;
}

#define __ATOMIC_UPDATE(name)                                                             \
  template <class T>                                                                      \
  __INLINE T atomic_##name##_explicit(volatile atomic<T>* object, __msl::same<T> operand, \
                                      memory_order) {                                     \
    return __atomic_##name(&object->__value, operand, __ATOMIC_RELAXED);                  \
  }
__ATOMIC_UPDATE(fetch_add)
__ATOMIC_UPDATE(fetch_sub)
__ATOMIC_UPDATE(fetch_min)
__ATOMIC_UPDATE(fetch_max)
__ATOMIC_UPDATE(fetch_and)
__ATOMIC_UPDATE(fetch_or)
__ATOMIC_UPDATE(fetch_xor)

}  // namespace metal
