// The right operand of a matmul, a chunk of one column at a time.
//
// A chunk is some slices of 8 consecutive weights. Weight i stands for
// `scale(run) * code(i) * place(i) + offset(run)`, where a run is `run_slices` slices.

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

  // A shift costs four times a mask on Apple's GPUs. So a code is left where it lies in its word,
  // and the caller folds the power of two into the other factor.
  INLINE float code(int i) const {
    const int word = i * Bits / 32;
    const int shift = i * Bits % 32;
    const uint mask = (1u << Bits) - 1;
    if (shift + Bits < 32) {
      return float(int(words[word] & (mask << shift)));
    }
    uint bits = words[word] >> shift;
    if (shift + Bits > 32) {
      bits |= words[(word + 1) % Bits] << (32 - shift);
    }
    return float(int(bits & mask));
  }

  static INLINE float place(int i) {
    const int shift = i * Bits % 32;
    return shift + Bits < 32 ? 1.0f / float(1u << shift) : 1.0f;
  }

  INLINE float scale(int run) const { return scales[run]; }

  INLINE float offset(int run) const { return offsets[run]; }

  INLINE float weight(int i) const {
    return fma(scale(i / Run), code(i) * place(i), offset(i / Run));
  }
};

// 8 floating-point weights.
struct DenseChunk {
  static constant constexpr int slices = 1;
  static constant constexpr int run_slices = 1;
  static constant constexpr bool is_quantized = false;

  float weights[8];

  template <typename Operands>
  INLINE void load(thread const Operands& operands, int batch, int column, int chunk) {
    operands.right(batch, column, chunk, weights);
  }

  INLINE float code(int i) const { return weights[i]; }

  static INLINE float place(int) { return 1.0f; }

  INLINE float scale(int) const { return 1.0f; }

  INLINE float offset(int) const { return 0.0f; }

  INLINE float weight(int i) const { return weights[i]; }
};
