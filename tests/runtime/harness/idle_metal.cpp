// A Metal whose GPU does nothing. Its buffers are heap memory, which the sanitizers watch, and it
// allocates nothing while a call is encoded. It aborts on a binding that Metal would refuse.
#include <objc/message.h>

#include <atomic>
#include <cstdlib>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace {

struct Buffer {
  std::atomic<int> references = 1;
  std::vector<char> bytes;
};

// Stands for every object but a buffer.
Buffer anything;

struct Range {
  size_t location;
  size_t length;
};

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

Buffer* new_buffer(void*, SEL, size_t length, size_t) {
  require(length > 0);
  return new Buffer{.bytes = std::vector<char>(length)};
}

Buffer* retain(Buffer* object, SEL) {
  if (object && object != &anything) {
    ++object->references;
  }
  return object;
}

void release(Buffer* object, SEL) {
  if (object && object != &anything && --object->references == 0) {
    delete object;
  }
}

void set_buffers(void*, SEL, Buffer* const* buffers, const size_t* offsets, Range slots) {
  require(slots.location + slots.length <= 31);
  for (size_t slot = 0; slot < slots.length; ++slot) {
    require(offsets[slot] < buffers[slot]->bytes.size());
  }
}

void set_bytes(void*, SEL, const void*, size_t length, size_t slot) {
  require(length > 0 && length <= 4096 && slot < 31);
}

template <typename Function>
IMP method(Function function) {
  return reinterpret_cast<IMP>(+function);
}

}  // namespace

IMP objc_msg_lookup(const void*, SEL selector) {
  static const std::unordered_map<std::string_view, IMP> methods = {
      {"retain", method(retain)},
      {"release", method(release)},
      {"newBufferWithLength:options:", method(new_buffer)},
      {"newBufferWithBytesNoCopy:length:options:deallocator:", method([] { return 0L; })},
      {"contents", method([](Buffer* buffer) { return buffer->bytes.data(); })},
      {"setBuffers:offsets:withRange:", method(set_buffers)},
      {"setBytes:length:atIndex:", method(set_bytes)},
      {"UTF8String", method([] { return "Idle GPU"; })},
      {"supportsFamily:", method([] { return true; })},
      {"maxBufferLength", method([] { return 32L << 10; })},
      {"maxTotalThreadsPerThreadgroup", method([] { return 576L; })},
      {"status", method([] { return 4L; })},
      {"GPUStartTime", method([] { return 0.0; })},
      {"GPUEndTime", method([] { return 0.0; })},
  };
  const auto found = methods.find(reinterpret_cast<const char*>(selector));
  return found != methods.end() ? found->second : method([] { return &anything; });
}

SEL sel_registerName(const char* name) {
  return reinterpret_cast<SEL>(name);
}

Class objc_lookUpClass(const char*) {
  return reinterpret_cast<Class>(&anything);
}

Protocol* objc_getProtocol(const char*) {
  return nullptr;
}

extern "C" void* MTLCreateSystemDefaultDevice() {
  return &anything;
}

extern "C" void* MTLCopyAllDevices() {
  return nullptr;
}
