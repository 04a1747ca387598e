// Both operands of a tiled matmul, on their way from device memory to threadgroup memory.

#include "tiles.metal"

// One thread's share of the next `Depth` of a tile of `Rows` x `Columns` results. `Weave` is that
// of the right operand's `Tile`.
template <typename Chunk, typename T, int Rows, int Columns, int Depth, int Weave, int Threads>
struct NextStage {
  typedef Share<DenseChunk<T>, T, Rows, Depth, 1, Threads> LeftShare;
  typedef Share<Chunk, T, Columns, Depth, Weave, Threads> RightShare;

  struct Stage {
    typename LeftShare::Staged left;
    typename RightShare::Staged right;
  };

  LeftShare left;
  RightShare right;

  template <typename Operands>
  static INLINE int stages(thread const Operands& operands) {
    return (operands.chunks() + RightShare::chunks - 1) / RightShare::chunks;
  }

  template <typename Operands>
  static INLINE bool has_whole_stages(thread const Operands& operands) {
    return operands.chunks() > 0 && operands.chunks() % RightShare::chunks == 0;
  }

  // With `is_whole`, all of the stage's depth exists.
  template <typename Operands>
  INLINE void load_left(thread const Operands& operands, int3 group, int stage, int thread_index,
                        bool is_whole) thread {
    UNROLL for (int n = 0; n < LeftShare::count; ++n) {
      const int2 at = LeftShare::place(n, thread_index, operands.rows_are_adjacent());
      const int row = min(group.y * Rows + at.x, operands.rows() - 1);
      const int slice = stage * LeftShare::chunks + at.y;
      left.loaded[n] = DenseChunk<T>{};
      if (is_whole || slice < operands.chunks() * Chunk::slices) {
        float x[8];
        float unused[1];
        operands.left(group.z, row, slice, x, unused);
        left.loaded[n].set(x);
      }
    }
  }

  template <typename Operands>
  INLINE void load_right(thread const Operands& operands, int3 group, int stage, int thread_index,
                         bool is_whole) thread {
    UNROLL for (int n = 0; n < RightShare::count; ++n) {
      const int2 at = RightShare::place(n, thread_index, operands.columns_are_adjacent());
      const int column = min(group.x * Columns + at.x, operands.columns() - 1);
      const int chunk = stage * RightShare::chunks + at.y;
      right.loaded[n] = Chunk{};
      if (is_whole || chunk < operands.chunks()) {
        right.loaded[n].load(operands, group.z, column, chunk);
      }
    }
  }

  template <typename Operands>
  INLINE void load(thread const Operands& operands, int3 group, int stage,
                   int thread_index) thread {
    // Past the end a small stage is loaded again, since a test of each load would be much of its
    // cost.
    const bool is_whole = Rows * Columns * Depth <= 32 * 64 * 32 && has_whole_stages(operands);
    stage = is_whole ? min(stage, stages(operands) - 1) : stage;
    load_left(operands, group, stage, thread_index, is_whole);
    load_right(operands, group, stage, thread_index, is_whole);
  }

  template <typename Operands>
  INLINE void put(thread const Operands& operands, threadgroup Stage& stage,
                  int thread_index) thread {
    left.put(stage.left, thread_index, operands.rows_are_adjacent(), false);
    right.put(stage.right, thread_index, operands.columns_are_adjacent(), operands.is_all_half());
  }

  // Both of those, for one operand at a time, which takes fewer registers. It waits until the
  // threadgroup has finished with what `stage` holds.
  template <typename Operands>
  INLINE void pass_through(thread const Operands& operands, threadgroup Stage& stage, int3 group,
                           int number, int thread_index) thread {
    load_right(operands, group, number, thread_index, has_whole_stages(operands));
    threadgroup_barrier(mem_flags::mem_threadgroup);
    right.put(stage.right, thread_index, operands.columns_are_adjacent(), operands.is_all_half());
    load_left(operands, group, number, thread_index, has_whole_stages(operands));
    left.put(stage.left, thread_index, operands.rows_are_adjacent(), false);
  }
};
