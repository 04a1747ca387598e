// A stretch of a matvec's input rows, made ready once for all the columns of a threadgroup.
//
// That work is converting to float, whatever was fused into the load, and two kinds of sum: of each
// slice, which the weights' offsets multiply, and a fused RMSNorm's of squares along the whole row.
// Any other fused norm needs its row's statistics before the first input is loaded.

#include "reduce.metal"

template <typename Chunk, int Rows, int Chunks, int Threads>
struct StagedRows {
  static constant constexpr int slices = Chunks * Chunk::slices;
  // Where that would leave half the threads with no slice, each half takes half the rows.
  static constant constexpr int halves =
      Rows > 1 && Threads % 64 == 0 && 2 * slices <= Threads ? 2 : 1;
  static constant constexpr int own_rows = Rows / halves;
  static constant constexpr int members = Threads / halves;                // that share a row
  static constant constexpr int share = (slices + members - 1) / members;  // of one thread
  static constant constexpr int simd_groups = ((slices < members ? slices : members) + 31) / 32;

  struct Shared {
    // Times the chunk's `input_factor`. An odd length spreads a chunk over the memory banks.
    float4 quads[Rows][2 * Chunk::slices][Chunks | 1];
    float sums[Rows][Chunks][Chunk::slices];
    float squares[simd_groups][Rows];
    long scratch[(Threads + 31) / 32];
  };

  float inputs[share][own_rows][8];
  float squares[own_rows];
  float statistics[Rows][2];

  template <typename Operands>
  INLINE void find_statistics(thread const Operands& operands, threadgroup Shared& shared,
                              int batch, int first_row, int thread_index) thread {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const int row = min(first_row + r, operands.rows() - 1);
      operands.find_statistics(batch, row, thread_index, shared.scratch, statistics[r]);
    }
  }

  // Stores what a fused prologue computes for other kernels too, if anything.
  template <typename Operands>
  INLINE void store_rows(thread const Operands& operands, int batch, int first_row,
                         int thread_index) thread {
    UNROLL for (int r = 0; r < Rows; ++r) {
      if (Rows == 1 || first_row + r < operands.rows()) {
        operands.store_row(batch, first_row + r, thread_index, statistics[r]);
      }
    }
  }

  // Indexing an array by a variable would move it out of registers.
  INLINE float2 statistics_of(int row) const thread {
    float2 picked = float2(statistics[0][0], statistics[0][1]);
    UNROLL for (int r = 1; r < Rows; ++r) {
      picked = select(picked, float2(statistics[r][0], statistics[r][1]), bool2(r == row));
    }
    return picked;
  }

  static INLINE int member_of(int thread_index) {
    return halves == 1 ? thread_index : uint(thread_index) % members;
  }

  static INLINE int row_of(int thread_index, int r) {
    return halves == 1 ? r : uint(thread_index) / members * own_rows + r;
  }

  // Threads that have no slice load the first one, as a branch would make each load wait its turn.
  template <typename Operands>
  INLINE void load(thread const Operands& operands, int batch, int first_row, int first_chunk,
                   int thread_index) thread {
    UNROLL for (int n = 0; n < share; ++n) {
      const int item = n * members + member_of(thread_index);
      const int slice = first_chunk * Chunk::slices + item;
      const bool exists =
          (slices % members == 0 || item < slices) &&
          (operands.chunks() % Chunks == 0 || slice < operands.chunks() * Chunk::slices);
      UNROLL for (int r = 0; r < own_rows; ++r) {
        const int own = row_of(thread_index, r);
        const int row =
            halves == 1 && r == 0 ? first_row : min(first_row + own, operands.rows() - 1);
        const float2 found = statistics_of(own);
        float known[2] = {found.x, found.y};
        operands.left(batch, row, exists ? slice : 0, inputs[n][r], known);
        squares[r] += operands.sums_squares() ? select(0.0f, known[0], exists) : 0.0f;
      }
    }
  }

  INLINE void put(threadgroup Shared& shared, int thread_index) const thread {
    UNROLL for (int n = 0; n < share; ++n) {
      const uint item = n * members + member_of(thread_index);
      const int chunk = item / Chunk::slices;
      const int slice = item % Chunk::slices;
      if (slices % members == 0 || item < slices) {
        UNROLL for (int r = 0; r < own_rows; ++r) {
          const int row = row_of(thread_index, r);
          UNROLL for (int quad = 0; quad < 2; ++quad) {
            float4 x;
            UNROLL for (int i = 0; i < 4; ++i) {
              x[i] = inputs[n][r][4 * quad + i] * Chunk::input_factor(4 * quad + i);
            }
            shared.quads[row][2 * slice + quad][chunk] = x;
          }
          shared.sums[row][chunk][slice] = sum_of_eight(inputs[n][r]);
        }
      }
    }
  }

  // After the last stretch is loaded.
  INLINE void put_squares(threadgroup Shared& shared, int thread_index) const thread {
    const int simd_group = member_of(thread_index) / 32;
    UNROLL for (int r = 0; r < own_rows; ++r) {
      const float sum = reduce_lanes<Sum, 1, Threads>(squares[r]);
      if (thread_index % 32 == 0 && simd_group < simd_groups) {
        shared.squares[simd_group][row_of(thread_index, r)] = sum;
      }
    }
  }

  static INLINE float sum_of_squares(threadgroup const Shared& shared, int r) {
    float sum = shared.squares[0][r];
    UNROLL for (int other = 1; other < simd_groups; ++other) {
      sum += shared.squares[other][r];
    }
    return sum;
  }
};
