// A matmul for one row or a few, where reading the weights is all the cost.
//
// A team of `Team` threads owns `Rows` x `Columns` results, and its threads take turns along the
// depth, a chunk at a time. The inputs are staged for `Turns` turns at a time. Each weight is
// unpacked once for all the rows. A scale is applied once to its run's sum, and an offset to the
// run's sum of inputs.
//
// Runs are added up as `Total`: an integer type keeps a sum of integer products exact.
//
// `Rows`, `Columns` and `Team` are powers of two, `Columns` is at least 2, and `Team` divides
// `Threads`. The grid is (column tiles, row tiles, batch). `Operands` pads the depth with zeros up
// to whole chunks.

#include "staged_rows.metal"
#include "weights.metal"

template <typename Chunk, typename Total, int Rows, int Columns, int Team, int Threads, int Turns>
struct Matvec {
  static constant constexpr int lanes = Team < 32 ? Team : 32;  // of a team, in one SIMD group
  static constant constexpr int pairs = Rows * Columns / 2;
  static constant constexpr int owners = pairs < lanes ? pairs : lanes;
  static constant constexpr int owned_pairs = pairs / owners;
  static constant constexpr int width = Columns < 4 ? 2 : 4;
  static constant constexpr int stage_chunks = Team * Turns;

  typedef vec<float, width> Floats;  // of neighbouring columns
  typedef StagedRows<Chunk, Rows, stage_chunks, Threads> Inputs;

  struct Shared {
    typename Inputs::Shared inputs;
    Total sums[Team > 32 ? Threads / 32 : 1][Rows * Columns];
  };

  struct Place {
    int batch;
    int row;     // the team's first
    int column;  // the team's first
    int member;  // of the team
  };

  Inputs inputs;
  Chunk weights[Columns];
  bool weights_exist;  // past the end the last ones are loaded again, and do not count
  Total sums[Rows * Columns];

  template <typename Operands>
  INLINE void load(thread const Operands& operands, Place at, int first_chunk) thread {
    weights_exist = operands.chunks() % Team == 0 || first_chunk + at.member < operands.chunks();
    const int chunk = weights_exist ? first_chunk + at.member : operands.chunks() - 1;
    // Where no tile is partial, the columns' addresses differ by constants.
    const bool is_whole = operands.columns() % Columns == 0;
    const int first = min(at.column, operands.columns() - (is_whole ? Columns : 1));
    UNROLL for (int c = 0; c < Columns; ++c) {
      const int column = is_whole ? first + c : min(first + c, operands.columns() - 1);
      weights[c].load(operands, at.batch, column, chunk);
    }
  }

  template <int Used>
  INLINE void accumulate(threadgroup const typename Inputs::Shared& staged, int chunk) thread {
    typename Chunk::template Bundle<width> bundles[Columns / width];
    UNROLL for (int c = 0; c < Columns / width; ++c) {
      bundles[c].set(weights + c * width);
    }
    UNROLL for (int run = 0; run < Chunk::slices / Chunk::run_slices; ++run) {
      const int first = run * Chunk::run_slices;
      Floats products[Used][Columns / width] = {};
      UNROLL for (int quad = 2 * first; quad < 2 * (first + Chunk::run_slices); ++quad) {
        float4 x[Used];
        UNROLL for (int r = 0; r < Used; ++r) {
          x[r] = staged.quads[r][quad][chunk];
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          UNROLL for (int c = 0; c < Columns / width; ++c) {
            const Floats codes = bundles[c].codes(4 * quad + i);
            UNROLL for (int r = 0; r < Used; ++r) {
              products[r][c] = fma(codes, Floats(x[r][i]), products[r][c]);
            }
          }
        }
      }
      UNROLL for (int r = 0; r < Used; ++r) {
        float input_sum = staged.sums[r][chunk][first];
        UNROLL for (int slice = 1; slice < Chunk::run_slices; ++slice) {
          input_sum += staged.sums[r][chunk][first + slice];
        }
        UNROLL for (int c = 0; c < Columns; ++c) {
          float sum = weights[c].scale(run) * products[r][c / width][c % width];
          sum = Chunk::has_offsets ? fma(weights[c].offset(run), input_sum, sum) : sum;
          sums[r * Columns + c] += Total(select(0.0f, sum, weights_exist));
        }
      }
    }
  }

  // Multiplies the first `Used` rows by the `length` chunks from `first`, whose inputs are staged.
  template <int Used, typename Operands>
  INLINE void take_turns(thread const Operands& operands, threadgroup Shared& shared, Place at,
                         int first, int length) thread {
    ROLLED for (int done = Team;; done += Team) {
      accumulate<Used>(shared.inputs, done - Team + at.member);
      if (Turns == 1 || done >= length) {
        return;
      }
      load(operands, at, first + done);
    }
  }

  // Takes in the chunks from `first` that one staging of the inputs covers.
  template <typename Operands>
  INLINE void absorb(thread const Operands& operands, threadgroup Shared& shared, Place at,
                     int first, int thread_index) thread {
    const int length = min(operands.chunks() - first, int(stage_chunks));
    if (operands.statistics() > 0) {
      // The weights are on their way meanwhile.
      load(operands, at, first);
      if (first == 0) {
        inputs.find_statistics(operands, shared.inputs, at.batch, at.row, thread_index);
      }
      inputs.load(operands, at.batch, at.row, first, thread_index);
    } else {
      inputs.load(operands, at.batch, at.row, first, thread_index);
      load(operands, at, first);
    }
    if (first > 0) {
      wait_for_threadgroup<Threads>();
    } else {
      issue_loads<Threads>();
    }
    inputs.put(shared.inputs, thread_index);
    if (operands.sums_squares() && first + length == operands.chunks()) {
      inputs.put_squares(shared.inputs, thread_index);
    }
    wait_for_threadgroup<Threads>();
    const bool is_first_threadgroup = at.column < Threads / Team * Columns;
    if (operands.statistics() > 0 && first == 0 && is_first_threadgroup) {
      inputs.store_rows(operands, at.batch, at.row, thread_index);
    }
    // From about four rows arithmetic takes longer than reading, so absent rows are left out.
    const bool is_last = operands.rows() <= Rows || at.row + Rows >= operands.rows();
    const int used = is_last ? (operands.rows() - 1) % Rows + 1 : Rows;
    if (Rows == 4 && used <= 2) {
      take_turns<(Rows == 4 ? 2 : Rows)>(operands, shared, at, first, length);
    } else if (Rows == 4 && used == 3) {
      take_turns<(Rows == 4 ? 3 : Rows)>(operands, shared, at, first, length);
    } else {
      take_turns<Rows>(operands, shared, at, first, length);
    }
  }

  // Gathers the sums of a team's other SIMD groups in its first one.
  INLINE void add_up_simd_groups(threadgroup Shared& shared, int thread_index) thread {
    const int simd_group = thread_index / 32;
    const int first = thread_index % owners * 2 * owned_pairs;
    if (thread_index % 32 < owners) {
      UNROLL for (int i = 0; i < 2 * owned_pairs; ++i) {
        shared.sums[simd_group][first + i] = sums[i];
      }
    }
    wait_for_threadgroup<Threads>();
    if (thread_index % Team < owners) {
      UNROLL for (int other = 1; other < Team / 32; ++other) {
        UNROLL for (int i = 0; i < 2 * owned_pairs; ++i) {
          sums[i] += shared.sums[simd_group + other][first + i];
        }
      }
    }
  }

  // Indexing an array by a variable would move it out of registers.
  INLINE float pick(int pair, int side) const thread {
    Total picked = sums[side];
    UNROLL for (int i = 1; i < owned_pairs; ++i) {
      picked = select(picked, sums[2 * i + side], pair == i);
    }
    return float(picked);
  }

  // A sum of codes times huge inputs overflows before its scale is applied. One thread then adds up
  // the weights themselves, which is slow, but leaves the usual path without a test in its loop.
  template <typename Operands>
  static INLINE float2 add_up_again(thread const Operands& operands, int batch, int row, int pair,
                                    float2 statistics) {
    float2 sums = float2(0.0f);
    ROLLED for (int item = 0; item < 2 * operands.chunks() * Chunk::slices; ++item) {
      const int slice = item / 2;
      const int column = min(2 * pair + item % 2, operands.columns() - 1);
      Chunk chunk;
      chunk.load(operands, batch, column, slice / Chunk::slices);
      float x[8];
      float known[2] = {statistics.x, statistics.y};
      operands.left(batch, row, slice, x, known);
      UNROLL for (int i = 0; i < 8; ++i) {
        float weight = chunk.weight(i);
        UNROLL for (int other = 1; other < Chunk::slices; ++other) {
          weight = select(weight, chunk.weight(8 * other + i), slice % Chunk::slices == other);
        }
        sums.x = fma(weight, x[i], sums.x);
      }
      sums = float2(sums.y, sums.x);  // the two columns take turns in front
    }
    return sums;
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    const int column = (group.x * (Threads / Team) + thread_index / Team) * Columns;
    const Place at = {group.z, group.y * Rows, column, thread_index % Team};

    Matvec tile = {};
    ROLLED for (int first = 0; first < operands.chunks(); first += stage_chunks) {
      tile.absorb(operands, shared, at, first, thread_index);
    }
    deal_out_sums<Rows * Columns, owners, 1, lanes>(tile.sums, at.member);
    if (Team > 32) {
      tile.add_up_simd_groups(shared, thread_index);
    }

    ROLLED for (int i = 0; i < owned_pairs && at.member < owners; ++i) {
      const int r = (at.member * owned_pairs + i) / (Columns / 2) % Rows;
      const int pair = column / 2 + (at.member * owned_pairs + i) % (Columns / 2);
      if ((Rows == 1 || at.row + r < operands.rows()) && 2 * pair < operands.columns()) {
        const float squares =
            operands.sums_squares() ? Inputs::sum_of_squares(shared.inputs, r) : 0.0f;
        const float scale = operands.row_scale(at.batch, at.row + r, squares);
        float2 sums = float2(tile.pick(i, 0), tile.pick(i, 1));
        // No half is that large, and the path costs registers even where it is never taken.
        if (Chunk::can_overflow && !operands.is_all_half() && !isfinite(sums.x + sums.y)) {
          sums = add_up_again(operands, at.batch, at.row + r, pair, tile.inputs.statistics_of(r));
        }
        operands.store(at.batch, at.row + r, pair, scale * sums.x, scale * sums.y);
      }
    }
  }
};
