"""Launches `loops.metal`, whose whole body is generated from maps, reductions and updates.

Whatever the shape of a loop, neighbouring threads touch neighbouring memory, a vector at a time.
"""

import itertools
from collections.abc import Callable, Sequence

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.layout import stride
from anodize.ir.reading import Inlined, memory_loads, reductions_in
from anodize.ir.scalar import Load, Scalar
from anodize.ir.values import Loop, Reduce, Value, axes
from anodize.kernels.choices import power_of_two_above, power_of_two_below
from anodize.kernels.devices import Device
from anodize.kernels.emit import Method
from anodize.kernels.launch import KernelBuilder, Launch, Planning
from anodize.kernels.target import Target
from anodize.kernels.vectors import lanes_for

RUN_SIGNATURE = "void run(int group, int thread_index, threadgroup long* scratch)"


def launch_loops(loops: Sequence[Loop], planning: Planning, guard: Index = 1) -> Launch:
    kernel = KernelBuilder(planning)
    macros = {"THREADS": planning.target.choose(lambda device: device.loop_threads)}
    groups = write_loops(kernel, loops, macros, "run")
    visits = sum(visits_of(loop, planning.placement.inlined) for loop in loops)
    return kernel.launch(
        "loops",
        "Loops",
        macros=macros,
        threadgroups=[groups],
        threads=macros["THREADS"],
        guard=guard,
        label=describe(loops),
        values=loops,
        touched=lambda buffer, _: ix.minimum(buffer.count, visits),
    )


def write_loops(
    kernel: KernelBuilder,
    loops: Sequence[Loop],
    macros: dict[str, Index],
    name: str,
    first: int = 0,
) -> Index:
    """Writes a method that runs one threadgroup's share of some loops, numbered from `first`.

    Returns how many threadgroups they take.
    """
    entry = Method(kernel)
    first_group: Index = 0
    for number, loop in enumerate(loops, first):
        method = Method(kernel)
        if reductions_in(loop.sample(), method.inlined):
            threads = _write_rows(method, loop, macros, f"TEAM{number}")
        elif crossing := _crossing_axes(method, loop):
            threads = _write_tiles(method, loop, crossing)
        else:
            threads = _write_elements(method, loop)
        method.finish(f"void loop{number}(int item, int thread_index, threadgroup long* scratch)")

        end = first_group + ix.ceil_divide(threads, macros["THREADS"])
        with entry.block(f"if (group < {entry.index(end)})" if loop is not loops[-1] else ""):
            item = f"(group - {entry.index(first_group)}) * THREADS + thread_index"
            entry.line(f"return loop{number}({item}, thread_index, scratch);")
        first_group = end
    entry.finish(RUN_SIGNATURE.replace("run", name))
    return first_group


def visits_of(loop: Loop, inlined: Inlined) -> Index:
    """The most elements of any one buffer that a loop touches."""
    reductions = (load.value for load in reductions_in(loop.sample(), inlined))
    terms = sum(value.count * value.extent for value in reductions if isinstance(value, Reduce))
    return ix.maximum(ix.product(loop.domain), terms)


def describe(values: Sequence[Value]) -> str:
    """The operators that gave rise to some values."""
    names = (value.origin.operator if value.origin else "copy" for value in values)
    return ", ".join(dict.fromkeys(names))


def split_place(
    domain: Indices, is_outer: Sequence[bool]
) -> tuple[Index, Index, Callable[[Index, Index], Indices]]:
    """The domain as rows and columns: how many of each, and the position of one."""
    outer_shape = [size if outer else 1 for size, outer in zip(domain, is_outer, strict=True)]
    inner_shape = [1 if outer else size for size, outer in zip(domain, is_outer, strict=True)]

    def place(row: Index, column: Index) -> Indices:
        parts = zip(ix.unflatten(row, outer_shape), ix.unflatten(column, inner_shape), strict=True)
        return tuple(outer + inner for outer, inner in parts)

    return ix.product(outer_shape), ix.product(inner_shape), place


def team_width(target: Target, rows: Index, work: int) -> Index:
    """A SIMD group for each row, or more when the rows are few or long."""

    def width(device: Device) -> int:
        wanted = max(device.busy_threads // max(ix.low(rows), 1), work // device.cached_share)
        shares = work // device.least_team_share
        # A lone row is bound by latency, so idle threads cost less than a second trip to memory.
        shares = power_of_two_above(shares) if ix.low(rows) == 1 else shares
        most = min(shares, device.widest_team, device.loop_threads)
        return power_of_two_below(min(max(wanted, device.least_team), most))

    return target.choose(width)


def _lanes(method: Method, loop: Loop, extent: Index, dtype: DType, copies: int = 1) -> int:
    """How many consecutive elements a thread takes, if it has `copies` of each in flight."""
    nodes = sum(1 for _ in sc.walk(loop.sample(), method.inlined))
    room = method.kernel.target.device.unrolled_nodes // max(copies * nodes, 1)
    return min(lanes_for(extent, dtype), power_of_two_below(room))


def _largest_loads(scalars: Sequence[Scalar], inlined: Inlined) -> list[Load]:
    """The loads that account for most of the traffic."""
    loads = memory_loads(scalars, inlined)
    largest = max((ix.high(load.value.count) for load in loads), default=0)
    return [load for load in loads if 2 * ix.high(load.value.count) >= largest]


def _write_elements(method: Method, loop: Loop) -> Index:
    """A thread owns a few consecutive elements. Returns how many threads that takes."""
    count = ix.product(loop.domain)
    lanes = _lanes(method, loop, count, loop.dtype)
    item = ix.variable("item", count // lanes)
    with method.block(f"if (item < {method.index(count // lanes)})"):
        places = [ix.unflatten(item * lanes + lane, loop.domain) for lane in range(lanes)]
        method.stores([loop.store(place) for place in places])
    return count // lanes


def _crossing_axes(method: Method, loop: Loop) -> tuple[int, int] | None:
    """The axes along which a loop reads and writes neighbours, if it transposes."""
    variables = axes(loop.domain)
    moving = [axis for axis, variable in enumerate(variables) if variable != 0]
    if ix.high(ix.product(loop.domain)) < method.kernel.target.device.large_loop:
        return None
    for load in _largest_loads(loop.sample(), method.inlined):
        strides = [stride(load.offset, variables[axis]) for axis in moving]
        if 1 in strides and strides[-1] > 1:
            return moving[strides.index(1)], moving[-1]
    return None


def _write_tiles(method: Method, loop: Loop, crossing: tuple[int, int]) -> Index:
    """A thread transposes a small block in registers, and a SIMD group a patch of such blocks."""
    device = method.kernel.target.device
    sizes = [loop.domain[axis] for axis in crossing]
    lanes = [_lanes(method, loop, size, DType.float32, copies=4) for size in sizes]
    blocks = [size // count for size, count in zip(sizes, lanes, strict=True)]
    sides = zip(device.transposing_tile, blocks, strict=True)
    tile = [min(most, power_of_two_above(ix.high(count))) for most, count in sides]
    grid = list(loop.domain)
    for axis, count, width in zip(crossing, blocks, tile, strict=True):
        grid[axis] = ix.ceil_divide(count, width)
    threads = ix.product([*grid, *tile])
    *corner, down, across = ix.unflatten(ix.variable("item", threads), [*grid, *tile])

    # Variables of their own tell the index arithmetic that the block lies inside the tensor.
    inside = [f"item < {method.index(threads)}"]
    for side, (axis, offset) in enumerate(zip(crossing, (down, across), strict=True)):
        method.line(f"const int block{side} = {method.index(corner[axis] * tile[side] + offset)};")
        inside.append(f"block{side} < {method.index(blocks[side])}")
        corner[axis] = ix.variable(f"block{side}", blocks[side]) * lanes[side]
    stores = []
    for steps in itertools.product(*map(range, lanes)):
        moved = dict(zip(crossing, steps, strict=True))
        stores.append(loop.store(tuple(i + moved.get(axis, 0) for axis, i in enumerate(corner))))
    with method.block(f"if ({' && '.join(inside)})"):
        method.stores(stores)
    return threads


def _is_across_memory(reduction: Load, inlined: Inlined) -> bool:
    assert isinstance(reduction.value, Reduce)
    step = ix.variable("step", reduction.value.extent)
    loads = _largest_loads([reduction.value.term(reduction.indices, step)], inlined)
    return all(stride(load.offset, step) != 1 for load in loads)


def _write_rows(method: Method, loop: Loop, macros: dict[str, Index], team: str) -> Index:
    """A team of threads owns a row: it computes the row's reductions, then stores the row.

    Where rows lie side by side in memory, the team is one thread, which may own a few of them.
    """
    device = method.kernel.target.device
    variables = axes(loop.domain)
    reductions = reductions_in(loop.sample(), method.inlined)
    shared = ix.variables_of(*(index for load in reductions for index in load.indices))
    is_outer = [bool(ix.variables_of(variable) & shared) for variable in variables]
    rows, length, place = split_place(loop.domain, is_outer)
    extents = [load.value.extent for load in reductions if isinstance(load.value, Reduce)]
    work = max(map(ix.high, [length, *extents]))

    is_across = all(_is_across_memory(load, method.inlined) for load in reductions)
    ends_in_rows = all(ix.variables_of(v) <= shared for v in [v for v in variables if v != 0][-1:])
    is_short = length == 1 and work < device.lone_terms
    is_lone = ends_in_rows and ix.high(rows) >= device.lone_rows and (is_across or is_short)
    macros[team] = 1 if is_lone else team_width(method.kernel.target, rows, work)
    is_wide = is_lone and ix.high(rows) >= device.large_loop
    copies = min(work, device.unrolled_terms)
    row_lanes = _lanes(method, loop, rows, DType.float32, copies) if is_wide else 1
    lanes = 1 if is_lone else _lanes(method, loop, length, loop.dtype)
    row = ix.variable("row", rows // row_lanes) * row_lanes
    column = ix.variable("column", length // lanes) * lanes
    steps = itertools.product(range(row_lanes), range(lanes))
    stores = [loop.store(place(row + down, column + across)) for down, across in steps]

    # Threads past the last row repeat it, since every thread has to reach the barriers.
    method.line(f"const int member = item % {team};")
    method.line(f"const int row = min(item / {team}, {method.index(rows // row_lanes - 1)});")
    needed = reductions_in([x for store in stores for x in store.scalars()], method.inlined)
    exchange = f"reduce_team<{{}}, {team}>({{}}, scratch, thread_index)"
    method.team_reductions(needed, "1" if is_lone else team, exchange)
    with method.block(f"if (item / {team} == row)"):
        end = method.index(length // lanes)
        with method.block(f"for (int column = member; column < {end}; column += {team})"):
            method.stores(stores)
    return rows // row_lanes * macros[team]
