// The primitives on an NVIDIA GPU. A SIMD group is a warp, and a threadgroup is a flat block.
namespace __msl {

// The same generated code as on the CPU. Here the first of its two functions is the entry point.
#define __THREADS(at, ...)                                                             \
  extern "C" __attribute__((device_kernel, visibility("default"))) void anodize_entry( \
      uint __width, uint __height, uint __depth, ##__VA_ARGS__)
#define __FOR_EACH_THREAD(at) auto at = __msl::locate({__width, __height, __depth});
#define __ENTRY(...)

#define __REGISTERS(name)                                                     \
  uint3(__nvvm_read_ptx_sreg_##name##_x(), __nvvm_read_ptx_sreg_##name##_y(), \
        __nvvm_read_ptx_sreg_##name##_z())

__INLINE position locate(uint3 threads) {
  uint index = lane_of_fragment(__nvvm_read_ptx_sreg_tid_x());
  return {__REGISTERS(ctaid), __REGISTERS(nctaid), threads, index};
}

template <int index, int size>
__attribute__((address_space(3), aligned(16), loader_uninitialized)) static char shared[size];

template <int index, class T>
__INLINE T& threadgroup_variable() {
  (void)reflect_threadgroup<index, sizeof(T)>;
  return *(T*)shared<index, sizeof(T)>;
}

template <class Pointer, int line>
using checked_pointer = Pointer;  // the GPU faults on a misaligned load by itself

constexpr uint all_lanes = ~0u;

__INLINE uint simd_lane() {
  return lane_of_fragment(__nvvm_read_ptx_sreg_tid_x() % simd_width);
}
__INLINE void wait_for_threadgroup(int) {
  __syncthreads();
}
__INLINE void wait_for_simdgroup(int) {
  __nvvm_bar_warp_sync(all_lanes);
}

// Moves a value of any size between lanes, a word at a time.
template <class T, class Move>
__INLINE T move_words(T value, Move move) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) {
    word = move(word);
  }
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

template <class T>
__INLINE T shuffle(T value, uint source, int) {
  return move_words(value, [=](int word) {
    return __nvvm_shfl_sync_idx_i32(all_lanes, word, fragment_of_lane(source), simd_width - 1);
  });
}

template <class Operation, class T>
__attribute__((noinline)) T fold_lane_by_lane(T value, uint end, uint running) {
  T result = T(Operation::template identity<component_of<T>>());
#pragma nounroll
  for (uint lane = 0; lane < simd_width; ++lane) {
    T other = shuffle(value, lane, 0);
    if (lane < end && (running >> fragment_of_lane(lane) & 1)) {
      result = Operation()(result, other);
    }
  }
  return result;
}

template <class Operation, class T>
__INLINE T fold(T value, uint end, int) {
  uint running = __nvvm_vote_ballot_sync(all_lanes, true);
  if (!__builtin_constant_p(end) || end != simd_width || running != all_lanes) [[unlikely]] {
    return fold_lane_by_lane<Operation>(value, end, running);
  }
#pragma unroll
  for (int mask = simd_width / 2; mask > 0; mask /= 2) {
    value = Operation()(value, move_words(value, [=](int word) {
                          return __nvvm_shfl_sync_bfly_i32(all_lanes, word, mask, simd_width - 1);
                        }));
  }
  return value;
}

// Transposes an 8x8 matrix of 16-bit elements: mma wants its right operand by columns.
__INLINE uint transpose_pairs(uint pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// mma multiplies 16 rows. For 16-bit operands the lower eight are zeros.
#define __MMA_16_BIT(type)                                                         \
  asm("{ .reg .f32 unused<2>; mma.sync.aligned.m16n8k8.row.col.f32." type "." type \
      ".f32 "                                                                      \
      "{%0, %1, unused0, unused1}, {%2, %4}, {%3}, {%0, %1, %5, %5}; }"            \
      : "+f"(sums[0]), "+f"(sums[1])                                               \
      : "r"(left), "r"(right), "r"(0), "f"(0.0f))

// A float is the sum of two tf32 numbers to within 2^-21.
struct split_float {
  uint high, low;
  __INLINE split_float(uint bits) : high(bits & 0xffffe000u) {
    low = bits == high ? 0 : as_type<uint>(as_type<float>(bits) - as_type<float>(high));
  }
};

// Adds the product of two 8x8 matrices, each held two elements to a lane, to `sums`.
template <class A, class B>
__INLINE void accumulate_product(float* sums, const A* a, const B* b, int) {
  if constexpr (is_same_v<A, B> && sizeof(A) == 2) {
    uint left = *reinterpret_cast<const uint*>(a);
    uint right = transpose_pairs(*reinterpret_cast<const uint*>(b));
    if constexpr (is_same_v<A, half>) {
      __MMA_16_BIT("f16");
    } else {
      __MMA_16_BIT("bf16");
    }
  } else {
    uint first = as_type<uint>(float(b[0]));
    uint second = as_type<uint>(float(b[1]));
    uint lows = transpose_pairs((first & 0xffff) | second << 16);
    uint highs = transpose_pairs(first >> 16 | (second & 0xffff0000u));
    split_float right[] = {(lows & 0xffff) | highs << 16, lows >> 16 | (highs & 0xffff0000u)};
    split_float left[] = {as_type<uint>(float(a[0])), as_type<uint>(float(a[1]))};
    // The upper eight rows carry the left operand's high parts, and the lower eight its low parts.
    float parts[4] = {};
    for (uint2 column : (uint2[]){{right[0].low, right[1].low}, {right[0].high, right[1].high}}) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(parts[0]), "+f"(parts[1]), "+f"(parts[2]), "+f"(parts[3])
          : "r"(left[0].high), "r"(left[0].low), "r"(left[1].high), "r"(left[1].low), "r"(column.x),
            "r"(column.y));
    }
    sums[0] += parts[0] + parts[2];
    sums[1] += parts[1] + parts[3];
  }
}

}  // namespace __msl
