// Encodes finished launches into command buffers, and waits for them.
#pragma once

#include <anodize/anodize.h>

#include <chrono>
#include <span>
#include <vector>

#include "device.h"

namespace anodize {

// One dispatch of one call, checked and ready for Metal.
struct Launch {
  uint32_t dispatch;  // its index in the program
  MTL::ComputePipelineState* pipeline;
  std::span<const MTL::Buffer*> buffers;
  std::span<NS::UInteger> offsets;
  std::span<int32_t> parameters;
  MTL::Size threadgroups;
  NS::UInteger threads;
  uint64_t bound_bytes;
  double gpu_seconds;  // once it has run in a command buffer of its own
};

// What anodize_totals reports to this thread.
AnodizeTotals& totals();

// Adds its own lifetime to a total, or subtracts it if `sign` is -1.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds, int sign = 1) : seconds_(seconds), sign_(sign) {}
  ~Stopwatch() { seconds_ += sign_ * std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  double& seconds_;
  int sign_;
  Clock::time_point start_ = Clock::now();
};

class Queue {
 public:
  Error load(size_t max_launches);

  // Returns when the GPU has finished with all that it was given, whether or not it failed.
  Error run(std::span<const Launch> launches);

  // The same, one launch at a time, to fill in each one's gpu_seconds.
  Error run_timed(std::span<Launch> launches);

 private:
  Error commit(std::span<const Launch> launches);
  Error wait();

  NS::SharedPtr<MTL::CommandQueue> metal_;
  std::vector<MTL::CommandBuffer*> in_flight_;  // owned by the caller's autorelease pool
};

}  // namespace anodize
