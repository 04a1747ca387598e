// The few operating-system helpers that the host, the compiler and the worker share.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>
#include <utility>

namespace anodize::simulator {

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Passes on the result of a system call, or throws if it failed.
template <class Result>
Result checked(Result result, const std::string& action) {
  if (result == Result(-1)) {
    throw std::system_error(errno, std::generic_category(), "cannot " + action);
  }
  return result;
}

// The variable's value, or `fallback` if it is unset or empty.
inline std::string environment(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }
  operator int() const { return number_; }

 private:
  int number_;
};

inline void write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    bytes.remove_prefix(
        checked(TEMP_FAILURE_RETRY(write(descriptor, bytes.data(), bytes.size())), "write"));
  }
}

class Mapping {
 public:
  // Part of a file, shared; or private zeros if the descriptor is -1.
  Mapping(size_t length, int protection, int descriptor = -1, off_t position = 0)
      : length_(length) {
    int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    data_ = checked(mmap(nullptr, length, protection, flags, descriptor, position), "map memory");
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data_, length_); }

  char* data() const { return static_cast<char*>(data_); }
  size_t size() const { return length_; }
  void protect(size_t offset, size_t length, int protection) const {
    checked(mprotect(data() + offset, length, protection), "protect memory");
  }

 private:
  void* data_;
  size_t length_;
};

// The whole of a file, wherever its position is.
inline std::string read_all(int descriptor) {
  std::string bytes(checked(lseek(descriptor, 0, SEEK_END), "read"), '\0');
  bytes.resize(checked(pread(descriptor, bytes.data(), bytes.size(), 0), "read"));
  return bytes;
}

}  // namespace anodize::simulator
