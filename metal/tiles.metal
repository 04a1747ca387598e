// Blocks of a matrix in threadgroup memory, where the GPU's 8x8 matrix instructions can load them.

#include "scalar.metal"

template <typename T, int Lines, int Length>
struct alignas(16) Tile {
  // The padding spreads a column over the memory banks.
  static constant constexpr int stride = Length + 16 / int(sizeof(T));

  vec<T, 4> quads[Lines * stride / 4];
};

// Writes elements 8 * slice to 8 * slice + 7 of a line.
template <typename T, int Lines, int Length>
INLINE void put_slice(threadgroup Tile<T, Lines, Length>& tile, int line, int slice,
                      thread const float* x) {
  const int quad = line * (Tile<T, Lines, Length>::stride / 4) + 2 * slice;
  tile.quads[quad] = vec<T, 4>(T(x[0]), T(x[1]), T(x[2]), T(x[3]));
  tile.quads[quad + 1] = vec<T, 4>(T(x[4]), T(x[5]), T(x[6]), T(x[7]));
}

// The 8x8 block whose corner is at (line, position).
template <bool Transposed, typename T, int Lines, int Length>
INLINE simdgroup_matrix<T, 8, 8> block_at(threadgroup const Tile<T, Lines, Length>& tile, int line,
                                          int position) {
  const int stride = Tile<T, Lines, Length>::stride;
  threadgroup const T* corner =
      reinterpret_cast<threadgroup const T*>(tile.quads + (line * (stride / 4) + position / 4));
  simdgroup_matrix<T, 8, 8> block;
  simdgroup_load(block, corner, stride, ulong2(0, 0), Transposed);
  return block;
}

INLINE simdgroup_matrix<float, 8, 8> zero_block() {
  return make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
}
