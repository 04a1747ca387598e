// Feeds the GPU's 8x8 matrix instructions, through threadgroup memory and each lane's elements.
//
// A lane is assumed to hold two neighbours in a line of a block, as in MLX's kernels. Metal does
// not say which two, so that is looked up. The order of a sum's terms is free, and is chosen to
// make loads wide and to keep a lane's two elements side by side: 32 of depth take four steps, and
// in step i position 2j + h of the blocks stands for element 8j + 2i + h.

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

// M1 and M2 only emulate bfloat, and multiply floats about as fast as halves.
template <typename T>
using Factor = conditional_t<is_same_v<T, bfloat>, float, T>;

template <typename T>
INLINE simdgroup_matrix<Factor<T>, 8, 8> holding(T first, T second) {
  simdgroup_matrix<Factor<T>, 8, 8> block;
  block.thread_elements()[0] = Factor<T>(first);
  block.thread_elements()[1] = Factor<T>(second);
  return block;
}

// A lane's two elements for each of four steps.
template <typename T>
struct Fragment {
  vec<T, 4> quads[2];

  INLINE simdgroup_matrix<Factor<T>, 8, 8> step(int i) const thread {
    return holding<T>(quads[i / 2][i % 2 * 2], quads[i / 2][i % 2 * 2 + 1]);
  }
};

// `Lines` lines of `Length` elements. If `Weave` is 1, they are the rows of a product, and a slice
// is a fragment. If it is 2, they are its columns, and the slices of two lines are interleaved into
// two fragments: one of their even elements and one of their odd.
template <typename T, int Lines, int Length, int Weave>
struct alignas(16) Tile {
  // Each 32 of depth lie together, so that a SIMD group reads consecutive memory. The padding
  // spreads what neighbouring threads touch over the memory banks.
  static constant constexpr int line_stride = Weave == 1 ? 4 : 10;
  static constant constexpr int span_stride = Lines / Weave * line_stride + (Weave == 1 ? 4 : 1);

  vec<T, 4> quads[Length / 32 * span_stride * 2];

  // The first quad of a fragment, which is numbered along its line, or pair of lines.
  static INLINE int start(int line, int number) {
    const int span = uint(number) / (4 * Weave);
    return 2 * (span * span_stride + line * line_stride + uint(number) % (4 * Weave));
  }
};

// A lane's part of 8 lines by 32 of depth, with their corner at (line, position) of what follows
// the first `skipped_spans`. It is two quads, for two steps each.
template <typename T, int Lines, int Length, int Weave>
INLINE threadgroup const vec<T, 4>* quads_of(threadgroup const Tile<T, Lines, Length, Weave>& tile,
                                             Lane lane, int line, int position,
                                             int skipped_spans = 0) {
  typedef Tile<T, Lines, Length, Weave> Staged;
  const int own =
      Weave == 1 ? Staged::start(lane.line, lane.pair) : Staged::start(lane.pair, lane.line);
  const int quad = Staged::start(line / Weave, position / 8 * Weave) +
                   (own + 2 * Staged::span_stride * skipped_spans);
  return &tile.quads[quad];
}

template <typename T, int Lines, int Length, int Weave>
INLINE Fragment<T> fragment_of(threadgroup const Tile<T, Lines, Length, Weave>& tile, Lane lane,
                               int line, int position, int skipped_spans = 0) {
  threadgroup const vec<T, 4>* quads = quads_of(tile, lane, line, position, skipped_spans);
  return Fragment<T>{{quads[0], quads[1]}};
}

// One thread's share of a tile's next contents, which it loads while the present ones are in use.
template <typename Chunk, typename T, int Lines, int Length, int Weave, int Threads>
struct Share {
  typedef Tile<T, Lines, Length, Weave> Staged;

  static constant constexpr int chunks = Length / 8 / Chunk::slices;  // in a line
  // This many threads load the same chunk, and each decodes a piece of it.
  static constant constexpr int pieces = Chunk::pieces;
  static constant constexpr int items = Lines / Weave * chunks * pieces;
  static constant constexpr int count = (items + Threads - 1) / Threads * Weave;
  static constant constexpr int fragments = Weave * Chunk::slices / pieces;  // in an item

  Chunk loaded[count];

  // The line and chunk of the n'th load. Neighbouring threads read neighbouring memory. Those
  // that are left over repeat the first loads.
  static INLINE int2 place(int n, int thread_index, bool lines_are_adjacent) {
    const uint item = uint(n / Weave * Threads + thread_index) % items / pieces;
    if (lines_are_adjacent) {
      return int2(item % (Lines / Weave) * Weave + n % Weave, item / (Lines / Weave));
    }
    return int2(item / chunks * Weave + n % Weave, item % chunks);
  }

  // Elements `i` and `i + 1` of the fragments that some lines' pieces make.
  static INLINE vec<T, 2> pair(thread const Chunk* lines, int i, bool is_all_half) {
    if (Weave == 1) {
      return vec<T, 2>(T(lines[0].weight(i)), T(lines[0].weight(i + 1)));
    }
    const int element = i / 16 * 8 + i % 8 + i / 8 % 2;
    return Chunk::template pair<T>(lines[0], element, lines[Weave - 1], element, is_all_half);
  }

  INLINE void put(threadgroup Staged& tile, int thread_index, bool lines_are_adjacent,
                  bool is_all_half) thread {
    const int piece = uint(thread_index) % pieces;
    UNROLL for (int n = 0; n < count; n += Weave) {
      if (items % Threads == 0 || n / Weave * Threads + thread_index < items) {
        UNROLL for (int line = n; line < n + Weave; ++line) {
          loaded[line].bring_to_front(piece);
        }
        const int2 at = place(n, thread_index, lines_are_adjacent);
        const int first = Staged::start(at.x / Weave, (at.y * pieces + piece) * fragments);
        UNROLL for (int quad = 0; quad < 2 * fragments; ++quad) {
          tile.quads[first + quad] = vec<T, 4>(pair(loaded + n, 4 * quad, is_all_half),
                                               pair(loaded + n, 4 * quad + 2, is_all_half));
        }
      }
    }
  }
};
