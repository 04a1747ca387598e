// Memory that outlives a call, and that the methods of one loaded program share.
#pragma once

#include <executorch/runtime/core/freeable_buffer.h>

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "device.h"
#include "payload.h"

namespace anodize {

// The load option `context` when it is not given: all that the file allows.
constexpr int32_t kWholeContext = INT32_MAX;

// A buffer that holds a region's bytes from `origin` onward.
struct BufferView {
  const Buffer* buffer;
  uint64_t origin = 0;
};

// One blob of weights.
class Weights {
 public:
  static Result<std::shared_ptr<Weights>> load(const schema::Blob& blob,
                                               executorch::runtime::FreeableBuffer bytes,
                                               bool verify_checksum);

  Weights(std::string key, executorch::runtime::FreeableBuffer bytes)
      : key_(std::move(key)), length_(bytes.size()), bytes_(std::move(bytes)) {}

  // A blob is one buffer unless it is longer than the GPU allows. Then each range gets its own.
  bool is_split() const { return length_ > Device::get().max_buffer_length; }
  Result<BufferView> view(uint64_t offset, uint64_t length);
  BufferView whole() const { return {&whole_}; }

 private:
  void keep_resident(const Buffer& buffer);
  Error copy_range(uint64_t offset, uint64_t length, Buffer& buffer) const;

  std::string key_;
  uint64_t length_;
  executorch::runtime::FreeableBuffer bytes_;  // ahead of the buffer that may wrap it
  Buffer whole_;
  std::map<std::pair<uint64_t, uint64_t>, Buffer> ranges_;
  bool is_sparse_ = false;
  std::list<Residency> residencies_;  // after the buffers, so that it lets go of them first
};

// A mutable buffer, such as a layer's cache of keys.
class State {
 public:
  // `initial` is null for a state that starts as zeros.
  static Result<std::shared_ptr<State>> load(const schema::State& description,
                                             std::shared_ptr<Weights> initial, int32_t context);
  static uint64_t length_of(const schema::State& description, int32_t context);

  // Another of the same name and length, at its first value.
  Result<std::shared_ptr<State>> fresh_copy() const;
  void reset();

  std::string name;
  uint64_t length = 0;
  Buffer buffer;
  bool is_spoiled = false;  // a call that writes it failed part of the way through

 private:
  std::shared_ptr<Weights> initial_;
  const Buffer* initial_buffer_ = nullptr;
  uint64_t initial_offset_ = 0;
};

// In the order of the program's blobs and states.
struct Storage {
  std::vector<std::shared_ptr<Weights>> blobs;
  std::vector<std::shared_ptr<State>> states;
  int32_t context = kWholeContext;  // that the states were allocated for
  // On the states, for one instance of a method. Each of its partitions that has any holds this.
  std::shared_ptr<const void*> claim;
};

}  // namespace anodize
