// Attention for many queries, on the GPU's 8x8 matrix instructions, with no score matrix in memory.
//
// A SIMD group owns `Blocks` x 8 queries of one head, and their results in fp32 registers. The
// threadgroup stages `Keys` keys and values at a time, and skips those that none of its queries
// can see. For the softmax, four lanes share each query.
//
// `Keys` is a multiple of 32. The grid is (heads, query tiles, batch). `Operands` pads a head with
// zeros.

#include "reduce.metal"
#include "tiles.metal"

template <typename T, int KeySize, int ValueSize, int Blocks, int Keys, int Threads>
struct TiledAttention {
  static constant constexpr int key_slices = (KeySize + 7) / 8;
  static constant constexpr int value_slices = (ValueSize + 7) / 8;
  static constant constexpr int slices = key_slices > value_slices ? key_slices : value_slices;
  static constant constexpr int simd_groups = Threads / 32;
  static constant constexpr int share = Keys / 4;  // of a query's scores, for each of its lanes
  static constant constexpr int score_stride = Keys + 4;

  struct Shared {
    Tile<T, (Keys > 8 * simd_groups ? Keys : 8 * simd_groups), 8 * slices> staged;
    Tile<T, 8 * simd_groups, Keys> weights;
    float scores[simd_groups][8 * score_stride];
    long scratch[simd_groups];
  };

  struct Place {
    int batch;
    int head;
    int query;  // this lane's, in the first block
    int simd_group;
    int row;  // of a block
    int quarter;
  };

  simdgroup_matrix<T, 8, 8> queries[Blocks][key_slices];
  simdgroup_matrix<float, 8, 8> sums[Blocks][value_slices];
  int windows[Blocks][2];
  float references[Blocks];  // the score that has weight 1
  float totals[Blocks];      // of this lane's weights

  template <typename Operands>
  INLINE void start(thread const Operands& operands, threadgroup Shared& shared, Place at) {
    UNROLL for (int b = 0; b < Blocks; ++b) {
      const int query = min(at.query + 8 * b, operands.queries() - 1);
      operands.window(at.batch, query, windows[b]);
      references[b] = -INFINITY;
      totals[b] = 0.0f;
      for (int slice = at.quarter; slice < key_slices; slice += 4) {
        float x[8];
        operands.query(at.batch, at.head, query, slice, x);
        put_slice(shared.staged, 8 * at.simd_group + at.row, slice, x);
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
      UNROLL for (int s = 0; s < key_slices; ++s) {
        queries[b][s] = block_at<false>(shared.staged, 8 * at.simd_group, 8 * s);
      }
      UNROLL for (int s = 0; s < value_slices; ++s) {
        sums[b][s] = zero_block();
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // Keys from `end` on repeat the last one, and get no weight.
  template <bool Values, typename Operands>
  static INLINE void stage(thread const Operands& operands, threadgroup Shared& shared, Place at,
                           int first, int end, int thread_index) {
    const int length = Values ? value_slices : key_slices;
    const int loads = (Keys * (Values ? value_slices : key_slices) + Threads - 1) / Threads;
    float x[loads][8];
    UNROLL for (int n = 0; n < loads; ++n) {
      const int item = n * Threads + thread_index;
      const int key = min(first + item / length, end - 1);
      if (Values) {
        operands.value(at.batch, at.head, key, item % length, x[n]);
      } else {
        operands.key(at.batch, at.head, key, item % length, x[n]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int n = 0; n < loads; ++n) {
      const int item = n * Threads + thread_index;
      if (item < Keys * length) {
        put_slice(shared.staged, item / length, item % length, x[n]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Multiplies each row of a block's sums by its lanes' `factor`.
  INLINE void rescale(threadgroup float* memory, Place at, int b, float factor) {
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int column = 2 * at.quarter; column < 2 * at.quarter + 2; ++column) {
      memory[at.row * 8 + column] = column == at.row ? factor : 0.0f;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_matrix<float, 8, 8> diagonal;
    simdgroup_load(diagonal, memory);
    UNROLL for (int s = 0; s < value_slices; ++s) {
      simdgroup_multiply(sums[b][s], diagonal, sums[b][s]);
    }
    totals[b] *= factor;
  }

  // Turns a block of queries' products with the keys from `first` into weights.
  template <typename Operands>
  INLINE void weigh(thread const Operands& operands, threadgroup Shared& shared, Place at, int b,
                    int first, thread simdgroup_matrix<float, 8, 8>* products,
                    thread simdgroup_matrix<T, 8, 8>* weights) {
    threadgroup float* memory = shared.scores[at.simd_group];
    UNROLL for (int k = 0; k < Keys / 8; ++k) {
      simdgroup_store(products[k], memory + 8 * k, score_stride);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    const int query = min(at.query + 8 * b, operands.queries() - 1);
    float scores[share];
    float peak = -INFINITY;
    UNROLL for (int i = 0; i < share; ++i) {
      const int key = first + at.quarter * share + i;
      const float product = memory[at.row * score_stride + at.quarter * share + i];
      const bool is_visible = key >= windows[b][0] && key < windows[b][1];
      scores[i] = is_visible ? operands.score(at.batch, at.head, query, key, product) : -INFINITY;
      peak = max(peak, scores[i]);
    }
    // The reference moves only when a weight would pass e^8, which half precision still holds.
    // That makes rescaling rare.
    if (simd_any(peak > references[b] + 8.0f)) {
      const float reference = max(references[b], reduce_lanes<Maximum, 1, 4>(peak));
      rescale(memory, at, b, rescaling(references[b], reference));
      references[b] = reference;
    }
    UNROLL for (int i = 0; i < share; ++i) {
      scores[i] = float(T(rescaling(scores[i], references[b])));
      totals[b] += scores[i];
    }
    UNROLL for (int s = 0; s < share / 8; ++s) {
      put_slice(shared.weights, 8 * at.simd_group + at.row, at.quarter * (share / 8) + s,
                scores + 8 * s);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int k = 0; k < Keys / 8; ++k) {
      weights[k] = block_at<false>(shared.weights, 8 * at.simd_group, 8 * k);
    }
  }

  template <typename Operands>
  INLINE void absorb(thread const Operands& operands, threadgroup Shared& shared, Place at,
                     int first, int end, int thread_index) {
    stage<false>(operands, shared, at, first, end, thread_index);
    simdgroup_matrix<float, 8, 8> products[Blocks][Keys / 8];
    UNROLL for (int k = 0; k < Keys / 8; ++k) {
      UNROLL for (int b = 0; b < Blocks; ++b) {
        products[b][k] = zero_block();
      }
      UNROLL for (int s = 0; s < key_slices; ++s) {
        const simdgroup_matrix<T, 8, 8> keys = block_at<true>(shared.staged, 8 * k, 8 * s);
        UNROLL for (int b = 0; b < Blocks; ++b) {
          simdgroup_multiply_accumulate(products[b][k], queries[b][s], keys, products[b][k]);
        }
      }
    }
    simdgroup_matrix<T, 8, 8> weights[Blocks][Keys / 8];
    UNROLL for (int b = 0; b < Blocks; ++b) {
      weigh(operands, shared, at, b, first, products[b], weights[b]);
    }
    stage<true>(operands, shared, at, first, end, thread_index);
    UNROLL for (int k = 0; k < Keys / 8; ++k) {
      UNROLL for (int s = 0; s < value_slices; ++s) {
        const simdgroup_matrix<T, 8, 8> values = block_at<false>(shared.staged, 8 * k, 8 * s);
        UNROLL for (int b = 0; b < Blocks; ++b) {
          simdgroup_multiply_accumulate(sums[b][s], weights[b][k], values, sums[b][s]);
        }
      }
    }
  }

  // The results leave through memory, `Keys` columns at a time.
  template <typename Operands>
  INLINE void finish(thread const Operands& operands, threadgroup float* memory, Place at, int b) {
    const float total = reduce_lanes<Sum, 1, 4>(totals[b]);
    const float inverse = total == 0.0f ? 0.0f : 1.0f / total;
    UNROLL for (int first = 0; first < value_slices; first += Keys / 8) {
      simdgroup_barrier(mem_flags::mem_threadgroup);
      UNROLL for (int s = first; s < first + Keys / 8 && s < value_slices; ++s) {
        simdgroup_store(sums[b][s], memory + 8 * (s - first), score_stride);
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
      for (int s = at.quarter; s < Keys / 8 && first + s < value_slices; s += 4) {
        float x[8];
        UNROLL for (int i = 0; i < 8; ++i) {
          x[i] = inverse * memory[at.row * score_stride + 8 * s + i];
        }
        if (at.query + 8 * b < operands.queries()) {
          operands.store_slice(at.batch, at.head, at.query + 8 * b, first + s, x);
        }
      }
    }
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    const int simd_group = thread_index / 32;
    const int row = thread_index % 32 / 4;
    const int query = (group.y * simd_groups + simd_group) * Blocks * 8 + row;
    const Place at = {group.z, group.x, query, simd_group, row, thread_index % 4};

    TiledAttention state;
    state.start(operands, shared, at);
    int start = state.windows[0][0];
    int end = state.windows[0][1];
    UNROLL for (int b = 1; b < Blocks; ++b) {
      start = min(start, state.windows[b][0]);
      end = max(end, state.windows[b][1]);
    }
    start = reduce_team<Minimum, Threads>(start, shared.scratch, thread_index);
    end = reduce_team<Maximum, Threads>(end, shared.scratch, thread_index);
    ROLLED for (int first = start; first < end; first += Keys) {
      state.absorb(operands, shared, at, first, end, thread_index);
    }
    UNROLL for (int b = 0; b < Blocks; ++b) {
      state.finish(operands, shared.scores[simd_group], at, b);
    }
  }
};
