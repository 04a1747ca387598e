// A matmul for many rows, on the GPU's 8x8 matrix instructions.
//
// A threadgroup owns `Rows` x `Columns` results. It stages `Depth` of both operands at a time in
// threadgroup memory as `T`, dequantizing on the way, and loads the next stage while it multiplies.
// Its SIMD groups divide the rows `Down` ways, the columns `Across` ways and a stage's depth `Deep`
// ways, and each keeps its part in fp32 registers.
//
// `Depth` is a multiple of 32, and each part a multiple of 8. The grid is (column tiles, row tiles,
// batch). `Operands` pads the depth with zeros up to whole chunks.

#include "tiles.metal"
#include "weights.metal"

template <typename Chunk, typename T, int Rows, int Columns, int Depth, int Down, int Across,
          int Deep>
struct Matmul {
  static constant constexpr int threads = 32 * Down * Across * Deep;
  static constant constexpr int row_blocks = Rows / Down / 8;
  static constant constexpr int column_blocks = Columns / Across / 8;
  static constant constexpr int strip = 64 * column_blocks;  // results in 8 rows of a part
  static constant constexpr int slices = Depth / 8;
  static constant constexpr int chunks = slices / Chunk::slices;
  static constant constexpr int left_loads = (Rows * slices + threads - 1) / threads;
  static constant constexpr int right_loads = (Columns * chunks + threads - 1) / threads;

  struct Stage {
    Tile<T, Rows, Depth> left;
    Tile<T, Columns, Depth> right;
  };

  // The results leave through the same memory, a strip for each SIMD group.
  static constant constexpr int result_bytes = threads / 32 * strip * 4;
  static constant constexpr int bytes = sizeof(Stage) > result_bytes ? sizeof(Stage) : result_bytes;

  struct Shared {
    float4 memory[bytes / 16];
  };

  DenseChunk<T> next_left[left_loads];
  Chunk next_right[right_loads];
  simdgroup_matrix<float, 8, 8> sums[row_blocks][column_blocks];

  template <typename Operands>
  INLINE void load(thread const Operands& operands, int3 group, int stage, int thread_index) {
    UNROLL for (int n = 0; n < left_loads; ++n) {
      const int item = n * threads + thread_index;
      const int row = min(group.y * Rows + item / slices, operands.rows() - 1);
      const int slice = stage * slices + item % slices;
      if (slice < operands.chunks() * Chunk::slices) {
        float x[8];
        float unused[1];
        operands.left(group.z, row, slice, x, unused);
        next_left[n].set(x);
      } else {
        next_left[n] = DenseChunk<T>{};
      }
    }
    UNROLL for (int n = 0; n < right_loads; ++n) {
      const int item = n * threads + thread_index;
      const int column = min(group.x * Columns + item / chunks, operands.columns() - 1);
      const int chunk = stage * chunks + item % chunks;
      if (chunk < operands.chunks()) {
        next_right[n].load(operands, group.z, column, chunk);
      } else {
        next_right[n] = Chunk{};
      }
    }
  }

  template <typename Loaded, int Lines, int Loads>
  static INLINE void put(threadgroup Tile<T, Lines, Depth>& tile,
                         thread const Loaded (&next)[Loads], int thread_index) {
    const int length = slices / Loaded::slices;
    UNROLL for (int n = 0; n < Loads; ++n) {
      const int item = n * threads + thread_index;
      if (Lines * length % threads == 0 || item < Lines * length) {
        UNROLL for (int slice = 0; slice < Loaded::slices; ++slice) {
          float x[8];
          UNROLL for (int i = 0; i < 8; ++i) {
            x[i] = next[n].weight(slice * 8 + i);
          }
          put_slice(tile, item / length, item % length * Loaded::slices + slice, x);
        }
      }
    }
  }

  INLINE void multiply(threadgroup const Stage& stage, int row, int column, int first) {
    UNROLL for (int k = 0; k < Depth / Deep; k += 8) {
      simdgroup_matrix<T, 8, 8> right[column_blocks];
      UNROLL for (int c = 0; c < column_blocks; ++c) {
        right[c] = block_at<true>(stage.right, column + 8 * c, first + k);
      }
      UNROLL for (int r = 0; r < row_blocks; ++r) {
        const simdgroup_matrix<T, 8, 8> left = block_at<false>(stage.left, row + 8 * r, first + k);
        UNROLL for (int c = 0; c < column_blocks; ++c) {
          simdgroup_multiply_accumulate(sums[r][c], left, right[c], sums[r][c]);
        }
      }
    }
  }

  static INLINE void wait_for_layers() {
    if (Deep > 1) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
    } else {
      simdgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // Which lane holds which element of a block is unspecified, so results pass through memory. The
  // `Deep` SIMD groups that share a part have neighbouring strips, and add them up together.
  template <typename Operands>
  INLINE void store(thread const Operands& operands, threadgroup float* strips, int batch,
                    int first_row, int first_column, int member) {
    ROLLED for (int r = 0; r < row_blocks; ++r) {
      UNROLL for (int block = 0; block < row_blocks * column_blocks; ++block) {
        if (block / column_blocks == r) {
          simdgroup_store(sums[block / column_blocks][block % column_blocks],
                          strips + member / 32 * strip + block % column_blocks * 8, strip / 8);
        }
      }
      wait_for_layers();
      for (int item = 2 * member; item < strip; item += 64 * Deep) {
        float2 pair = float2(0.0f);
        UNROLL for (int layer = 0; layer < Deep; ++layer) {
          pair += *reinterpret_cast<threadgroup const float2*>(strips + layer * strip + item);
        }
        const int row = first_row + 8 * r + item / (strip / 8);
        const int column = first_column + item % (strip / 8);
        if (row < operands.rows() && column < operands.columns()) {
          operands.store(batch, row, column / 2, pair.x, pair.y);
        }
      }
      wait_for_layers();
    }
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    threadgroup Stage& stage = *reinterpret_cast<threadgroup Stage*>(shared.memory);
    const int part = thread_index / (32 * Deep);
    const int member = thread_index % (32 * Deep);
    const int row = part / Across * (8 * row_blocks);
    const int column = part % Across * (8 * column_blocks);
    const int stages = (operands.chunks() + chunks - 1) / chunks;

    Matmul tile;
    UNROLL for (int block = 0; block < row_blocks * column_blocks; ++block) {
      tile.sums[block / column_blocks][block % column_blocks] = zero_block();
    }
    tile.load(operands, group, 0, thread_index);
    ROLLED for (int next = 1; next <= stages; ++next) {
      put(stage.left, tile.next_left, thread_index);
      put(stage.right, tile.next_right, thread_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      tile.load(operands, group, next, thread_index);
      tile.multiply(stage, row, column, member / 32 * (Depth / Deep));
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    threadgroup float* strips = reinterpret_cast<threadgroup float*>(shared.memory);
    tile.store(operands, strips + part * Deep * strip, group.z, group.y * Rows + row,
               group.x * Columns + column, member);
  }
};
