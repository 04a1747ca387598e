"""Every way in which MLX could launch its kernels for a piece of work."""

import struct
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.metal import Address, Kernel, Launch
from benchmarks.work import GROUP, Attention, DeltaRule, Experts, Linear, Part

# A candidate is a name, and launches that run one after another.
Candidates = Iterator[tuple[str, list[Launch]]]

_VECTOR_ROWS = 16
_SORTED_ROWS = 64  # from here on, mlx-lm sorts a mixture's rows by expert
_UNUSED_STRIDES = [bytes(8)] * 8
_ONE_PASS_KEYS = 4096  # MLX always takes two passes from here on


class Operands(NamedTuple):
    weights: list[Address]
    input: Address
    output: Address
    scratch: list[Address]  # three


def candidates(work: Part, sources: Mapping[str, str], at: Operands) -> Candidates:
    if isinstance(work, Linear):
        return _linear(work, sources["quantized"], at)
    if isinstance(work, Experts):
        return _experts(work, sources["quantized"], at)
    if isinstance(work, DeltaRule):
        return _delta_rule(work, sources["delta"], at)
    if work.queries == 1:
        return _vector_attention(work, sources["vector"], at)
    return _tiled_attention(work, sources["attention"], at)


def instantiated(source: str, template: str, constants: Mapping[int, int] | None = None) -> Kernel:
    instance = f'template [[host_name("mlx")]] [[kernel]] decltype({template}) {template};'
    return Kernel(f"{source}\n{instance}\n", "mlx", tuple((constants or {}).items()), True)


def _packed(formats: str, *numbers: float) -> list[bytes]:
    return [struct.pack(f"<{format}", n) for format, n in zip(formats, numbers, strict=True)]


def _linear(work: Linear, source: str, at: Operands) -> Candidates:
    rows, depth, columns = work.rows, work.depth, work.columns
    if work.bits == 7:
        return

    def candidate(name: str, options: str, grid: tuple, threads: tuple, takes_rows: bool) -> tuple:
        kernel = instantiated(source, f"affine_{name}<half, {GROUP}, {work.bits}, {options}>")
        sizes = _packed("iii", depth, columns, rows)[: 2 + takes_rows]
        arguments = [*at.weights, at.input, at.output, *sizes, *_UNUSED_STRIDES]
        return f"{name}<{options}>", [Launch(kernel, arguments, grid, threads)]

    if rows <= _VECTOR_ROWS:
        # MLX keeps its fast kernel for multiples of 512, but it gives the right answer for others.
        for name in ["qmv_fast"] + ["qmv"] * (depth % 512 != 0):
            yield candidate(name, "false, false", (rows, columns // 8, 1), (32, 2, 1), False)
    if 1 < rows <= _VECTOR_ROWS:
        height = min(rows, 4)
        grid = (rows // height, columns // 8, 1)
        yield candidate("qmv_wide", f"{height}, 8, false", grid, (32, 2, 1), True)
    if 1 < rows <= _VECTOR_ROWS and depth % 128 == 0:
        for splits, width in ((4, 16), (8, 16), (4, 32)):
            options = f"{splits}, {width}, {-(-rows // 8)}"
            yield candidate("qmv_mma", options, (columns // width, 1, 1), (32, splits, 1), True)
    if rows >= 8:
        grid = (columns // 32, -(-rows // 32), 1)
        yield candidate("qmm_t", "false, true, false", grid, (32, 2, 2), True)


def _experts(work: Experts, source: str, at: Operands) -> Candidates:
    rows, depth, columns, choices = work.rows, work.depth, work.columns, work.choices()
    if rows < _SORTED_ROWS:
        indices = [struct.pack(f"<{rows}I", *numbers) for numbers in (range(rows), choices)]
        inputs = [*_packed("i", 1), struct.pack("<3i", rows, 1, depth), *_packed("q", depth)]
        strides = (columns * depth // 8, *[columns * depth // GROUP] * 2)
        stack = _packed("iiqqq", 1, work.experts, *strides)
        arguments = [*at.weights, at.input, *indices, at.output, *_packed("ii", depth, columns)]
        arguments += [*inputs, *stack, *_packed("iiqq", 1, rows, 1, 1)]
        kernel = instantiated(source, f"affine_gather_qmv_fast<half, {GROUP}, 4>")
        yield "gather_qmv_fast", [Launch(kernel, arguments, (1, columns // 8, rows), (32, 2, 1))]
        return
    starts = [bisect_left(choices, expert) for expert in range(work.experts)]
    arguments = [at.input, *at.weights, struct.pack(f"<{len(starts)}i", *starts), at.output]
    arguments += _packed("iiii", rows, columns, depth, work.experts)
    template = f"affine_gather_qmm_rhs<half, {GROUP}, 4, false, true>"
    kernel = instantiated(source, template, dict.fromkeys((200, 201, 202), True))
    grid = (columns // 32, rows // 16 + work.experts, 1)
    yield "gather_qmm_rhs", [Launch(kernel, arguments, grid, (32, 2, 1))]


def _delta_rule(work: DeltaRule, source: str, at: Operands) -> Candidates:
    """MLX's two kernels, and mlx-lm's. Each gives a SIMD group one row of the state, or eight."""
    arguments = [*[at.input] * 3, *at.weights, at.output, at.scratch[0], *_packed("i", work.tokens)]
    sizes = f"half, {work.size}, {work.size}, {work.heads}, {work.heads}"
    kernels = {"seq": (", 1", 1, 4), "packed": ("", 8, 2), "fused_chunk": (", 8", 8, 4)}
    for name, (options, rows, simd_groups) in kernels.items():
        if name != "fused_chunk" or work.tokens > 1:
            kernel = instantiated(source, f"gated_delta_{name}<{sizes}{options}>")
            grid = (1, work.size // rows // simd_groups, work.heads)
            yield name, [Launch(kernel, arguments, grid, (32, simd_groups, 1))]


def _vector_attention(work: Attention, source: str, at: Operands) -> Candidates:
    size, sharing = work.size, work.heads // work.key_heads
    layout = _packed("iQQQQf", work.keys, *(work.keys * size, size) * 2, size**-0.5)
    each_head = (work.heads, 1, 1), (1024, 1, 1)
    if work.keys < _ONE_PASS_KEYS:
        arguments = [at.input, *at.weights, at.output, *_packed("i", sharing), *layout]
        kernel = instantiated(source, f"sdpa_vector<half, {size}>")
        yield "sdpa_vector", [Launch(kernel, arguments, *each_head)]
    if work.keys < 1024:
        return
    merge = instantiated(source, f"sdpa_vector_2pass_2<half, {size}>")
    for blocks in (32, 64, 128, 256):
        split = instantiated(source, f"sdpa_vector_2pass_1<half, {size}>", {26: blocks})
        grid = (work.key_heads, 1, blocks), (32, sharing, 1)
        launches = [
            Launch(split, [at.input, *at.weights, *at.scratch, bytes(4), *layout], *grid),
            Launch(merge, [*at.scratch, at.output, *_packed("i", blocks)], *each_head),
        ]
        yield f"sdpa_vector_2pass, {blocks} blocks", launches


def _tiled_attention(work: Attention, source: str, at: Operands) -> Candidates:
    size, queries, keys = work.size, work.queries, work.keys
    height, width = 32, 32 if size < 128 else 16
    assert queries % height == keys % width == 0
    tiles = (queries // height, keys // width)
    query_strides = (work.heads * queries * size, queries * size, size)
    key_strides = (work.key_heads * keys * size, keys * size, size)
    output_strides = (queries * work.heads * size, size, work.heads * size)
    parameters = struct.pack(
        "<6if7i12q",
        *(1, work.heads, size, queries, keys, work.heads // work.key_heads, size**-0.5),
        *(*tiles, *tiles, 0, 0, keys - queries),
        *(*query_strides, *key_strides, *key_strides, *output_strides),
    )
    template = f"attention<half, {height}, {width}, {size}, {size}, 4, 1, half>"
    aligned_and_causal = {200: True, 201: True, 301: True}
    arguments = [at.input, *at.weights, at.output, parameters]
    kernel = instantiated(source, template, aligned_and_causal)
    yield "steel_attention", [Launch(kernel, arguments, (tiles[0], work.heads, 1), (32, 4, 1))]
