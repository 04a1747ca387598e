// What the worker's main loop needs from the CPU or the GPU.
#pragma once

#include <memory>
#include <span>

#include "protocol.h"

namespace anodize::simulator {

class Executor {
 public:
  virtual ~Executor() = default;

  virtual std::string name() = 0;
  // Returns the most threads that a threadgroup of this kernel can have.
  virtual uint32_t load(uint64_t kernel, std::span<const char> code) = 0;
  virtual void unload(uint64_t kernel) = 0;
  virtual void release(Storage storage) = 0;
  // Returns the seconds that the dispatches took.
  virtual double run(const Request& request) = 0;

  // Between the heap and an executor's own memory, if it has any.
  virtual void upload(Storage) {}
  virtual void download(Storage) {}
};

std::unique_ptr<Executor> make_cpu_executor();
std::unique_ptr<Executor> make_nvidia_executor();

StatusPage& status_page();

// Ends the worker after a fault that it cannot go on from. The host reports the message.
[[noreturn]] void die(const std::string& message);

}  // namespace anodize::simulator
