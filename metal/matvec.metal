// A matmul for one row or a few, where reading the weights is all the cost.
//
// A team of `Team` threads owns `Rows` x `Columns` results, and its threads take turns along the
// depth, a chunk at a time. Each weight is unpacked once for all the rows. A scale is applied once
// to its run's sum, and an offset to the run's sum of inputs.
//
// Runs are added up as `Total`: an integer type keeps a sum of integer products exact.
//
// `Rows`, `Columns` and `Team` are powers of two, `Columns` is at least 2, and `Team` divides
// `Threads`. The grid is (column tiles, row tiles, batch). `Operands` pads the depth with zeros up
// to whole chunks.

#include "reduce.metal"
#include "weights.metal"

template <typename Chunk, typename Total, int Rows, int Columns, int Team, int Threads>
struct Matvec {
  static constant constexpr int pairs = Rows * Columns / 2;
  static constant constexpr int lanes = Team < 32 ? Team : 32;  // of a team, in one SIMD group
  static constant constexpr int owners = pairs < lanes ? pairs : lanes;
  static constant constexpr int owned_pairs = pairs / owners;
  static constant constexpr int width = Columns < 4 ? 2 : 4;

  typedef vec<float, width> Floats;  // of neighbouring columns

  struct Shared {
    Total sums[Team > 32 ? Threads / 32 : 1][Rows * Columns];
    float statistics[Team > 32 ? Threads / 32 : 1][Rows];
  };

  Total sums[Rows * Columns];
  float statistics[Rows];  // what a fused normalization adds up along each row

  template <typename Operands>
  INLINE void accumulate(thread const Operands& operands, int batch, int row, int column,
                         int chunk) thread {
    // Where no tile is partial, the columns' addresses differ by constants.
    const bool is_whole = operands.columns() % Columns == 0;
    const int first = min(column, operands.columns() - (is_whole ? Columns : 1));
    Chunk weights[Columns];
    UNROLL for (int c = 0; c < Columns; ++c) {
      const int own = is_whole ? first + c : min(first + c, operands.columns() - 1);
      weights[c].load(operands, batch, own, chunk);
    }
    typename Chunk::template Bundle<width> bundles[Columns / width];
    UNROLL for (int c = 0; c < Columns / width; ++c) {
      bundles[c].set(weights + c * width);
    }
    UNROLL for (int run = 0; run < Chunk::slices / Chunk::run_slices; ++run) {
      // A small matrix, which gets the narrowest tile, is bound by latency. A zero that depends on
      // the scale and offset makes the compiler load them with the codes, in one trip to memory.
      Floats products[Rows][Columns / width];
      UNROLL for (int i = 0; i < Rows * Columns; ++i) {
        const int c = i % Columns;
        const float zero = 0.0f * weights[c].scale(run) * weights[c].offset(run);
        products[i / Columns][c / width][c % width] = Columns == 2 ? zero : 0.0f;
      }
      float inputs[Rows] = {};
      UNROLL for (int step = 0; step < Chunk::run_slices; ++step) {
        const int slice = run * Chunk::run_slices + step;
        float x[Rows][8];
        UNROLL for (int r = 0; r < Rows; ++r) {
          float statistic[1];
          const int input_row = r == 0 ? row : min(row + r, operands.rows() - 1);
          operands.left(batch, input_row, chunk * Chunk::slices + slice, x[r], statistic);
          statistics[r] += statistic[0];
          inputs[r] += sum_of_eight(x[r]);
        }
        UNROLL for (int i = 0; i < 8; ++i) {
          UNROLL for (int c = 0; c < Columns / width; ++c) {
            const Floats codes = bundles[c].codes(slice * 8 + i);
            UNROLL for (int r = 0; r < Rows; ++r) {
              products[r][c] = codes * x[r][i] + products[r][c];
            }
          }
        }
      }
      UNROLL for (int i = 0; i < Rows * Columns; ++i) {
        const int r = i / Columns;
        const int c = i % Columns;
        const float scaled = weights[c].scale(run) * products[r][c / width][c % width];
        sums[i] +=
            Total(Chunk::is_quantized ? fma(weights[c].offset(run), inputs[r], scaled) : scaled);
      }
    }
  }

  // Adds up over a team's lanes. At each step a lane hands half of its sums to its partner, so the
  // whole costs about one exchange for each sum. Lane `n` ends with the n'th share of the pairs,
  // counted modulo `owners`, at the front of `sums`.
  INLINE void add_up_lanes(int lane) thread {
    UNROLL for (int distance = owners / 2; distance > 0; distance /= 2) {
      const int kept = 2 * owned_pairs * distance;
      const bool is_upper = (lane & distance) != 0;
      UNROLL for (int i = 0; i < Rows * Columns / 2; ++i) {
        if (i < kept) {
          const Total lower = sums[i];
          const Total upper = sums[i + kept];
          sums[i] =
              select(lower, upper, is_upper) + exchange(select(upper, lower, is_upper), distance);
        }
      }
    }
    UNROLL for (int i = 0; i < 2 * owned_pairs; ++i) {
      sums[i] = reduce_lanes<Sum, owners, lanes>(sums[i]);
    }
  }

  // Gathers the sums of a team's other SIMD groups in its first one.
  INLINE void add_up_simd_groups(threadgroup Shared& shared, int thread_index,
                                 bool normalizes) thread {
    const int simd_group = thread_index / 32;
    const int first = thread_index % owners * 2 * owned_pairs;
    if (thread_index % 32 < owners) {
      UNROLL for (int i = 0; i < 2 * owned_pairs; ++i) {
        shared.sums[simd_group][first + i] = sums[i];
      }
    }
    if (normalizes && thread_index % 32 == 0) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        shared.statistics[simd_group][r] = statistics[r];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (thread_index % Team < owners) {
      UNROLL for (int other = 1; other < Team / 32; ++other) {
        UNROLL for (int i = 0; i < 2 * owned_pairs; ++i) {
          sums[i] += shared.sums[simd_group + other][first + i];
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          statistics[r] += normalizes ? shared.statistics[simd_group + other][r] : 0.0f;
        }
      }
    }
  }

  // Indexing an array by a variable would move it out of registers.
  template <int Count, int Stride, typename T>
  static INLINE float pick(thread const T* array, int position) {
    T picked = array[0];
    UNROLL for (int i = 1; i < Count; ++i) {
      picked = select(picked, array[i * Stride], position == i);
    }
    return float(picked);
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
    tile.add_up_lanes(member);
    if (operands.normalizes()) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        tile.statistics[r] = reduce_lanes<Sum, 1, lanes>(tile.statistics[r]);
      }
    }
    if (Team > 32) {
      tile.add_up_simd_groups(shared, thread_index, operands.normalizes());
    }

    ROLLED for (int i = 0; i < owned_pairs && member < owners; ++i) {
      const int r = (member * owned_pairs + i) / (Columns / 2);
      const int pair = column / 2 + (member * owned_pairs + i) % (Columns / 2);
      if ((Rows == 1 || row + r < operands.rows()) && 2 * pair < operands.columns()) {
        const float scale = operands.row_scale(batch, row + r, pick<Rows, 1>(tile.statistics, r));
        operands.store(batch, row + r, pair, scale * pick<owned_pairs, 2>(tile.sums, i),
                       scale * pick<owned_pairs, 2>(tile.sums + 1, i));
      }
    }
  }
};
