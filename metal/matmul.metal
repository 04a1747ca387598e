// A matmul for many rows, on the GPU's 8x8 matrix instructions.
//
// A threadgroup owns `Rows` x `Columns` results. It stages `Depth` of both operands at a time in
// threadgroup memory as `T`, dequantizing on the way. Its SIMD groups form a `Down` x `Across` grid
// over the tile, and each keeps its part in fp32 registers.
//
// `Depth` is a multiple of 32, and a SIMD group's part a multiple of 8 each way. The grid is
// (column tiles, row tiles, batch). `Operands` pads the depth with zeros up to whole chunks.

#include "weights.metal"

template <typename Chunk, typename T, int Rows, int Columns, int Depth, int Down, int Across>
struct Matmul {
  static constant constexpr int threads = 32 * Down * Across;
  static constant constexpr int part_rows = Rows / Down;
  static constant constexpr int part_columns = Columns / Across;
  // The padding spreads a column over the memory banks.
  static constant constexpr int stride = Depth + 16 / int(sizeof(T));

  struct Shared {
    vec<T, 4> left[Rows * stride / 4];
    vec<T, 4> right[Columns * stride / 4];
    float results[Down * Across][8 * part_columns];
  };

  simdgroup_matrix<float, 8, 8> sums[part_rows / 8][part_columns / 8];

  static INLINE void put(threadgroup vec<T, 4>* line, int slice, thread const float* x) {
    line[2 * slice] = vec<T, 4>(T(x[0]), T(x[1]), T(x[2]), T(x[3]));
    line[2 * slice + 1] = vec<T, 4>(T(x[4]), T(x[5]), T(x[6]), T(x[7]));
  }

  template <typename Operands>
  static INLINE void stage_left(thread const Operands& operands, threadgroup Shared& shared,
                                int3 group, int first_slice, int thread_index) {
    UNROLL for (int first = 0; first < Rows * Depth / 8; first += threads) {
      const int line = (first + thread_index) / (Depth / 8);
      const int slice = (first + thread_index) % (Depth / 8);
      float x[8] = {};
      float unused[1];
      if (line < Rows) {
        if (first_slice + slice < operands.chunks() * Chunk::slices) {
          const int row = min(group.y * Rows + line, operands.rows() - 1);
          operands.left(group.z, row, first_slice + slice, x, unused);
        }
        put(shared.left + line * stride / 4, slice, x);
      }
    }
  }

  template <typename Operands>
  static INLINE void stage_right(thread const Operands& operands, threadgroup Shared& shared,
                                 int3 group, int first_chunk, int thread_index) {
    const int chunks = Depth / 8 / Chunk::slices;
    UNROLL for (int first = 0; first < Columns * chunks; first += threads) {
      const int line = (first + thread_index) / chunks;
      const int chunk = (first + thread_index) % chunks;
      Chunk weights = {};
      if (line < Columns) {
        if (first_chunk + chunk < operands.chunks()) {
          const int column = min(group.x * Columns + line, operands.columns() - 1);
          weights.load(operands, group.z, column, first_chunk + chunk);
        }
        UNROLL for (int slice = 0; slice < Chunk::slices; ++slice) {
          float x[8];
          UNROLL for (int i = 0; i < 8; ++i) {
            x[i] = weights.weight(slice * 8 + i);
          }
          put(shared.right + line * stride / 4, chunk * Chunk::slices + slice, x);
        }
      }
    }
  }

  INLINE void multiply(threadgroup const T* left, threadgroup const T* right) {
    UNROLL for (int k = 0; k < Depth; k += 8) {
      simdgroup_matrix<T, 8, 8> b[part_columns / 8];
      UNROLL for (int c = 0; c < part_columns / 8; ++c) {
        simdgroup_load(b[c], right + c * 8 * stride + k, stride, ulong2(0, 0), true);
      }
      UNROLL for (int r = 0; r < part_rows / 8; ++r) {
        simdgroup_matrix<T, 8, 8> a;
        simdgroup_load(a, left + r * 8 * stride + k, stride);
        UNROLL for (int c = 0; c < part_columns / 8; ++c) {
          simdgroup_multiply_accumulate(sums[r][c], a, b[c], sums[r][c]);
        }
      }
    }
  }

  // Which lane holds which element of a matrix is unspecified, so results pass through memory.
  template <typename Operands>
  INLINE void store(thread const Operands& operands, threadgroup float* results, int batch,
                    int first_row, int first_column, int lane) {
    UNROLL for (int r = 0; r < part_rows / 8; ++r) {
      UNROLL for (int c = 0; c < part_columns / 8; ++c) {
        simdgroup_store(sums[r][c], results + c * 8, part_columns);
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
      for (int item = 2 * lane; item < 8 * part_columns; item += 64) {
        const int row = first_row + r * 8 + item / part_columns;
        const int column = first_column + item % part_columns;
        if (row < operands.rows() && column < operands.columns()) {
          operands.store(batch, row, column / 2, results[item], results[item + 1]);
        }
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    const int simd_group = thread_index / 32;
    const int part_row = simd_group / Across * part_rows;
    const int part_column = simd_group % Across * part_columns;

    Matmul tile;
    UNROLL for (int r = 0; r < part_rows / 8; ++r) {
      UNROLL for (int c = 0; c < part_columns / 8; ++c) {
        tile.sums[r][c] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
      }
    }
    for (int slice = 0; slice < operands.chunks() * Chunk::slices; slice += Depth / 8) {
      stage_left(operands, shared, group, slice, thread_index);
      stage_right(operands, shared, group, slice / Chunk::slices, thread_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      tile.multiply(reinterpret_cast<threadgroup const T*>(shared.left) + part_row * stride,
                    reinterpret_cast<threadgroup const T*>(shared.right) + part_column * stride);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    tile.store(operands, shared.results[simd_group], group.z, group.y * Rows + part_row,
               group.x * Columns + part_column, thread_index % 32);
  }
};
