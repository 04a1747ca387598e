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
  static constant constexpr uint exponent_bits = 0x7f800000u;

  uint words[Bits];
  float scales[32 / Run];
  float offsets[32 / Run];

  template <typename Operands>
  INLINE void load(thread const Operands& operands, int batch, int column, int chunk) {
    operands.codes(batch, column, chunk, words, scales, offsets);
  }

  // On Apple's GPUs a shift or a conversion to float costs four times a mask or an addition. So the
  // stream is shifted only by half words, into windows whose exponent bits are all set. One mask
  // then turns a code, where it lies, into the mantissa of the power of two that gives its lowest
  // bit the value 1. Subtracting that power is exact.
  INLINE uint window(int half_word) const {
    uint bits = words[half_word / 2];
    if (half_word % 2 == 1) {
      bits >>= 16;
      if (16 % Bits != 0) {
        bits |= words[(half_word / 2 + 1) % Bits] << 16;
      }
    }
    return bits;
  }

  template <typename Floats, typename Words>
  static INLINE Floats unpack(Words window, int i) {
    const int shift = i * Bits % 16;
    const uint power = uint(127 + 23 - shift) << 23;
    const uint mask = ((1u << Bits) - 1) << shift;
    return as_type<Floats>(window & (mask | power)) - as_type<float>(power);
  }

  // The chunks of `Width` columns, to be unpacked side by side.
  template <int Width>
  struct Bundle {
    vec<uint, Width> windows[2 * Bits];

    INLINE void set(thread const LowBitChunk* chunks) {
      UNROLL for (int half_word = 0; half_word < 2 * Bits; ++half_word) {
        vec<uint, Width> bits;
        UNROLL for (int n = 0; n < Width; ++n) {
          bits[n] = chunks[n].window(half_word);
        }
        windows[half_word] = bits | exponent_bits;
      }
    }

    INLINE vec<float, Width> codes(int i) const {
      return unpack<vec<float, Width>>(windows[i * Bits / 16], i);
    }
  };

  INLINE float scale(int run) const { return scales[run]; }

  INLINE float offset(int run) const { return offsets[run]; }

  INLINE float weight(int i) const {
    const float code = unpack<float>(window(i * Bits / 16) | exponent_bits, i);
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
  struct Bundle {
    vec<float, Width> weights[8];

    INLINE void set(thread const DenseChunk* chunks) {
      UNROLL for (int i = 0; i < 8 * Width; ++i) {
        weights[i / Width][i % Width] = chunks[i % Width].weight(i / Width);
      }
    }

    INLINE vec<float, Width> codes(int i) const { return weights[i]; }
  };

  INLINE float scale(int) const { return 1.0f; }

  INLINE float offset(int) const { return 0.0f; }

  INLINE float weight(int i) const { return float(quads[i / 4][i % 4]); }
};
