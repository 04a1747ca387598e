// Runs generated loops: elementwise operators, copies, gathers, and reductions along rows.
//
// The grid is one-dimensional, and `operands.run` gives each loop its own range of threadgroups.

#include "reduce.metal"

struct Loops {
  struct Shared {
    long scratch[32];
  };

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    operands.run(group.x, thread_index, shared.scratch);
  }
};
