#include "storage.h"

#include <xxhash.h>

#include <cstring>

namespace anodize {

Result<std::shared_ptr<Weights>> Weights::load(const schema::Blob& blob,
                                               executorch::runtime::FreeableBuffer bytes,
                                               bool verify_checksum) {
  const char* key = blob.key()->c_str();
  const std::span data(static_cast<const uint8_t*>(bytes.data()), bytes.size());
  REQUIRE(data.size() == blob.length(), InvalidExternalData,
          "the weights \"%s\" have %zu bytes, and the program was exported with %" PRIu64, key,
          data.size(), blob.length());
  REQUIRE(!verify_checksum || XXH3_64bits(data.data(), data.size()) == blob.checksum(),
          InvalidExternalData,
          "the weights \"%s\" are damaged, or come from another export: their checksum does not "
          "match",
          key);

  auto weights = std::make_shared<Weights>(key, std::move(bytes));
  if (!weights->is_split() && !weights->whole_.wrap(data)) {
    TRY(weights->copy_range(0, data.size(), weights->whole_));
    weights->bytes_.Free();
  }
  weights->is_sparse_ = blob.is_sparse();
  weights->keep_resident(weights->whole_);
  return weights;
}

Result<BufferView> Weights::view(uint64_t offset, uint64_t length) {
  REQUIRE(offset <= length_ && length <= length_ - offset, InvalidProgram,
          "the program reads past the end of the weights \"%s\"", key_.c_str());
  if (!is_split()) {
    return whole();
  }
  Buffer& range = ranges_[{offset, length}];
  if (!range.metal()) {
    TRY(copy_range(offset, length, range));
    keep_resident(range);
  }
  return BufferView{&range, offset};
}

void Weights::keep_resident(const Buffer& buffer) {
  if (!is_sparse_) {
    residencies_.emplace_back(buffer);
  }
}

Error Weights::copy_range(uint64_t offset, uint64_t length, Buffer& buffer) const {
  TRY(buffer.reserve(length, key_.c_str()));
  if (length > 0) {
    std::memcpy(buffer.data(), static_cast<const uint8_t*>(bytes_.data()) + offset, length);
  }
  return Error::Ok;
}

uint64_t State::length_of(const schema::State& description, int32_t context) {
  const uint64_t each = description.position_length();
  const bool is_shortened =
      each > 0 && static_cast<uint64_t>(context) < description.length() / each;
  return is_shortened ? each * context : description.length();
}

Result<std::shared_ptr<State>> State::load(const schema::State& description,
                                           std::shared_ptr<Weights> initial, int32_t context) {
  auto state = std::make_shared<State>();
  state->name = description.name()->str();
  state->length = length_of(description, context);
  // Metal clears a new buffer. It makes all of it resident, however little of a cache is in use.
  TRY(state->buffer.reserve(state->length, state->name.c_str()));
  if (initial) {
    const BufferView view = ET_UNWRAP(initial->view(description.initial_offset(), state->length));
    state->initial_ = std::move(initial);
    state->initial_buffer_ = view.buffer;
    state->initial_offset_ = description.initial_offset() - view.origin;
    state->reset();
  }
  return state;
}

Result<std::shared_ptr<State>> State::fresh_copy() const {
  auto copy = std::make_shared<State>(*this);
  copy->buffer = {};
  copy->is_spoiled = false;
  TRY(copy->buffer.reserve(length, name.c_str()));
  if (initial_) {
    copy->reset();
  }
  return copy;
}

void State::reset() {
  is_spoiled = false;
  if (length == 0) {
    return;
  }
  if (initial_buffer_) {
    std::memcpy(buffer.data(), initial_buffer_->data() + initial_offset_, length);
  } else {
    std::memset(buffer.data(), 0, length);
  }
}

}  // namespace anodize
