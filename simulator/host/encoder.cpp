#include "host/encoder.h"

#include <anodize_simulator.h>

#include <cstring>

namespace anodize::simulator {
namespace {

constexpr size_t kInlineAlignment = 32;  // of the widest type, long4

}  // namespace

Encoder::Encoder(CommandBuffer* commands, bool is_concurrent)
    : commands_(commands), is_concurrent_(is_concurrent) {
  commands->is_encoding = true;
}

Encoder::~Encoder() {
  commands_->require(has_ended_, "an encoder was released without endEncoding");
}

const Methods& Encoder::methods() const {
  static const Methods& table = method_table({
      method<&Encoder::set_pipeline>("setComputePipelineState:"),
      method<&Encoder::set_buffer>("setBuffer:offset:atIndex:"),
      method<&Encoder::set_buffers>("setBuffers:offsets:withRange:"),
      method<&Encoder::set_bytes>("setBytes:length:atIndex:"),
      method<&Encoder::dispatch>("dispatchThreadgroups:threadsPerThreadgroup:"),
      method<&Encoder::end>("endEncoding"),
      method("memoryBarrierWithScope:",
             [](Encoder& self, size_t) { self.follows_barrier_ = true; }),
      method("dispatchThreads:threadsPerThreadgroup:",
             [](Encoder& self, Size, Size) {
               self.commands_->require(false, "the iOS Simulator runs only whole threadgroups, ",
                                       "so use dispatchThreadgroups");
             }),
  });
  return table;
}

bool Encoder::is_open() {
  return commands_->require(!has_ended_, "an encoder was used after endEncoding");
}

bool Encoder::has_slot(size_t index) {
  return is_open() && commands_->require(index < kBufferSlots, "there is no buffer slot ", index,
                                         ", only 0 to 30");
}

void Encoder::set_pipeline(Pipeline* pipeline) {
  if (is_open() && commands_->require(pipeline && pipeline->device == commands_->device,
                                      "the pipeline is nil, or belongs to another device")) {
    pipeline_ = pipeline;
  }
}

void Encoder::set_buffer(Buffer* buffer, size_t offset, size_t index) {
  if (!has_slot(index)) {
    return;
  }
  slots_[index] = {};
  if (buffer != nullptr &&
      commands_->require(buffer->device == commands_->device,
                         "a buffer belongs to another device") &&
      commands_->require(offset < buffer->storage.length, "offset ", offset,
                         " is outside a buffer of ", buffer->storage.length, " bytes")) {
    slots_[index] = {buffer, offset, buffer->storage.length - offset};
  }
}

void Encoder::set_buffers(Buffer* const* buffers, const size_t* offsets, Range range) {
  for (size_t index = 0; index < range.length && has_slot(range.location + index); ++index) {
    set_buffer(buffers[index], offsets[index], range.location + index);
  }
}

void Encoder::set_bytes(const void* bytes, size_t length, size_t index) {
  if (has_slot(index) && commands_->require(bytes && length > 0 && length <= kMaxInlineBytes,
                                            "setBytes takes 1 to 4096 bytes, not ", length)) {
    std::vector<char>& all = commands_->work.bytes;
    slots_[index] = {nullptr, all.size(), length};
    all.insert(all.end(), static_cast<const char*>(bytes),
               static_cast<const char*>(bytes) + length);
    all.resize(round_up(all.size(), kInlineAlignment), '\xff');
  }
}

bool Encoder::check_grid(Size threadgroups, Size threads) {
  auto volume = [](Size size) { return double(size.width) * size.height * size.depth; };
  bool fits = std::max({threadgroups.width * double(threads.width),
                        threadgroups.height * double(threads.height),
                        threadgroups.depth * double(threads.depth)}) <= UINT32_MAX &&
              volume(threadgroups) < 0x1p56;
  const std::string& name = pipeline_->name;
  return commands_->require(volume(threadgroups) * volume(threads) > 0, name,
                            ": the grid is empty") &&
         commands_->require(volume(threads) <= pipeline_->thread_limit, name, ": ", volume(threads),
                            " threads to a threadgroup, and its limit is ",
                            pipeline_->thread_limit) &&
         commands_->require(fits, name, ": the grid is too large");
}

bool Encoder::check_argument(const BufferArgument& argument) {
  const Slot& slot = slots_[argument.slot];
  auto require = [&](bool condition, const auto&... message) {
    return commands_->require(condition, pipeline_->name, ": buffer ", argument.slot, message...);
  };
  size_t alignment = argument.alignment;
  if (argument.is_constant) {
    alignment = std::max(alignment, commands_->device->settings.profile.constant_offset_alignment);
  }
  bool is_aliased =
      std::ranges::any_of(pipeline_->kernel.buffers, [&](const BufferArgument& other) {
        return other.is_used && other.slot != argument.slot &&
               slots_[other.slot].buffer == slot.buffer && slots_[other.slot].offset == slot.offset;
      });
  return require(slot.length > 0, " is not bound") &&
         require(slot.length >= argument.size, " has ", slot.length, " bytes, and its type needs ",
                 argument.size) &&
         require(!slot.buffer || slot.offset % alignment == 0, " is at offset ", slot.offset,
                 ", which is not a multiple of ", alignment) &&
         require(slot.buffer || !argument.is_written,
                 " is writable, so setBytes cannot supply it") &&
         require(!is_aliased || !argument.is_written,
                 " is writable and aliases another argument, which the compiler assumes none does");
}

// By slot. See kAnodizeSimulatorLengthsMark.
std::vector<uint32_t> Encoder::declared_lengths() const {
  const std::vector<BufferArgument>& arguments = pipeline_->kernel.buffers;
  size_t count = arguments.empty() ? 0 : arguments.back().slot;
  const Slot& last = slots_[count];
  std::vector<uint32_t> words(count + 1);
  size_t bytes = words.size() * sizeof(uint32_t);
  if (!last.buffer && last.length >= bytes) {
    std::memcpy(words.data(), &commands_->work.bytes[last.offset + last.length - bytes], bytes);
  }
  words.resize(words.back() == kAnodizeSimulatorLengthsMark ? count : 0);
  return words;
}

void Encoder::dispatch(Size threadgroups, Size threads) {
  if (!is_open() || !commands_->require(pipeline_, "a dispatch has no pipeline") ||
      !check_grid(threadgroups, threads)) {
    return;
  }
  Request& work = commands_->work;
  const std::vector<BufferArgument>& arguments = pipeline_->kernel.buffers;
  work.dispatches.push_back({
      .kernel = pipeline_->id,
      .threadgroups = {uint32_t(threadgroups.width), uint32_t(threadgroups.height),
                       uint32_t(threadgroups.depth)},
      .threads = {uint32_t(threads.width), uint32_t(threads.height), uint32_t(threads.depth)},
      .first_binding = uint32_t(work.bindings.size()),
      .binding_count = uint32_t(arguments.size()),
      .follows_barrier = std::exchange(follows_barrier_, !is_concurrent_),
  });
  commands_->use(pipeline_, label.empty() ? pipeline_->name : pipeline_->name + " (" + label + ")");
  std::vector<uint32_t> lengths;
  if (commands_->device->settings.compiler.sanitize) {
    lengths = declared_lengths();
  }
  for (const BufferArgument& argument : arguments) {
    Binding& binding = work.bindings.emplace_back();
    const Slot& slot = slots_[argument.slot];
    if (argument.is_used && check_argument(argument)) {
      binding.offset = slot.offset;
      if (size_t(argument.slot) < lengths.size()) {
        binding.length = lengths[argument.slot];
      }
      if (slot.buffer) {
        binding.storage = slot.buffer->storage;
        commands_->use(slot.buffer, argument.is_written);
      }
    }
  }
}

void Encoder::end() {
  if (is_open()) {
    has_ended_ = true;
    commands_->is_encoding = false;
    pipeline_ = nullptr;
    slots_ = {};
  }
}

}  // namespace anodize::simulator
