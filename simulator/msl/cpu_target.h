// The primitives on the CPU, where a thread that waits for others is a fiber of the worker.
#include "cpu_abi.h"

namespace __msl {

// A kernel's generated code is
//   __THREADS(at, void* buffer...) { __FOR_EACH_THREAD(at) kernel(...); }
//   __ENTRY(at, __BUFFER(0)...)
#define __THREADS(at, ...) __INLINE void __threads(uint __end, __msl::position at, ##__VA_ARGS__)
#define __FOR_EACH_THREAD(at) for (; at.index < __end; ++at.index)
#define __BUFFER(index) threadgroup->buffers[index]
#define __ENTRY(at, ...)                                                \
  extern "C" __attribute__((visibility("default"))) void anodize_entry( \
      const AnodizeThreadgroup* threadgroup, uint first, uint end) {    \
    __threads(end, __msl::locate(*threadgroup, first), ##__VA_ARGS__);  \
  }

__INLINE position locate(const AnodizeThreadgroup& at, uint index) {
  auto vector = [](const uint* sizes) { return uint3(sizes[0], sizes[1], sizes[2]); };
  return {vector(at.position), vector(at.threadgroups), vector(at.threads), index};
}

template <int index, class T>
__INLINE T& threadgroup_variable() {
  (void)reflect_threadgroup<index, sizeof(T)>;
  return *static_cast<T*>(anodize_threadgroup_variable(index, sizeof(T)));
}

// Every pointer cast goes through this, since the CPU would forgive a misaligned load.
template <class Pointer, int line>
struct checked_pointer {
  Pointer pointer;

  template <class Source>
  __INLINE checked_pointer(Source source) : pointer((Pointer)source) {
    using Element = __remove_pointer(Pointer);
    if constexpr (!__is_void(Element)) {
      if (size_t(pointer) % alignof(Element) != 0) {
        anodize_misaligned(line);
      }
    }
  }
  __INLINE operator Pointer() const { return pointer; }
};

__INLINE uint simd_lane() {
  return anodize_fiber_lane();
}
__INLINE void wait_for_threadgroup(int line) {
  anodize_fiber_barrier(line);
}
__INLINE void wait_for_simdgroup(int line) {
  anodize_fiber_collective(nullptr, nullptr, line);
}

template <class T>
struct exchange {
  T value;
  uint lane;
  T result;
};

template <class T>
void combine_shuffle(void* const* lanes) {
  auto exchanges = reinterpret_cast<exchange<T>* const*>(lanes);
  for (uint lane = 0; lane < simd_width; ++lane) {
    if (exchange<T>* self = exchanges[lane]) {
      if (self->lane < simd_width && exchanges[self->lane]) {
        self->result = exchanges[self->lane]->value;
      } else {
        __builtin_memset(&self->result, 0xff, sizeof(T));  // undefined on a GPU, so poison
      }
    }
  }
}

// The value that lane `source` holds.
template <class T>
__INLINE T shuffle(T value, uint source, int line) {
  exchange<T> self{value, source};
  anodize_fiber_collective(&self, combine_shuffle<T>, line);
  return self.result;
}

template <class Operation, class T>
void combine_fold(void* const* lanes) {
  auto exchanges = reinterpret_cast<exchange<T>* const*>(lanes);
  T prefixes[simd_width + 1];
  prefixes[0] = T(Operation::template identity<component_of<T>>());
#pragma nounroll
  for (uint lane = 0; lane < simd_width; ++lane) {
    T before = prefixes[lane];
    prefixes[lane + 1] = exchanges[lane] ? T(Operation()(before, exchanges[lane]->value)) : before;
  }
#pragma nounroll
  for (uint lane = 0; lane < simd_width; ++lane) {
    if (exchanges[lane]) {
      exchanges[lane]->result = prefixes[exchanges[lane]->lane];
    }
  }
}

// The values of the lanes below `end` that are still running, combined.
template <class Operation, class T>
__INLINE T fold(T value, uint end, int line) {
  exchange<T> self{value, end};
  anodize_fiber_collective(&self, combine_fold<Operation, T>, line);
  return self.result;
}

}  // namespace __msl
