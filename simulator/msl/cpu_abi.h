// What a kernel compiled for the CPU and the worker that runs it agree on.
#pragma once

struct AnodizeThreadgroup {
  void* const* buffers;  // in the order of their slots
  unsigned position[3];
  unsigned threadgroups[3];
  unsigned threads[3];
};

// Computes every lane's result from every lane's operand. A lane that has returned is null.
using AnodizeCombine = void (*)(void* const* lanes);

extern "C" {

// The kernel exports this: it runs threads [first, end) of one threadgroup, one after another.
void anodize_entry(const AnodizeThreadgroup* threadgroup, unsigned first, unsigned end);

// The worker exports the rest. A kernel that imports no anodize_fiber_* runs without fibers.
void anodize_fiber_barrier(int line);
void anodize_fiber_collective(void* operand, AnodizeCombine combine, int line);
__attribute__((const)) unsigned anodize_fiber_lane();
void* anodize_threadgroup_variable(unsigned index, unsigned size);
[[noreturn]] void anodize_misaligned(int line);
}
