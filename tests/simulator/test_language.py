"""MSL means here what Apple's specification says, on either executor. The reference is NumPy."""

import numpy as np
import pytest

from tests.simulator.metal import contents, encode, send, wait

LANES = np.arange(32)


def kernel(body, source="float", result="float"):
    return f"""kernel void main0(device const {source}* a [[buffer(0)]],
        device {result}* out [[buffer(1)]], uint i [[thread_position_in_grid]],
        uint lane [[thread_index_in_simdgroup]]) {{ {body} }}"""


def evaluate(device, expressions, values, result="float", dtype=np.float32):
    """Row r is expression r of `x`, for each of the values, one to a thread."""
    stores = "".join(
        f"out[{row * len(values)} + i] = {expression};"
        for row, expression in enumerate(expressions)
    )
    out = np.zeros((len(expressions), len(values)), dtype)
    source = kernel(f"float x = a[i]; {stores}", result=result)
    return device.compute(source, np.float32(values), out, threads=len(values))


def to_bfloat(values):
    """Rounds to 8 significant bits, ties to even."""
    mantissa, exponent = np.frexp(np.float64(values))
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent)


def test_threads_know_their_place_in_a_three_dimensional_grid(device):
    source = """kernel void main0(device uint4* out, uint3 place [[thread_position_in_grid]],
        uint3 size [[threads_per_grid]], uint2 group [[threadgroup_position_in_grid]],
        ushort index [[thread_index_in_threadgroup]],
        uint simd [[simdgroup_index_in_threadgroup]]) {
      out[(place.z * size.y + place.y) * size.x + place.x] = uint4(group, index, simd);
    }"""
    out = device.compute(
        source, np.zeros((6, 12, 10, 4), np.uint32), threadgroups=(2, 3, 2), threads=(5, 4, 3)
    )
    z, y, x = np.indices((6, 12, 10))
    index = (z % 3 * 4 + y % 4) * 5 + x % 5
    np.testing.assert_array_equal(out, np.stack([x // 5, y // 4, index, index // 32], -1))


@pytest.mark.parametrize("type", ["float", "float4"])
def test_a_product_and_a_sum_are_fused_only_inside_one_expression(device, type):
    """The square of 1 + 2**-12 loses its last term, 2**-24, if it is rounded."""
    first = "" if type == "float" else ".x"
    cases = {
        "v * v - c": 1,
        "c - v * v": -1,
        "v * v + -c": 1,
        "v * x - c": 1,
        "v * v - c * 1.0f": 1,
        "d += v * v": 1,
        "named - c": 0,
        "deduced - c": 0,
        "square(v) - c": 0,
        f"as_type<{type}>(v * v) - c": 0,
        "max(v * v, c) - c": 0,
    }
    stores = "".join(f"out[{n}] = ({case}){first};" for n, case in enumerate(cases))
    source = f"{type} square({type} v) {{ return v * v; }}" + kernel(
        f"float x = a[0]; {type} v = x, c = a[1], d = -c, named = v * v; auto deduced = v * v;"
        + stores
    )
    given = np.float32([1 + 2**-12, 1 + 2**-11])
    out = device.compute(source, given, np.zeros(len(cases), np.float32), threads=1)
    assert dict(zip(cases, out * 2**24, strict=True)) == cases


def test_vectors_construct_swizzle_convert_and_compare(device):
    cases = {
        "v.wzyx": [4, 3, 2, 1],
        "float4(v.zw, 9, v.r)": [3, 4, 9, 1],
        "moved": [13, 2, 11, 4],
        "2 * v - v / 2": [1.5, 3, 4.5, 6],
        "float4(int4(v * -1.5) >> 1)": [-1, -2, -2, -3],
        "select(v, float4(0), v > 2)": [1, 2, 0, 0],
        "float4(bool4(v - 2))": [1, 0, 1, 1],
        "float4(half4(v) * 0.5h + half4(bfloat4(v)))": [1.5, 3, 4.5, 6],
        "float4(char4(v * 30) + char4(10))": [40, 70, 100, -126],
        "float4((long4(v) << 40) / long4(1l << 39))": [2, 4, 6, 8],
        "float4(as_type<uchar4>(0x04030201u))": [1, 2, 3, 4],
        "float4(*(device const packed_float3*)(a + 1) * 2, dot(v, v))": [4, 6, 8, 30],
        "max(clamp(v, 2.0, 3.0), 2.5)": [2.5, 2.5, 3, 3],
        "float4(sizeof(float3), sizeof(packed_half3), alignof(long4), sizeof(1.0))": [16, 6, 32, 4],
        "float4(any(v > 3), all(v > 3), v[2], numeric_limits<half>::max())": [1, 0, 3, 65504],
    }
    body = "float4 v = *reinterpret_cast<device const float4*>(a);"
    body += "float4 moved = v; moved.zx = v.xz; moved.xz += 10;"
    body += "".join(f"out[{row}] = {case};" for row, case in enumerate(cases))
    out = np.zeros((len(cases), 4), np.float32)
    out = device.compute(kernel(body, result="float4"), np.float32([1, 2, 3, 4]), out)
    assert dict(zip(cases, out.tolist(), strict=True)) == cases


def test_sixteen_bit_floats_round_every_operation_to_even(device):
    x = np.float32([1, 257, 259, 2049, 2051, -0.3, 1e5, np.inf, np.nan])
    out = evaluate(
        device,
        ["bfloat(x)", "float2(bfloat2(float2(x))).y", "bfloat(x) + 1.0bf", "half(x) + 1.0h - 1.0h"],
        x,
    )
    with np.errstate(over="ignore"):
        halves = np.float16(x) + np.float16(1) - np.float16(1)
    expected = [to_bfloat(x), to_bfloat(x), to_bfloat(to_bfloat(x) + 1), halves]
    np.testing.assert_array_equal(out, np.float32(expected))


def test_math_functions_are_accurate_and_keep_special_values(device):
    names = "exp exp2 log log2 log10 sqrt floor ceil rint trunc sin cos tan sinh cosh tanh"
    inverses = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    functions = {
        **{name: getattr(np, name) for name in names.split()},
        **{f"a{name}": getattr(np, f"arc{name}") for name in inverses},
        "rsqrt": lambda x: x**-0.5 if x > 0 else 1 / np.sqrt(x),
        "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    }
    cases = {f"precise::{name}(x)": function for name, function in functions.items()} | {
        "pow(x, 3.0f)": lambda x: x**3,
        "pow(x, 0.25f)": lambda x: np.inf if np.isinf(x) else x**0.25,
        "pow(1.5f, x)": lambda x: 1.5**x,
        "atan2(x, -2.0f)": lambda x: np.arctan2(x, -2),
        "fmod(x, 0.75f)": lambda x: np.fmod(x, 0.75),
        "max(x, 1.0f)": lambda x: np.fmax(x, 1),
    }
    sizes = [1e-6, 0.01, 0.2, 0.5, 0.999, 1, 1.001, 2.5, 9, 37.3, 80, 12345.6, np.inf]
    x = np.float32([0, np.nan, *sizes, *-np.array(sizes)])
    for (case, function), row in zip(cases.items(), evaluate(device, cases, x), strict=True):
        with np.errstate(all="ignore"):
            expected = np.float32([function(value) for value in np.float64(x)])
        np.testing.assert_allclose(row, expected, rtol=1e-6, atol=1e-37, err_msg=case)


def test_fast_tanh_overflows_and_subnormals_flush_as_on_apple_gpus(device):
    out = evaluate(device, ["fast::tanh(x)", "tanh(x)", "x * 1e-10f"], [50, 1e-30])
    np.testing.assert_array_equal(out[:2, 0], [np.nan, 1])
    assert out[2, 1] == 0


def test_subnormal_halves_are_kept_as_on_apple_gpus(device):
    out = evaluate(device, ["half(x) + half(x)", "fma(half(x), 3.0h, half(x))"], [2**-24, 2**-17])
    np.testing.assert_array_equal(out, [[2**-23, 2**-16], [2**-22, 2**-15]])


def test_fast_math_makes_plain_tanh_the_fast_one(device):
    source = kernel("out[0] = tanh(a[0]);")
    assert np.isnan(device.compute(source, np.float32([50]), np.float32([0]), fast_math=True))


def test_simd_operations_combine_the_lanes_of_one_group(device):
    x = np.random.default_rng(0).integers(-99, 99, (2, 32)).astype(np.float32)
    cases = {
        "simd_sum(x)": x.sum(1, keepdims=True),
        "simd_max(half2(x)).y": x.max(1, keepdims=True),
        "simd_min(int(x))": x.min(1, keepdims=True),
        "simd_prefix_inclusive_sum(x)": x.cumsum(1),
        "simd_prefix_exclusive_sum(short(x))": x.cumsum(1) - x,
        "simd_shuffle(x, 31 - lane)": x[:, ::-1],
        "simd_shuffle_xor(float4(x), 5).w": x[:, LANES ^ 5],
        "simd_shuffle_down(x, 3)": x[:, np.where(LANES < 29, LANES + 3, LANES)],
        "simd_shuffle_up(x, 3)": x[:, np.where(LANES >= 3, LANES - 3, LANES)],
        "simd_broadcast(x, 7)": x[:, 7:8],
        "simd_any(i == 40)": np.array([[0], [1]]),
        "simd_all(i != 40)": np.array([[1], [0]]),
    }
    for (case, expected), row in zip(
        cases.items(), evaluate(device, cases, x.ravel()), strict=True
    ):
        np.testing.assert_array_equal(row.reshape(2, 32), np.broadcast_to(expected, (2, 32)), case)


def test_lanes_that_have_returned_are_left_out_of_a_reduction(device):
    source = kernel("if (lane % 2 == 0) { return; } out[i] = simd_sum(a[i]);")
    out = device.compute(source, np.ones(40, np.float32), np.zeros(40, np.float32), threads=40)
    assert out.tolist() == [0, 16] * 16 + [0, 4] * 4


def test_a_barrier_shares_threadgroup_memory_within_each_threadgroup(device):
    source = """struct Tile { float values[96]; };
    float mirrored(threadgroup const Tile& tile, uint index) { return tile.values[95 - index]; }
    """ + kernel("""threadgroup Tile tile;
      threadgroup float first, unused[2];
      tile.values[i % 96] = a[i];
      if (i % 96 == 0) { first = a[i]; }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      out[i] = mirrored(tile, i % 96) - first;""")
    x = np.arange(960, dtype=np.float32).reshape(10, 96) ** 2
    out = device.compute(source, x, np.zeros_like(x), threadgroups=10, threads=96)
    np.testing.assert_array_equal(out, x[:, ::-1] - x[:, :1])


def test_a_device_barrier_shares_a_buffer_within_a_threadgroup(device):
    source = kernel("""out[i] = a[i];
      threadgroup_barrier(mem_flags::mem_device);
      if (i == 0) { out[63] = 7; }
      threadgroup_barrier(mem_flags::mem_device);
      out[i] += 1;""")
    out = device.compute(source, np.zeros(64, np.float32), np.zeros(64, np.float32), threads=64)
    assert out.tolist() == [1] * 63 + [8]


@pytest.mark.parametrize("element", ["float", "half", "bfloat"])
@pytest.mark.parametrize("by_lanes", [False, True])
def test_simdgroup_matrices_multiply_into_a_float_accumulator(device, element, by_lanes):
    store = "simdgroup_store(sum, out);"
    if by_lanes:
        store = """uint row = (lane / 4 & 4) + lane / 2 % 4;
          uint column = (lane / 4 & 2) * 2 + lane % 2 * 2;
          out[row * 8 + column] = sum.thread_elements()[0];
          out[row * 8 + column + 1] = sum.thread_elements()[1];"""
    source = kernel(f"""threadgroup {element} tile[128];
      for (uint at = lane; at < 128; at += 32) {{ tile[at] = {element}(a[at]); }}
      simdgroup_barrier(mem_flags::mem_threadgroup);
      simdgroup_matrix<{element}, 8, 8> left, right;
      simdgroup_load(left, tile, 16);
      simdgroup_load(right, tile, 16, ulong2(8, 0), true);
      simdgroup_float8x8 sum = make_filled_simdgroup_matrix<float, 8, 8>(0.5f);
      simdgroup_multiply_accumulate(sum, left, right, sum); {store}""")
    x = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    out = device.compute(source, x, np.zeros((8, 8), np.float32), threads=32)
    x = np.float64({"float": x, "half": np.float16(x), "bfloat": to_bfloat(x)}[element])
    np.testing.assert_allclose(out, x[:, :8] @ x[:, 8:].T + 0.5, atol=1e-5)


def test_a_library_holds_several_kernels(device):
    other = """kernel void other(device int* out) {
      threadgroup int large[9000];
      #pragma unroll
      for (int k = 0; k < 4; ++k) { out[k] = large[k]; }
    }"""
    assert device.compute(other + kernel("*out = *a;"), np.float32([3]), np.float32([0])) == 3


def test_atomics_count_across_threadgroups(device):
    source = kernel(
        "atomic_fetch_add_explicit(out, a[0], memory_order_relaxed);", "uint", "atomic_uint"
    )
    assert (
        device.compute(source, np.uint32([3]), np.uint32([0]), threadgroups=500, threads=64)
        == 96000
    )


def test_templates_are_found_by_host_name_and_specialized_by_function_constants(device):
    source = """constant bool has_bias [[function_constant(0)]];
    constant int factor [[function_constant(1)]];
    template <typename T, int start>
    [[kernel]] void scale(device T* out [[buffer(0)]],
                          constant T& bias [[buffer(1), function_constant(has_bias)]]) {
      *out = start * factor + (has_bias ? bias : 0);
    }
    template [[host_name("scale_" "int")]] [[kernel]] decltype(scale<int, 7>) scale<int, 7>;"""
    out = device.buffer(np.int32([0]))
    plain = device.pipeline(source, "scale_int", {0: False, 1: 2})
    biased = device.pipeline(source, "scale_int", {0: True, 1: 3})
    device.run(plain, [out])
    assert contents(out, np.int32) == 14
    device.run(biased, [out, np.int32(100).tobytes()])
    assert contents(out, np.int32) == 121


def test_a_repeated_command_buffer_sees_new_bytes_grids_and_host_writes(device):
    pipeline = device.pipeline("""kernel void main0(device int* out, constant int& step,
        uint i [[thread_position_in_grid]]) { out[i] += step; }""")
    out = device.buffer(np.zeros(3, np.int32))
    for step, threadgroups in [(1, 3), (10, 3), (100, 2)]:
        assert device.run(pipeline, [out, np.int32(step).tobytes()], threadgroups) > 0
    contents(out, np.int32)[0] = 5
    device.run(pipeline, [out, np.int32(1000).tobytes()], 3)
    assert contents(out, np.int32).tolist() == [1005, 1111, 1011]


def test_a_memory_barrier_orders_the_dispatches_of_a_concurrent_encoder(device):
    pipeline = device.pipeline(kernel("out[0] = a[0] + a[1] + 1;"))
    first, second = device.buffer(np.float32([1, 2])), device.buffer(np.float32([0, 0]))
    commands = send(device.queue, "commandBuffer")
    encoder = send(commands, "computeCommandEncoderWithDispatchType:", 1)
    encode(encoder, pipeline, [first, (second, 0)], 1, 1)
    encode(encoder, pipeline, [first, (second, 4)], 1, 1)
    send(encoder, "memoryBarrierWithScope:", 1)
    encode(encoder, pipeline, [second, first], 1, 1)
    send(encoder, "endEncoding")
    send(commands, "commit")
    wait(commands)
    assert contents(first, np.float32)[0] == 9
