// The right operand of a matmul, a chunk of one column at a time.
//
// A chunk is some slices of 8 consecutive weights. Weight i stands for
// `scale(run) * code + offset(run)`, where a run is `run_slices` slices.

#include "scalar.metal"

// 32 codes of `Bits` bits, of which each `Run` share their scale and offset.
template <int Bits, int Run>
struct LowBitChunk {
  static constant constexpr int slices = 4;
  static constant constexpr int run_slices = Run / 8;
  static constant constexpr bool is_quantized = true;

  uint words[Bits];
  float scales[32 / Run];
  float offsets[32 / Run];

  template <typename Operands>
  INLINE void load(thread const Operands& operands, int batch, int column, int chunk) {
    operands.codes(batch, column, chunk, words, scales, offsets);
  }

  // On Apple's GPUs a shift or a conversion to float costs four times a mask or an addition. So
  // the stream is shifted only by half words, and a code is masked where it lies into the mantissa
  // of the power of two that gives its lowest bit the value 1. Subtracting that power is exact.
  template <typename Floats, typename Words>
  static INLINE Floats unpack(Words word, Words next_word, int i) {
    const int shift = i * Bits % 16;
    Words window = word;
    if (i * Bits % 32 >= 16) {
      window = word >> 16u;
      if (shift + Bits > 16) {
        window = window | (next_word << 16u);
      }
    }
    const uint power = uint(127 + 23 - shift) << 23;
    const uint mask = ((1u << Bits) - 1) << shift;
    return as_type<Floats>((window & mask) | power) - as_type<float>(power);
  }

  // Code i of each of `Width` chunks.
  template <int Width>
  static INLINE vec<float, Width> codes(thread const LowBitChunk* chunks, int i) {
    vec<uint, Width> word;
    vec<uint, Width> next_word;
    UNROLL for (int n = 0; n < Width; ++n) {
      word[n] = chunks[n].words[i * Bits / 32];
      next_word[n] = chunks[n].words[(i * Bits / 32 + 1) % Bits];
    }
    return unpack<vec<float, Width>>(word, next_word, i);
  }

  INLINE float scale(int run) const { return scales[run]; }

  INLINE float offset(int run) const { return offsets[run]; }

  INLINE float weight(int i) const {
    const float code = unpack<float>(words[i * Bits / 32], words[(i * Bits / 32 + 1) % Bits], i);
    return fma(scale(i / Run), code, offset(i / Run));
  }
};

// 8 floating-point numbers.
template <typename T>
struct DenseChunk {
  static constant constexpr int slices = 1;
  static constant constexpr int run_slices = 1;
  static constant constexpr bool is_quantized = false;

  vec<T, 4> quads[2];

  INLINE void set(thread const float* x) {
    quads[0] = vec<T, 4>(T(x[0]), T(x[1]), T(x[2]), T(x[3]));
    quads[1] = vec<T, 4>(T(x[4]), T(x[5]), T(x[6]), T(x[7]));
  }

  template <typename Operands>
  INLINE void load(thread const Operands& operands, int batch, int column, int chunk) {
    float x[8];
    operands.right(batch, column, chunk, x);
    set(x);
  }

  template <int Width>
  static INLINE vec<float, Width> codes(thread const DenseChunk* chunks, int i) {
    vec<float, Width> result;
    UNROLL for (int n = 0; n < Width; ++n) {
      result[n] = chunks[n].weight(i);
    }
    return result;
  }

  INLINE float scale(int) const { return 1.0f; }

  INLINE float offset(int) const { return 0.0f; }

  INLINE float weight(int i) const { return float(quads[i / 4][i % 4]); }
};
