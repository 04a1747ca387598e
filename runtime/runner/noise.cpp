#include "noise.h"

#include <program_generated.h>
#include <xxhash.h>

#include <algorithm>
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
      // Wider integers may be indices. They stay 0, as do the first values of states.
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
  const auto& chunks = *program.chunks();
  const auto& expressions = *program.expressions();
  const auto place = [&](uint32_t chunk, uint64_t offset, ScalarType dtype) {
    if (chunk < chunks.size()) {
      chunks_[chunks[chunk]->key()->str()].dtypes[offset] = dtype;
    }
  };
  for (const schema::Chunk* chunk : chunks) {
    chunks_[chunk->key()->str()].length = chunk->length();
  }
  for (const schema::State* state : *program.states()) {
    place(state->initial_chunk(), state->initial_offset(), ScalarType::Undefined);
  }
  for (const schema::Dispatch* dispatch : *program.dispatches()) {
    for (const schema::Binding* binding : *dispatch->bindings()) {
      if (binding->region() == schema::Region::Weight && binding->offset() < expressions.size() &&
          expressions[binding->offset()]->operation() == schema::Operation::Constant) {
        place(binding->index(), expressions[binding->offset()]->value(),
              static_cast<ScalarType>(binding->dtype()));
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
  std::span rest(static_cast<uint8_t*>(memory), layout.length);
  std::ranges::fill(rest, 0);
  const uint64_t seed = XXH3_64bits_withSeed(key.data(), key.size(), seed_);
  for (auto tensor = layout.dtypes.rbegin(); tensor != layout.dtypes.rend(); ++tensor) {
    const size_t offset = std::min<uint64_t>(tensor->first, rest.size());
    fill_tensor(rest.subspan(offset), tensor->second, seed + offset);
    rest = rest.first(offset);
  }
  return FreeableBuffer(memory, layout.length, [](void*, void* data, size_t) { std::free(data); });
}

}  // namespace anodize::runner
