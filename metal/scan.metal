// Running totals along each row.
//
// A team of `Team` threads owns a row and walks it in rounds, in which each thread takes four
// consecutive terms. `Team` is a power of two that divides `Threads`. `Operands` pads a row with
// terms that change nothing.

#include "reduce.metal"

template <typename Reduction, typename T, int Team, int Threads>
struct Scan {
  struct Shared {
    T totals[(Threads + 31) / 32];
  };

  // Turns each thread's `total` into its team's, and combines into `before` those that precede it.
  static INLINE void share(thread T& total, thread T& before, threadgroup Shared& shared,
                           int thread_index) {
    UNROLL for (int distance = 1; distance < Team && distance < 32; distance *= 2) {
      const T other = exchange(total, distance);
      before = (thread_index & distance) != 0 ? Reduction::combine(before, other) : before;
      total = Reduction::combine(total, other);
    }
    if (Team > 32) {
      if (thread_index % 32 == 0) {
        shared.totals[thread_index / 32] = total;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      const int first = thread_index / Team * (Team / 32);
      total = shared.totals[first];
      UNROLL for (int other = 1; other < Team / 32; ++other) {
        before = first + other == thread_index / 32 ? Reduction::combine(before, total) : before;
        total = Reduction::combine(total, shared.totals[first + other]);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    // Threads past the last row repeat it, since every thread has to reach the barriers.
    const int team = group.x * (Threads / Team) + thread_index / Team;
    const int row = min(team, operands.rows() - 1);
    const T nothing = operands.identity();
    T carried = nothing;
    for (int first = 0; first < operands.quads(); first += Team) {
      const int quad = first + thread_index % Team;
      T x[4] = {nothing, nothing, nothing, nothing};
      if (quad < operands.quads()) {
        operands.load(row, quad, x);
      }
      UNROLL for (int i = 1; i < 4; ++i) {
        x[i] = Reduction::combine(x[i - 1], x[i]);
      }
      T total = x[3];
      T before = carried;
      share(total, before, shared, thread_index);
      carried = Reduction::combine(carried, total);
      UNROLL for (int i = 0; i < 4; ++i) {
        x[i] = Reduction::combine(before, x[i]);
      }
      if (team == row && quad < operands.quads()) {
        operands.store(row, quad, x);
      }
    }
  }
};
