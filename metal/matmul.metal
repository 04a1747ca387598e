// A matmul for many rows, on the GPU's 8x8 matrix instructions.
//
// A threadgroup owns `Rows` x `Columns` results. It stages `Depth` of both operands at a time in
// threadgroup memory as `T`, dequantizing on the way, and may load the next while it multiplies.
// Its SIMD groups divide the rows `Down` ways, the columns `Across` ways and a stage's depth `Deep`
// ways, and each keeps its part in fp32 registers. Loading ahead costs registers. With a `Prefetch`
// of 1 the compiler may put those loads off, and with 2 it is kept from that. With 0 nothing is
// loaded ahead, and as little as possible is held, which leaves room for twice the sums; a SIMD
// group whose rows are all past the end then multiplies nothing.
//
// If `Total` is an integer type, the operands are integers of at most 8 bits. fp32 holds a sum of
// 256 such products exactly, and after that many it is moved into a `Total`.
//
// A part is a multiple of 8 down and across, and of 32 deep. The grid is (column tiles, row tiles,
// batch). `Operands` pads the depth with zeros up to whole chunks.

#include "reduce.metal"
#include "staged_product.metal"

template <typename Chunk, typename Total, typename T, int Rows, int Columns, int Depth, int Down,
          int Across, int Deep, int Prefetch>
struct Matmul {
  static constant constexpr bool is_exact = Total(0.5f) == 0;
  static constant constexpr int threads = 32 * Down * Across * Deep;
  static constant constexpr int row_blocks = Rows / Down / 8;
  static constant constexpr int column_blocks = Columns / Across / 8;
  static constant constexpr int strip = 64 * column_blocks;  // results in 8 rows of a part
  static constant constexpr int turns = (column_blocks + Deep - 1) / Deep;  // to read out a strip
  static constant constexpr int held_quads = Prefetch == 0 ? 1 : 2;  // of a fragment, at a time

  typedef NextStage<Chunk, T, Rows, Columns, Depth, 2, threads> Next;
  typedef typename Next::Stage Stage;

  // The results leave through the same memory, a strip for each SIMD group.
  static constant constexpr int result_bytes = threads / 32 * strip * 4;
  static constant constexpr int bytes = sizeof(Stage) > result_bytes ? sizeof(Stage) : result_bytes;

  struct Shared {
    float4 memory[bytes / 16];
    float layout[threads / 32][64];
  };

  Next next;
  simdgroup_matrix<float, 8, 8> sums[row_blocks][column_blocks];

  static INLINE Fragment<T> part_of(threadgroup const vec<T, 4>* quads) {
    return Fragment<T>{{quads[0], quads[held_quads - 1]}};
  }

  INLINE void multiply(threadgroup const Stage& stage, Lane lane, int row, int column,
                       int first) thread {
    UNROLL for (int quad = 0; quad < Depth / Deep / 16; quad += held_quads) {
      const int position = first + quad / 2 * 32;
      Fragment<T> b[column_blocks];
      UNROLL for (int c = 0; c < column_blocks; ++c) {
        b[c] = part_of(quads_of(stage.right, lane, column + 8 * c, position) + quad % 2);
      }
      UNROLL for (int r = 0; r < row_blocks; ++r) {
        const Fragment<T> a = part_of(quads_of(stage.left, lane, row + 8 * r, position) + quad % 2);
        UNROLL for (int i = 0; i < 2 * held_quads; ++i) {
          UNROLL for (int c = 0; c < column_blocks; ++c) {
            simdgroup_multiply_accumulate(sums[r][c], a.step(i), b[c].step(i), sums[r][c]);
          }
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

  // Stores the sums, or adds them to `totals` if more are to come. They pass through memory, so
  // that the generated stores appear once in the code. The `Deep` SIMD groups that share a
  // part have neighbouring strips, and add them up together.
  //
  // Each trip selects its `sums` with `>=`, and takes the front of `totals`. Were they picked by
  // the trip's number, Apple's compiler would keep them on the stack.
  template <typename Operands>
  INLINE void drain(thread const Operands& operands, threadgroup float* strips, int3 corner,
                    int member, thread vec<Total, 2>* totals, bool is_last) thread {
    ROLLED for (int r = 0; r < row_blocks; ++r) {
      UNROLL for (int c = 0; c < column_blocks; ++c) {
        simdgroup_matrix<float, 8, 8> block = sums[0][c];
        UNROLL for (int later = 1; later < row_blocks; ++later) {
          UNROLL for (int i = 0; i < 2; ++i) {
            block.thread_elements()[i] =
                select(float(block.thread_elements()[i]),
                       float(sums[later][c].thread_elements()[i]), r >= later);
          }
        }
        simdgroup_store(block, strips + member / 32 * strip + c * 8, strip / 8);
      }
      wait_for_layers();
      ROLLED for (int turn = 0; turn < turns; ++turn) {
        const int item = 2 * member + 64 * Deep * turn;
        vec<Total, 2> pair = is_exact ? totals[0] : vec<Total, 2>(0);
        if (column_blocks % Deep == 0 || item < strip) {
          UNROLL for (int layer = 0; layer < Deep; ++layer) {
            threadgroup const float* part = strips + layer * strip + item;
            pair += vec<Total, 2>(*reinterpret_cast<threadgroup const float2*>(part));
          }
          const int row = corner.y + 8 * r + item / (strip / 8);
          const int column = corner.x + item % (strip / 8);
          if (is_last && row < operands.rows() && column < operands.columns()) {
            operands.store(corner.z, row, column / 2, float(pair.x), float(pair.y));
          }
        }
        if (is_exact) {
          UNROLL for (int later = 1; later < row_blocks * turns; ++later) {
            totals[later - 1] = totals[later];
          }
          totals[row_blocks * turns - 1] = pair;
        }
      }
      wait_for_layers();
    }
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    const int part = thread_index / (32 * Deep);
    const int member = thread_index % (32 * Deep);
    const int row = part / Across * (8 * row_blocks);
    const int column = part % Across * (8 * column_blocks);
    const int3 corner = int3(group.x * Columns + column, group.y * Rows + row, group.z);
    const int first = member / 32 * (Depth / Deep);
    const int stages = Next::stages(operands);
    threadgroup Stage& stage = *reinterpret_cast<threadgroup Stage*>(shared.memory);
    threadgroup float* strips = reinterpret_cast<threadgroup float*>(shared.memory);

    Matmul tile;
    vec<Total, 2> totals[row_blocks * turns] = {};
    if (Prefetch > 0) {
      tile.next.load(operands, group, 0, thread_index);
    }
    const Lane lane = Lane::find(shared.layout[thread_index / 32], thread_index);
    for (int done = 0;;) {
      UNROLL for (int block = 0; block < row_blocks * column_blocks; ++block) {
        tile.sums[block / column_blocks][block % column_blocks] = holding(0.0f, 0.0f);
      }
      const int end = is_exact ? min(done + 256 * Deep / Depth, stages) : stages;
      ROLLED for (; done < end; ++done) {
        if (Prefetch == 0) {
          tile.next.pass_through(operands, stage, group, done, thread_index);
          threadgroup_barrier(mem_flags::mem_threadgroup);
          if (corner.y < operands.rows()) {
            tile.multiply(stage, lane, row, column, first);
          }
        } else {
          tile.next.put(operands, stage, thread_index);
          threadgroup_barrier(mem_flags::mem_threadgroup);
          tile.next.load(operands, group, done + 1, thread_index);
          if (Prefetch > 1) {
            issue_loads<threads>();
          }
          tile.multiply(stage, lane, row, column, first);
          threadgroup_barrier(mem_flags::mem_threadgroup);
        }
      }
      if (Prefetch == 0) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
      }
      const bool is_last = !is_exact || done == stages;
      tile.drain(operands, strips + part * Deep * strip, corner, member, totals, is_last);
      if (is_last) {
        return;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }
};
