#include "noise.h"

#include <program_generated.h>
#include <xxhash.h>

#include <cstdlib>
#include <cstring>
#include <random>
#include <span>

namespace anodize::runner {
namespace {

using executorch::aten::ScalarType;

constexpr size_t kHeaderBytes = 16;
constexpr size_t kPageBytes = 16 << 10;
// Small enough that scales, and sums over a long row, stay far from fp16's limit.
constexpr float kFloatBound = 1.0f / 64;

template <typename Element>
void fill(std::span<uint8_t> bytes, auto draw) {
  for (size_t offset = 0; offset + sizeof(Element) <= bytes.size(); offset += sizeof(Element)) {
    const auto element = static_cast<Element>(draw());
    std::memcpy(&bytes[offset], &element, sizeof element);
  }
}

void fill_tensor(std::span<uint8_t> bytes, ScalarType dtype, uint64_t seed) {
  std::mt19937_64 bits(seed);
  const auto small_float = [&] { return static_cast<int32_t>(bits()) * 0x1p-31f * kFloatBound; };
  switch (dtype) {
    case ScalarType::Float:
      return fill<float>(bytes, small_float);
    case ScalarType::Half:
      return fill<executorch::aten::Half>(bytes, small_float);
    case ScalarType::BFloat16:
      return fill<executorch::aten::BFloat16>(bytes, small_float);
    case ScalarType::Byte:
    case ScalarType::Char:
      return fill<uint64_t>(bytes, std::ref(bits));
    default:
      // Wider integers may be indices, and stay 0.
      return;
  }
}

}  // namespace

Result<FreeableBuffer> Noise::load(size_t offset, size_t size, const SegmentInfo& info) const {
  Result<FreeableBuffer> bytes = file_.load(offset, size, info);
  if (bytes.ok() && info.segment_type == SegmentInfo::Type::Backend && size > kHeaderBytes) {
    learn_layouts(*bytes);
  }
  return bytes;
}

// The delegate has not yet checked the payload. What is wrong in it is passed over here, and
// reported there.
void Noise::learn_layouts(const FreeableBuffer& payload) const {
  const uint8_t* body = static_cast<const uint8_t*>(payload.data()) + kHeaderBytes;
  flatbuffers::Verifier verifier(body, payload.size() - kHeaderBytes);
  if (!schema::VerifyProgramBuffer(verifier)) {
    return;
  }
  const schema::Program& program = *schema::GetProgram(body);
  const auto constant = [&](uint32_t position) -> uint64_t {
    const auto& expressions = *program.expressions();
    return position < expressions.size() ? expressions[position]->value() : 0;
  };
  for (const schema::Chunk* chunk : *program.chunks()) {
    chunks_[chunk->key()->str()].length = chunk->length();
  }
  for (const schema::Dispatch* dispatch : *program.dispatches()) {
    for (const schema::Binding* binding : *dispatch->bindings()) {
      if (binding->region() == schema::Region::Weight &&
          binding->index() < program.chunks()->size()) {
        Layout& layout = chunks_[program.chunks()->Get(binding->index())->key()->str()];
        layout.tensors[constant(binding->offset())] = {static_cast<ScalarType>(binding->dtype()),
                                                       constant(binding->length())};
      }
    }
  }
}

Result<FreeableBuffer> Noise::get_data(std::string_view key) const {
  const auto chunk = chunks_.find(key);
  if (chunk == chunks_.end()) {
    return Error::NotFound;
  }
  const Layout& layout = chunk->second;
  void* memory = nullptr;
  if (posix_memalign(&memory, kPageBytes, layout.length) != 0) {
    return Error::MemoryAllocationFailed;
  }
  const std::span bytes(static_cast<uint8_t*>(std::memset(memory, 0, layout.length)),
                        layout.length);
  for (const auto& [offset, tensor] : layout.tensors) {
    if (offset <= bytes.size() && tensor.length <= bytes.size() - offset) {
      const uint64_t seed = XXH3_64bits_withSeed(key.data(), key.size(), seed_) + offset;
      fill_tensor(bytes.subspan(offset, tensor.length), tensor.dtype, seed);
    }
  }
  return FreeableBuffer(memory, layout.length, [](void*, void* data, size_t) { std::free(data); });
}

}  // namespace anodize::runner
