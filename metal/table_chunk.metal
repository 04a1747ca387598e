// The chunk of a `Coded` format whose levels are uneven. `weights.metal` says what its members
// mean.
//
// A GPU has no quick way to index a table in registers, and a load for each weight would cost more
// than the weights' own. So a `Table` computes its levels, two at a time:
//
//   bits             Of a code: 4 or 8.
//   pair(halves, i)  For code i of each half of a word, a half that is `(level + bias) / factor`.

#include "scalar.metal"

// Floats with a sign bit. With its fields moved to those of a half, only the exponent's bias is
// wrong, also for a subnormal number.
template <int Exponent, int Mantissa>
struct SmallFloats {
  static constant constexpr int bits = 1 + Exponent + Mantissa;
  static constant constexpr int bias = 0;
  static constant constexpr int factor = 1 << (16 - (1 << (Exponent - 1)));

  static INLINE half2 pair(uint halves, int i) {
    const uint on_top = halves << (16 - bits - i * bits);
    const uint fields = (((1u << (bits - 1)) - 1) << (10 - Mantissa)) * 0x10001u;
    const int shift = 10 - Mantissa - i * bits;
    const uint moved = halves << max(shift, 0) >> max(-shift, 0);
    return as_type<half2>((on_top & 0x80008000u) | (moved & fields));
  }
};

// GGUF's IQ4 levels are the integers nearest to a quartic, here `u * (u + a*x) + d` with
// `u = x*x + c`, where x is linear in the code. The last step lands between 1024 and 2048, where a
// half holds only integers. The constants allow for each step's rounding, so every level is exact.
//
// Leaving the levels up there saves an instruction, and costs a float sum of products its last four
// bits. Only a float result would show that, so only then are they `Centered`. That subtraction
// needs fast math off, or it could fold into the last step and skip its rounding.
template <bool Centered>
struct Iq4Levels {
  static constant constexpr int bits = 4;
  static constant constexpr int lift = 1152;
  static constant constexpr int bias = Centered ? 0 : lift;
  static constant constexpr int factor = 1;

  static INLINE half2 pair(uint halves, int i) {
    // As in `LowBitChunk`, one mask makes a code the mantissa of a power of two: 1024 or 64.
    const bool is_low = i % 2 == 0;
    const uint windows = halves >> (i / 2 * 8) | 0x7c007c00u;
    const half2 code = as_type<half2>(windows & (is_low ? 0x640f640fu : 0x54f054f0u));
    const half2 x = is_low ? fma(code, both(0.1968994f), both(-203.5f))
                           : fma(code, both(0.1945801f), both(-14.296875f));
    const half2 u = fma(x, x, both(is_low ? 5.0078125f : 4.953125f));
    const half2 v = fma(x, both(is_low ? 12.1171875f : 12.3828125f), u);
    const half2 lifted = fma(u, v, both(float(lift) - 6.0f));
    return Centered ? lifted - both(float(lift)) : lifted;
  }

  static INLINE half2 both(float number) { return half2(half(number)); }
};

// 32 codes, of which each `Run` share their scale.
template <typename Table, int Run>
struct TableChunk {
  static constant constexpr int slices = 4;
  static constant constexpr int run_slices = Run / 8;
  static constant constexpr int pieces = 2;
  static constant constexpr bool has_offsets = Table::bias != 0;
  static constant constexpr bool can_overflow = true;
  static constant constexpr int half_word = 16 / Table::bits;  // in codes

  uint words[Table::bits];
  float scales[32 / Run];

  template <typename Operands>
  INLINE void load(thread const Operands& operands, int batch, int column, int chunk) thread {
    operands.right(batch, column, chunk, words, scales);
  }

  INLINE void bring_to_front(int piece) thread {
    UNROLL for (int i = 0; i < Table::bits / 2; ++i) {
      words[i] = select(words[i], words[i + Table::bits / 2], piece != 0);
    }
    UNROLL for (int run = 0; run < 16 / Run; ++run) {
      scales[run] = select(scales[run], scales[run + 16 / Run], piece != 0);
    }
  }

  static INLINE float code(uint word, int i) {
    return float(Table::pair(word, i % half_word)[i / half_word % 2]);
  }

  template <int Width>
  struct Bundle {
    uint words[Width][Table::bits];

    INLINE void set(thread const TableChunk* chunks) thread {
      UNROLL for (int i = 0; i < Width * Table::bits; ++i) {
        words[i % Width][i / Width] = chunks[i % Width].words[i / Width];
      }
    }

    INLINE vec<float, Width> codes(int i) const thread {
      vec<float, Width> result;
      UNROLL for (int n = 0; n < Width; ++n) {
        result[n] = code(words[n][i / half_word / 2], i);
      }
      return result;
    }
  };

  static INLINE float input_factor(int) { return float(Table::factor); }

  INLINE float scale(int run) const thread { return scales[run]; }

  INLINE float offset(int run) const thread { return scales[run] * -float(Table::bias); }

  INLINE float scaled(float code, int i) const thread {
    return fma(code, input_factor(i), -float(Table::bias)) * scale(i / Run);
  }

  INLINE float weight(int i) const thread { return scaled(code(words[i / half_word / 2], i), i); }

  // The half word of code i, in the low bits.
  INLINE uint window(int i) const thread {
    return words[i / half_word / 2] >> i / half_word % 2 * 16;
  }

  template <typename T>
  static INLINE vec<T, 2> pair(thread const TableChunk& first, int i,
                               thread const TableChunk& second, int j, bool) {
    const uint halves = (first.window(i) & 0xffffu) | second.window(j) << 16;
    const float2 codes = float2(Table::pair(halves, i % half_word));
    return vec<T, 2>(float2(first.scaled(codes.x, i), second.scaled(codes.y, j)));
  }
};
