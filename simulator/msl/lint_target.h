// The primitives for the lint, which checks types and generates no code.
namespace __msl {

template <int index, class T>
__THREADGROUP T& threadgroup_variable() {
  __builtin_trap();
}

// `as_value()->*x` is x, without the address space that it was read from.
struct as_value {};
template <class T>
constexpr T operator->*(as_value, T value) {
  return value;
}

uint simd_lane();
void wait_for_threadgroup(int line);
void wait_for_simdgroup(int line);
template <class T>
T shuffle(T value, uint source, int line);
template <class Operation, class T>
T fold(T value, uint end, int line);
template <class A, class B>
void accumulate_product(float* sums, const A* a, const B* b, int line);

}  // namespace __msl
