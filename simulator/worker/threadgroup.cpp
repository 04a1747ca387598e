// A kernel with no barrier or SIMD operation is a plain loop over its threads. In any other, each
// thread is a fiber. A SIMD group runs, lane after lane, until all its lanes have returned or wait
// at a barrier; then the next group runs.
#include "worker/threadgroup.h"

#include <array>
#include <bitset>
#include <boost/context/fiber.hpp>
#include <cstring>
#include <deque>

#include "worker/executor.h"

namespace anodize::simulator {
namespace {

namespace context = boost::context;

constexpr unsigned kLanes = 32;
constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;  // a whole page on any machine
constexpr size_t kVariableBytes = 64 << 10;
constexpr unsigned kMaxVariables = 64;

enum class State { Returned, Ready, AtCollective, AtBarrier };

struct Lane {
  context::fiber fiber;  // empty while it runs
  State state = State::Returned;
  int line = 0;
  unsigned thread = 0;
  AnodizeCombine combine = nullptr;
};

// Fibers are made once, and run one thread after another.
struct SimdGroup {
  SimdGroup();

  Mapping stacks{kLanes * (kGuardBytes + kStackBytes), PROT_NONE};
  std::array<Lane, kLanes> lanes;
  std::array<void*, kLanes> operands;
};

// Each variable ends at a guard page, and starts every threadgroup as NaN.
class ThreadgroupMemory {
 public:
  ThreadgroupMemory() {
    for (unsigned index = 0; index < kMaxVariables; ++index) {
      memory_.protect(index * kStride, kVariableBytes, PROT_READ | PROT_WRITE);
    }
  }

  void forget() { in_use_.reset(); }

  void* variable(unsigned index, unsigned size) {
    if (index >= kMaxVariables || size > kVariableBytes) {
      die("the simulator allows a source 64 threadgroup variables");
    }
    char* address = memory_.data() + index * kStride + kVariableBytes - round_up(size, 16);
    if (!in_use_[index]) {
      in_use_[index] = true;
      std::memset(address, 0xff, size);
    }
    return address;
  }

 private:
  static constexpr size_t kStride = kVariableBytes + kGuardBytes;
  Mapping memory_{kMaxVariables * kStride, PROT_NONE};
  std::bitset<kMaxVariables> in_use_;
};

class Scheduler {
 public:
  void run(const Image& kernel, const AnodizeThreadgroup& threadgroup, unsigned variation) {
    kernel_ = &kernel;
    threadgroup_ = &threadgroup;
    memory.forget();
    step_ = variation & 1 ? -1 : 1;
    unsigned threads = threadgroup.threads[0] * threadgroup.threads[1] * threadgroup.threads[2];
    unsigned groups = (threads + kLanes - 1) / kLanes;
    waiting_groups_ = 0;
    for (unsigned turn = 0; turn < groups; ++turn) {
      unsigned first = (variation / 2 + (step_ > 0 ? turn : groups - 1 - turn)) % groups * kLanes;
      unsigned end = std::min(first + kLanes, threads);
      if (kernel.needs_fibers) {
        start_group(first, end);
      } else {
        kernel.entry(&threadgroup, first, end);
      }
    }
    while (waiting_groups_ > 0) {
      pass_barrier(threads);
    }
  }

  // The body of every fiber.
  [[noreturn]] void serve(context::fiber&& caller) {
    previous_->fiber = std::move(caller);
    for (;;) {
      kernel_->entry(threadgroup_, current_->thread, current_->thread + 1);
      pause(State::Returned, 0);
    }
  }

  void collective(void* operand, AnodizeCombine combine, int line) {
    group_->operands[lane()] = operand;
    current_->combine = combine;
    pause(State::AtCollective, line);
  }

  // Goes straight on to the next lane that is ready: that halves the switches.
  void pause(State state, int line) {
    current_->state = state;
    current_->line = line;
    switch_to(next_ready(lane() + step_));
  }

  unsigned lane() const { return current_->thread % kLanes; }

  ThreadgroupMemory memory;

 private:
  // A group that returns without a barrier leaves its fibers, still in the cache, to the next.
  void start_group(unsigned first, unsigned end) {
    if (waiting_groups_ == groups_.size()) {
      groups_.emplace_back();
    }
    SimdGroup& group = groups_[waiting_groups_];
    for (unsigned index = 0; index < kLanes; ++index) {
      group.lanes[index].thread = first + index;
      group.lanes[index].state = first + index < end ? State::Ready : State::Returned;
    }
    waiting_groups_ += run_group(group);
  }

  // Returns whether any lane now waits at a barrier.
  bool run_group(SimdGroup& group) {
    group_ = &group;
    for (;;) {
      switch_to(next_ready(step_ > 0 ? 0 : kLanes - 1));
      auto waiting = std::ranges::find_if(
          group.lanes, [](const Lane& lane) { return lane.state != State::Returned; });
      if (waiting == group.lanes.end()) {
        return false;
      }
      const Lane& leader = *waiting;
      for (unsigned index = 0; index < kLanes; ++index) {
        if (group.lanes[index].state == State::Returned) {
          group.operands[index] = nullptr;
        } else {
          require_together(leader, group.lanes[index]);
        }
      }
      if (leader.state == State::AtBarrier) {
        return true;
      }
      if (leader.combine != nullptr) {
        leader.combine(group.operands.data());
      }
      resume_lanes(group);
    }
  }

  void pass_barrier(unsigned threads) {
    const Lane* leader = nullptr;
    unsigned arrived = 0;
    for (size_t index = 0; index < waiting_groups_; ++index) {
      for (const Lane& lane : groups_[index].lanes) {
        if (lane.state == State::AtBarrier) {
          leader = leader ? leader : &lane;
          require_together(*leader, lane);
          ++arrived;
        }
      }
    }
    if (arrived != threads) {
      die("only " + std::to_string(arrived) + " of " + std::to_string(threads) +
          " threads reached the barrier on line " + std::to_string(leader->line));
    }
    step_ = -step_;
    bool any_waits = false;
    for (size_t turn = 0; turn < waiting_groups_; ++turn) {
      SimdGroup& group = groups_[step_ > 0 ? turn : waiting_groups_ - 1 - turn];
      resume_lanes(group);
      any_waits |= run_group(group);
    }
    waiting_groups_ = any_waits ? waiting_groups_ : 0;
  }

  static void require_together(const Lane& one, const Lane& other) {
    if (one.state != other.state || one.line != other.line ||
        (one.state == State::AtCollective && one.combine != other.combine)) [[unlikely]] {
      die("threads diverged: thread " + std::to_string(one.thread) + " waits on line " +
          std::to_string(one.line) + ", and thread " + std::to_string(other.thread) + " on line " +
          std::to_string(other.line));
    }
  }

  static void resume_lanes(SimdGroup& group) {
    for (Lane& lane : group.lanes) {
      lane.state = lane.state == State::Returned ? State::Returned : State::Ready;
    }
  }

  Lane& next_ready(unsigned index) {
    for (; index < kLanes; index += step_) {
      if (group_->lanes[index].state == State::Ready) {
        return group_->lanes[index];
      }
    }
    return main_;
  }

  // A resumed fiber is handed the one that it replaces, and stores it.
  void switch_to(Lane& next) {
    previous_ = std::exchange(current_, &next);
    context::fiber suspended = std::move(next.fiber).resume();
    previous_->fiber.swap(suspended);
  }

  const Image* kernel_ = nullptr;
  const AnodizeThreadgroup* threadgroup_ = nullptr;
  std::deque<SimdGroup> groups_;
  size_t waiting_groups_ = 0;
  SimdGroup* group_ = nullptr;
  Lane main_;
  Lane* current_ = &main_;
  Lane* previous_ = nullptr;
  int step_ = 1;
};

thread_local Scheduler* scheduler = nullptr;  // never destroyed: the worker ends with _exit

struct KeepStack {
  void deallocate(context::stack_context&) {}
};

SimdGroup::SimdGroup() {
  for (unsigned index = 0; index < kLanes; ++index) {
    size_t bottom = index * (kGuardBytes + kStackBytes) + kGuardBytes;
    stacks.protect(bottom, kStackBytes, PROT_READ | PROT_WRITE);
    // Staggered, or the tops of all the stacks would compete for the same cache sets.
    size_t size = kStackBytes - index * 1280;
    context::preallocated stack(stacks.data() + bottom + size, size, {});
    lanes[index].fiber = context::fiber(
        std::allocator_arg, stack, KeepStack(),
        [](context::fiber&& caller) -> context::fiber { scheduler->serve(std::move(caller)); });
  }
}

}  // namespace

void run_threadgroup(const Image& kernel, const AnodizeThreadgroup& threadgroup,
                     unsigned variation) {
  if (scheduler == nullptr) {
    scheduler = new Scheduler;
  }
  scheduler->run(kernel, threadgroup, variation);
}

}  // namespace anodize::simulator

using namespace anodize::simulator;

void anodize_fiber_barrier(int line) {
  scheduler->pause(State::AtBarrier, line);
}

void anodize_fiber_collective(void* operand, AnodizeCombine combine, int line) {
  scheduler->collective(operand, combine, line);
}

unsigned anodize_fiber_lane() {
  return scheduler->lane();
}

void* anodize_threadgroup_variable(unsigned index, unsigned size) {
  return scheduler->memory.variable(index, size);
}

void anodize_misaligned(int line) {
  die("the pointer cast on line " + std::to_string(line) + " is not aligned to its type");
}
