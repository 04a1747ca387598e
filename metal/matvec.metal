// A matmul for one row or a few, where reading the weights is all the cost.
//
// A team of `Team` threads owns `Rows` x `Columns` results, and its threads take turns along the
// depth, a chunk at a time. Each weight is unpacked once for all the rows. A scale is applied once
// to its run's sum, and an offset to the run's sum of inputs.
//
// `Columns` is even. `Team` is a power of two that divides `Threads`. The grid is
// (column tiles, row tiles, batch). `Operands` pads the depth with zeros up to whole chunks.

#include "reduce.metal"
#include "weights.metal"

template <typename Chunk, int Rows, int Columns, int Team, int Threads>
struct Matvec {
  // The last sum of a row is the statistic of a fused normalization.
  static constant constexpr int width = Columns + 1;

  struct Shared {
    float sums[Team > 32 ? Threads / 32 : 1][Rows][width];
  };

  float sums[Rows][width];

  template <typename Operands>
  INLINE void accumulate(thread const Operands& operands, int batch, int row, int column,
                         int chunk) {
    Chunk weights[Columns];
    UNROLL for (int c = 0; c < Columns; ++c) {
      weights[c].load(operands, batch, min(column + c, operands.columns() - 1), chunk);
    }
    UNROLL for (int run = 0; run < Chunk::slices / Chunk::run_slices; ++run) {
      float products[Rows][Columns] = {};
      float inputs[Rows] = {};
      UNROLL for (int step = 0; step < Chunk::run_slices; ++step) {
        const int slice = run * Chunk::run_slices + step;
        UNROLL for (int r = 0; r < Rows; ++r) {
          float x[8];
          float statistic[1];
          const int input_row = min(row + r, operands.rows() - 1);
          operands.left(batch, input_row, chunk * Chunk::slices + slice, x, statistic);
          sums[r][Columns] += statistic[0];
          UNROLL for (int i = 0; i < 8; ++i) {
            inputs[r] += x[i];
            const float placed = x[i] * Chunk::place(slice * 8 + i);
            UNROLL for (int c = 0; c < Columns; ++c) {
              products[r][c] = fma(weights[c].code(slice * 8 + i), placed, products[r][c]);
            }
          }
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int c = 0; c < Columns; ++c) {
          sums[r][c] = fma(weights[c].scale(run), products[r][c], sums[r][c]);
          if (Chunk::is_quantized) {
            sums[r][c] = fma(weights[c].offset(run), inputs[r], sums[r][c]);
          }
        }
      }
    }
  }

  // Leaves the team's totals in each of its threads.
  INLINE void add_up(threadgroup Shared& shared, int thread_index, int used) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < used; ++c) {
        sums[r][c] = reduce_lanes<Sum, 1, Team>(sums[r][c]);
        if (Team > 32 && thread_index % 32 == 0) {
          shared.sums[thread_index / 32][r][c] = sums[r][c];
        }
      }
    }
    if (Team > 32) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      const int first = thread_index / Team * (Team / 32);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int c = 0; c < used; ++c) {
          sums[r][c] = 0.0f;
          UNROLL for (int other = 0; other < Team / 32; ++other) {
            sums[r][c] += shared.sums[first + other][r][c];
          }
        }
      }
    }
  }

  // A pair of sums and their row's statistic. Indexing `sums` by a variable would move it out of
  // registers.
  INLINE float3 pick(int item) const {
    float3 picked = float3(0.0f);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < Columns; c += 2) {
        if (item == (r * Columns + c) / 2) {
          picked = float3(sums[r][c], sums[r][c + 1], sums[r][Columns]);
        }
      }
    }
    return picked;
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    const int batch = group.z;
    const int row = group.y * Rows;
    const int column = (group.x * (Threads / Team) + thread_index / Team) * Columns;
    const int member = thread_index % Team;

    Matvec tile = {};
    for (int chunk = member; chunk < operands.chunks(); chunk += Team) {
      tile.accumulate(operands, batch, row, column, chunk);
    }
    tile.add_up(shared, thread_index, operands.normalizes() ? width : Columns);

    for (int item = member; item < Rows * Columns / 2; item += Team) {
      const float3 picked = tile.pick(item);
      const int result_row = row + item / (Columns / 2);
      const int pair = column / 2 + item % (Columns / 2);
      if (result_row < operands.rows() && 2 * pair < operands.columns()) {
        const float scale = operands.row_scale(batch, result_row, picked.z);
        operands.store(batch, result_row, pair, picked.x * scale, picked.y * scale);
      }
    }
  }
};
