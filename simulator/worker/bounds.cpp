#include "worker/bounds.h"

#include <cstring>

#include "worker/executor.h"

namespace anodize::simulator {
namespace {

thread_local std::span<const Bounds> current;

void check(const char* access, const void* address, size_t size) {
  auto offset_in = [&](std::span<const char> range) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(range.data());
  };
  for (const auto& [slot, mapping, allowed] : current) {
    size_t offset = offset_in(allowed);
    if (offset_in(mapping) < mapping.size() &&
        (offset > allowed.size() || size > allowed.size() - offset)) {
      die(std::string("a ") + access + " of " + std::to_string(size) + " bytes at offset " +
          std::to_string(ptrdiff_t(offset)) + " of buffer " + std::to_string(slot) +
          ", which has " + std::to_string(allowed.size()));
    }
  }
}

}  // namespace

void set_bounds(std::span<const Bounds> bounds) {
  current = bounds;
}

#define DEFINE_CHECKS(suffix, size, ...)                                    \
  void __asan_load##suffix##_noabort(const void* address, ##__VA_ARGS__) {  \
    check("read", address, size);                                           \
  }                                                                         \
  void __asan_store##suffix##_noabort(const void* address, ##__VA_ARGS__) { \
    check("write", address, size);                                          \
  }

extern "C" {

DEFINE_CHECKS(1, 1)
DEFINE_CHECKS(2, 2)
DEFINE_CHECKS(4, 4)
DEFINE_CHECKS(8, 8)
DEFINE_CHECKS(16, 16)
DEFINE_CHECKS(N, size, size_t size)

void* __asan_memmove(void* target, const void* source, size_t size) {
  check("read", source, size);
  check("write", target, size);
  return std::memmove(target, source, size);
}

void* __asan_memcpy(void* target, const void* source, size_t size) {
  return __asan_memmove(target, source, size);
}

void* __asan_memset(void* target, int value, size_t size) {
  check("write", target, size);
  return std::memset(target, value, size);
}

void __asan_handle_no_return() {}
}

}  // namespace anodize::simulator
