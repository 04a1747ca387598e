// MTLComputeCommandEncoder: it checks each dispatch against its kernel, and records it.
#pragma once

#include <array>

#include "host/command_buffer.h"

namespace anodize::simulator {

class Encoder : public Object {
 public:
  Encoder(CommandBuffer* commands, bool is_concurrent);
  ~Encoder() override;
  const Methods& methods() const override;

 private:
  // A buffer, or bytes in the command buffer's request.
  struct Slot {
    Ref<Buffer> buffer;
    size_t offset = 0;
    size_t length = 0;  // from the offset on; 0 if nothing is bound
  };

  bool is_open();
  bool has_slot(size_t index);
  void set_pipeline(Pipeline* pipeline);
  void set_buffer(Buffer* buffer, size_t offset, size_t index);
  void set_buffers(Buffer* const* buffers, const size_t* offsets, Range range);
  void set_bytes(const void* bytes, size_t length, size_t index);
  void dispatch(Size threadgroups, Size threads);
  bool check_grid(Size threadgroups, Size threads);
  bool check_argument(const BufferArgument& argument);
  std::vector<uint32_t> declared_lengths() const;
  void end();

  Ref<CommandBuffer> commands_;
  bool is_concurrent_;
  bool follows_barrier_ = true;
  bool has_ended_ = false;
  Ref<Pipeline> pipeline_;
  std::array<Slot, kBufferSlots> slots_;
};

}  // namespace anodize::simulator
