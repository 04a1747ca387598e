// Feeds the GPU's 8x8 matrix instructions, through threadgroup memory and each lane's elements.
//
// A lane is assumed to hold two neighbours in a line of a block, as in MLX's kernels. Metal does
// not say which two, so that is looked up. The order of a sum's terms is free, and is chosen to
// make loads wide: 32 of depth take four steps, and in step i position p of the blocks stands for
// element 4p + i.

#include "weights.metal"

struct Lane {
  int line;  // of a block, that this lane's two elements lie in
  int pair;  // of that line

  // `memory` is 64 floats that the SIMD group has to itself.
  static INLINE Lane find(threadgroup float* memory, int thread_index) {
    const int lane = thread_index % 32;
    memory[lane] = float(lane);
    memory[lane + 32] = float(lane + 32);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_matrix<float, 8, 8> positions;
    simdgroup_load(positions, memory);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    const uint first = uint(positions.thread_elements()[0]);
    return Lane{int(first / 8 % 8), int(first / 2 % 4)};
  }
};

template <typename T>
INLINE simdgroup_matrix<T, 8, 8> holding(T first, T second) {
  simdgroup_matrix<T, 8, 8> block;
  block.thread_elements()[0] = first;
  block.thread_elements()[1] = second;
  return block;
}

// A lane's part of 8 lines by 32 of depth, as either operand of a product.
template <typename T>
struct Fragment {
  vec<T, 4> first;
  vec<T, 4> second;

  INLINE simdgroup_matrix<T, 8, 8> step(int i) const thread {
    return holding<T>(first[i], second[i]);
  }
};

template <typename T, int Lines, int Length>
struct alignas(16) Tile {
  // The padding spreads a column over the memory banks.
  static constant constexpr int stride = (Length + 16 / int(sizeof(T))) / 4;

  vec<T, 4> quads[Lines * stride];
};

// The fragment with its corner at (line, position), whose lines become a product's rows.
template <typename T, int Lines, int Length>
INLINE Fragment<T> left_fragment(threadgroup const Tile<T, Lines, Length>& tile, Lane lane,
                                 int line, int position) {
  const int stride = Tile<T, Lines, Length>::stride;
  const int quad = (line + lane.line) * stride + position / 4 + 2 * lane.pair;
  return Fragment<T>{tile.quads[quad], tile.quads[quad + 1]};
}

// The same, with lines that become a product's columns.
template <typename T, int Lines, int Length>
INLINE Fragment<T> right_fragment(threadgroup const Tile<T, Lines, Length>& tile, Lane lane,
                                  int line, int position) {
  const int stride = Tile<T, Lines, Length>::stride;
  const int quad = (line + 2 * lane.pair) * stride + position / 4 + lane.line;
  return Fragment<T>{tile.quads[quad], tile.quads[quad + stride]};
}

// One thread's share of a tile's next contents, which it loads while the present ones are in use.
template <typename Chunk, typename T, int Lines, int Length, int Threads>
struct Share {
  static constant constexpr int chunks = Length / 8 / Chunk::slices;  // in a line
  static constant constexpr int count = (Lines * chunks + Threads - 1) / Threads;

  Chunk loaded[count];

  // The line and chunk of the n'th load. Neighbouring threads read neighbouring memory.
  static INLINE int2 place(int n, int thread_index, bool lines_are_adjacent) {
    const uint item = n * Threads + thread_index;
    if (lines_are_adjacent) {
      return int2(item % Lines, item / Lines);
    }
    return int2(item / chunks, item % chunks);
  }

  INLINE void put(threadgroup Tile<T, Lines, Length>& tile, int thread_index,
                  bool lines_are_adjacent) const thread {
    UNROLL for (int n = 0; n < count; ++n) {
      const int2 at = place(n, thread_index, lines_are_adjacent);
      const int first = at.x * Tile<T, Lines, Length>::stride + at.y * 2 * Chunk::slices;
      if (Lines * chunks % Threads == 0 || n * Threads + thread_index < Lines * chunks) {
        UNROLL for (int quad = 0; quad < 2 * Chunk::slices; ++quad) {
          vec<T, 4> weights;
          UNROLL for (int i = 0; i < 4; ++i) {
            weights[i] = T(loaded[n].weight(4 * quad + i));
          }
          tile.quads[first + quad] = weights;
        }
      }
    }
  }
};
