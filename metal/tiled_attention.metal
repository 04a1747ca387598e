// Attention for many queries, on the GPU's 8x8 matrix instructions, with no score matrix in memory.
//
// A SIMD group owns `Blocks` x 8 queries of one head, and keeps their scores and results in fp32
// registers. The threadgroup stages `Keys` keys and values at a time, and skips those that none of
// its queries can see. Four lanes share each query, and a lane has every fourth slice of its head.
//
// `Keys` is a multiple of 8. The grid is (heads, query tiles, batch). `Operands` pads a head with
// zeros.

#include "reduce.metal"
#include "tiles.metal"

template <typename T, int KeySize, int ValueSize, int Blocks, int Keys, int Threads>
struct TiledAttention {
  static constant constexpr int key_spans = (KeySize + 31) / 32;
  static constant constexpr int value_spans = (ValueSize + 31) / 32;
  static constant constexpr int simd_groups = Threads / 32;

  typedef Share<DenseChunk<T>, T, Keys, 32 * key_spans, Threads> KeyShare;
  typedef Share<DenseChunk<T>, T, Keys, 32 * value_spans, Threads> ValueShare;

  struct Shared {
    Tile<T, Keys, 32 * key_spans> keys;
    Tile<T, Keys, 32 * value_spans> values;
    float layout[simd_groups][64];
    long scratch[simd_groups];
  };

  struct Place {
    int batch;
    int head;
    int query;  // this lane's, in the first block
    Lane lane;
    ushort2 partners;  // the lanes that hold pair ^ 1 and pair ^ 2 of the same line
  };

  KeyShare next_keys;
  ValueShare next_values;
  Fragment<T> queries[Blocks][key_spans];
  simdgroup_matrix<float, 8, 8> sums[Blocks][4 * value_spans];
  int windows[Blocks][2];
  float peaks[Blocks];   // the highest score so far
  float totals[Blocks];  // of this lane's weights

  static INLINE ushort2 find_partners(threadgroup float* memory, Lane lane, int thread_index) {
    const int own = 4 * lane.line + lane.pair;
    memory[own] = float(thread_index % 32);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    return ushort2(ushort(memory[own ^ 1]), ushort(memory[own ^ 2]));
  }

  template <typename Reduction>
  static INLINE float over_query(Place at, float value) {
    value = Reduction::combine(value, simd_shuffle(value, at.partners.x));
    return Reduction::combine(value, simd_shuffle(value, at.partners.y));
  }

  template <typename Operands>
  INLINE void start(thread const Operands& operands, Place at) thread {
    UNROLL for (int b = 0; b < Blocks; ++b) {
      const int query = min(at.query + 8 * b, operands.queries() - 1);
      operands.window(at.batch, query, windows[b]);
      peaks[b] = -INFINITY;
      totals[b] = 0.0f;
      UNROLL for (int span = 0; span < key_spans; ++span) {
        float x[8];
        operands.query(at.batch, at.head, query, 4 * span + at.lane.pair, x);
        DenseChunk<T> slice;
        slice.set(x);
        queries[b][span] = Fragment<T>{slice.quads[0], slice.quads[1]};
      }
      UNROLL for (int block = 0; block < 4 * value_spans; ++block) {
        sums[b][block] = holding(0.0f, 0.0f);
      }
    }
  }

  // Keys from `end` on repeat the last one, and get no weight.
  template <typename Operands>
  INLINE void load(thread const Operands& operands, Place at, int first, int end,
                   int thread_index) thread {
    float x[8];
    UNROLL for (int n = 0; n < KeyShare::count; ++n) {
      const int2 item = KeyShare::place(n, thread_index, false);
      operands.key(at.batch, at.head, min(first + item.x, end - 1), item.y, x);
      next_keys.loaded[n].set(x);
    }
    UNROLL for (int n = 0; n < ValueShare::count; ++n) {
      const int2 item = ValueShare::place(n, thread_index, false);
      operands.value(at.batch, at.head, min(first + item.x, end - 1), item.y, x);
      next_values.loaded[n].set(x);
    }
  }

  // Turns a block of queries' products with the keys from `first` into weights.
  template <typename Operands>
  INLINE void weigh(thread const Operands& operands, Place at, int b, int first,
                    thread simdgroup_matrix<float, 8, 8>* products, thread T* weights) thread {
    const int query = min(at.query + 8 * b, operands.queries() - 1);
    float scores[Keys / 4];
    float peak = peaks[b];
    UNROLL for (int i = 0; i < Keys / 4; ++i) {
      const int key = first + i / 2 * 8 + 2 * at.lane.pair + i % 2;
      const float product = products[i / 2].thread_elements()[i % 2];
      const bool is_visible = key >= windows[b][0] && key < windows[b][1];
      scores[i] = is_visible ? operands.score(at.batch, at.head, query, key, product) : -INFINITY;
      peak = max(peak, scores[i]);
    }
    peak = over_query<Maximum>(at, peak);
    const float factor = rescaling(peaks[b], peak);
    peaks[b] = peak;
    totals[b] *= factor;
    UNROLL for (int i = 0; i < 8 * value_spans; ++i) {
      sums[b][i / 2].thread_elements()[i % 2] *= factor;
    }
    UNROLL for (int i = 0; i < Keys / 4; ++i) {
      weights[i] = T(rescaling(scores[i], peak));
      totals[b] += float(weights[i]);
    }
  }

  template <typename Operands>
  INLINE void absorb(thread const Operands& operands, threadgroup const Shared& shared, Place at,
                     int first) thread {
    simdgroup_matrix<float, 8, 8> products[Blocks][Keys / 8];
    UNROLL for (int k = 0; k < Keys / 8; ++k) {
      UNROLL for (int b = 0; b < Blocks; ++b) {
        products[b][k] = holding(0.0f, 0.0f);
      }
      UNROLL for (int span = 0; span < key_spans; ++span) {
        const Fragment<T> keys = right_fragment(shared.keys, at.lane, 8 * k, 32 * span);
        UNROLL for (int i = 0; i < 4 * Blocks; ++i) {
          simdgroup_multiply_accumulate(products[i / 4][k], queries[i / 4][span].step(i % 4),
                                        keys.step(i % 4), products[i / 4][k]);
        }
      }
    }
    T weights[Blocks][Keys / 4];
    UNROLL for (int b = 0; b < Blocks; ++b) {
      weigh(operands, at, b, first, products[b], weights[b]);
    }
    // The order of the columns is free too: a lane's slice of a value feeds four blocks.
    UNROLL for (int k = 0; k < Keys / 8; ++k) {
      UNROLL for (int span = 0; span < value_spans; ++span) {
        const Fragment<T> values = left_fragment(shared.values, at.lane, 8 * k, 32 * span);
        UNROLL for (int i = 0; i < 4 * Blocks; ++i) {
          const int b = i / 4;
          const int block = 4 * span + i % 4;
          const simdgroup_matrix<T, 8, 8> left = holding(weights[b][2 * k], weights[b][2 * k + 1]);
          simdgroup_multiply_accumulate(sums[b][block], left, values.step(i % 4), sums[b][block]);
        }
      }
    }
  }

  template <typename Operands>
  INLINE void finish(thread const Operands& operands, Place at, int b) thread {
    const float total = over_query<Sum>(at, totals[b]);
    const float inverse = total == 0.0f ? 0.0f : 1.0f / total;
    UNROLL for (int span = 0; span < value_spans; ++span) {
      const int slice = 4 * span + at.lane.pair;
      float x[8];
      UNROLL for (int i = 0; i < 8; ++i) {
        x[i] = inverse * sums[b][4 * span + i % 4].thread_elements()[i / 4];
      }
      if (at.query + 8 * b < operands.queries() && 8 * slice < ValueSize) {
        operands.store_slice(at.batch, at.head, at.query + 8 * b, slice, x);
      }
    }
  }

  template <typename Operands>
  static INLINE void run(thread const Operands& operands, threadgroup Shared& shared, int3 group,
                         int thread_index) {
    const int simd_group = thread_index / 32;
    const Lane lane = Lane::find(shared.layout[simd_group], thread_index);
    const ushort2 partners = find_partners(shared.layout[simd_group], lane, thread_index);
    const int query = (group.y * simd_groups + simd_group) * Blocks * 8 + lane.line;
    const Place at = {group.z, group.x, query, lane, partners};

    TiledAttention state;
    state.start(operands, at);
    int start = state.windows[0][0];
    int end = state.windows[0][1];
    UNROLL for (int b = 1; b < Blocks; ++b) {
      start = min(start, state.windows[b][0]);
      end = max(end, state.windows[b][1]);
    }
    start = reduce_team<Minimum, Threads>(start, shared.scratch, thread_index);
    end = reduce_team<Maximum, Threads>(end, shared.scratch, thread_index);
    if (start < end) {
      state.load(operands, at, start, end, thread_index);
    }
    ROLLED for (int first = start; first < end; first += Keys) {
      state.next_keys.put(shared.keys, thread_index, false);
      state.next_values.put(shared.values, thread_index, false);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      state.load(operands, at, first + Keys, end, thread_index);
      state.absorb(operands, shared, at, first);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    UNROLL for (int b = 0; b < Blocks; ++b) {
      state.finish(operands, at, b);
    }
  }
};
