"""MLX's Metal kernels, from the headers in its wheel, as sources that the simulator can compile.

The one change to them is to say how their pointers are aligned. MLX reads neighbouring elements one
at a time, and without that knowledge LLVM would not merge the loads.
"""

import importlib.metadata
import re
from pathlib import Path

_KERNELS = "mlx/backend/metal/kernels/"
_INCLUDE = re.compile(rf'^#include "{_KERNELS}(.+)"$', re.MULTILINE)
_ROW_TILES = re.compile(r"template <int BM>\s+METAL_FUNC bool schedule_row_tile.*?\n}\n", re.DOTALL)
_FAMILIES = {
    "quantized": ["steel/gemm/gemm.h", "quantized_utils.h", "quantized.h"],
    "floats": ["steel/gemm/gemm.h", "quantized_utils.h", "fp_quantized.h"],
    "vector": ["sdpa_vector.h"],
    "attention": ["steel/attn/kernels/steel_attention.h"],
    "delta": ["gated_delta_update.h"],
}
# mlx-lm keeps only the body of this kernel, and MLX generates the rest when it runs.
_PACKED_BODY = re.compile(r'def _make_gated_delta_packed_kernel.*?source = r"""(.*?)"""', re.DOTALL)
_PACKED_HEADING = """
template <typename InT, int Dk, int Dv, int Hk, int Hv, typename StT = float>
[[kernel]] void gated_delta_packed(
    const device InT* q [[buffer(0)]],
    const device InT* k [[buffer(1)]],
    const device InT* v [[buffer(2)]],
    const device StT* state_in [[buffer(3)]],
    const device float* g [[buffer(4)]],
    const device float* beta [[buffer(5)]],
    device InT* y [[buffer(6)]],
    device StT* state_out [[buffer(7)]],
    constant int& T [[buffer(8)]],
    uint3 thread_position_in_grid [[thread_position_in_grid]],
    uint thread_index_in_simdgroup [[thread_index_in_simdgroup]])
"""
# MLX's utils.h pulls in much that these kernels never use. This has the names that they do,
# of which the functions are called only for batches of several axes, as no case has.
_PRELUDE = """
#include <metal_stdlib>
using namespace metal;
#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")
typedef half float16_t;
typedef bfloat bfloat16_t;
struct complex64_t {
  float real, imag;
  complex64_t(float real = 0, float imag = 0);
};
template <typename T>
struct Limits {
  static constexpr constant T max = numeric_limits<T>::infinity();
  static constexpr constant T finite_min = -numeric_limits<T>::max();
};
template <typename... Arguments> long elem_to_loc(Arguments...) { return 0; }
template <bool is_first, typename First, typename Second> struct ConditionalType;
struct AnyLocations {
  operator ulong2() { return ulong2(0); }
  operator ulong3() { return ulong3(0); }
};
template <typename... Arguments> AnyLocations elem_to_loc_broadcast(Arguments...) { return {}; }

// Apple's compiler has this type, though the specification does not.
template <>
struct alignas(16) __msl::vec<half, 8> {
  half elements[8];
  vec() = default;
  vec(int) : elements{} {}
  half operator[](int index) const { return elements[index]; }
};

// The simulator's simd_sum first asks which lanes are running. In these kernels all are.
METAL_FUNC float sum_of_all_lanes(float value) {
  for (ushort mask = 16; mask > 0; mask /= 2) {
    value += simd_shuffle_xor(value, mask);
  }
  return value;
}
#define simd_sum sum_of_all_lanes

// MLX widens its operands to float, which is cheap on Apple's GPUs and several times slower on
// NVIDIA's. This gives it the same matrix instruction as Anodize's half-precision kernels get.
METAL_FUNC simdgroup_half8x8 narrowed(simdgroup_float8x8 matrix) {
  simdgroup_half8x8 result;
  result.thread_elements() = half2(matrix.thread_elements());
  return result;
}
#define simdgroup_multiply_accumulate(sum, left, right, addend) \\
  simdgroup_multiply_accumulate(sum, narrowed(left), narrowed(right), addend)

// The pointer is a whole number of `bytes` from the start of its buffer.
template <int bytes, typename Pointer>
METAL_FUNC Pointer aligned(Pointer pointer) {
  return Pointer(__builtin_assume_aligned(pointer, (bytes | 16) & -(bytes | 16)));
}
"""
_HINTS = {
    "quantized.h": {
        r"(?=U sum = 0;)": "x = aligned<values_per_thread * sizeof(T)>(x); ",
        r"(?=U accum = 0;)": "w = aligned<values_per_thread * bits / 8>(w); ",
        r"wrow \+ k0 \* bits / 8": (
            "aligned<group_size * bits / 8>(wrow + g * (group_size * bits / 8)) + sc * bits"
        ),
        r"xv\[v\] \+ k0": r"aligned<sub * sizeof(T)>(\g<0>)",
        r"src(?= \+ i \* bytes_per_pack)": "aligned<n_reads * bytes_per_pack>(src)",
        r"dst(?= \+ i \* pack_factor)": "aligned<n_reads * pack_factor * sizeof(T)>(dst)",
    },
    "fp_quantized.h": {
        r"(?<=<T, U, values_per_thread>\()x": "aligned<values_per_thread * sizeof(T)>(x)",
        r"(?=U accum = 0;)": "w = aligned<values_per_thread * bits / 8>(w); ",
    },
    "steel/gemm/loader.h": {r"alignas\(alignment \* sizeof\(T\)\)": "alignas(16)"},
    "steel/attn/loader.h": {
        r"dst\[i \* kDstStrRow \+ (j \* kDstStrCol)\] = src\[i \* src_ld \+ j\]": (
            r"aligned<(kDstStrCol == 1 ? 16 : 2)>(dst + i * kDstStrRow)[\1] = "
            r"aligned<16>(src + i * src_ld)[j]"
        ),
    },
    "gated_delta_update.h": {
        r"\b([qk]_)\[s_idx\]": r"aligned<n_per_t * sizeof(InT)>(\1 + n_per_t * dk_idx)[i]",
        r"\b([io]_state)\[s_idx\]": r"aligned<n_per_t * 4>(\1 + n_per_t * dk_idx)[i]",
        r"\(SRC\)\[fm \* \(LD\) \+ fn": "aligned<2 * sizeof(InT)>((SRC) + fm * (LD) + fn)[0",
    },
    "gated_delta.py": {r"\b([qk]_|[io]_state)(?=\[)": r"aligned<16>(\1)"},
    "sdpa_vector.h": {
        r"\b(queries|keys|values|kp|vp|partials)\[": r"aligned<D / 32 * sizeof(T)>(\1)[",
    },
}


def read() -> dict[str, str]:
    """Each family's source, and the wheel's version."""
    wheel = importlib.metadata.distribution("mlx-cpu")
    folder = Path(wheel.locate_file("mlx/include"), _KERNELS)
    sources = {"version": wheel.version}
    prelude = _PRELUDE + _ROW_TILES.search((folder / "utils.h").read_text())[0]
    for family, headers in _FAMILIES.items():
        seen = {"utils.h"}
        sources[family] = prelude + "".join(_flattened(folder, name, seen) for name in headers)
    layer = importlib.metadata.distribution("mlx-lm").locate_file("mlx_lm/models/gated_delta.py")
    body = _hinted("gated_delta.py", _PACKED_BODY.search(Path(layer).read_text())[1])
    sources["delta"] += f"{_PACKED_HEADING}{{{body}}}\n"
    return sources


def _flattened(folder: Path, name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = _hinted(name, (folder / name).read_text().replace("#pragma once", ""))
    return _INCLUDE.sub(lambda match: _flattened(folder, match[1], seen), text)


def _hinted(name: str, text: str) -> str:
    for pattern, hint in _HINTS.get(name, {}).items():
        text, count = re.subn(pattern, hint, text)
        if count == 0:
            raise ValueError(f"this MLX's {name} has no {pattern}, so its loads would not merge")
    return text
