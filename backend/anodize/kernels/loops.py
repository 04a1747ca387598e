"""Launches `loops.metal`, whose whole body is generated from maps, reductions and updates."""

from collections.abc import Sequence

from anodize.ir import index as ix
from anodize.ir.index import Index, Indices
from anodize.ir.values import Loop, Reduce, Value, axes, reductions_in
from anodize.kernels.devices import Device, per_device, power_of_two_below
from anodize.kernels.emit import Method
from anodize.kernels.launch import Kernel, Launch
from anodize.kernels.vectors import lanes_for

MIN_ELEMENTS_PER_MEMBER = 8  # a team wider than this allows spends its time combining


def launch_loops(loops: Sequence[Loop], faults: list[str], guard: Index = 1) -> Launch:
    kernel = Kernel(faults)
    macros = {"THREADS": per_device(lambda device: device.loop_threads)}
    entry = Method(kernel)
    first_group: Index = 0
    for number, loop in enumerate(loops):
        method = Method(kernel)
        if reductions_in(loop.store(axes(loop.domain)).scalars()):
            threads = _write_rows(method, loop, macros, f"TEAM{number}")
        else:
            threads = _write_elements(method, loop)
        method.finish(f"void loop{number}(int item, int thread_index, threadgroup long* scratch)")

        end = first_group + ix.ceil_divide(threads, macros["THREADS"])
        with entry.block(f"if (group < {entry.index(end)})" if loop is not loops[-1] else ""):
            item = f"(group - {entry.index(first_group)}) * THREADS + thread_index"
            entry.line(f"return loop{number}({item}, thread_index, scratch);")
        first_group = end
    entry.finish("void run(int group, int thread_index, threadgroup long* scratch)")
    return kernel.launch(
        "loops",
        "Loops",
        macros=macros,
        threadgroups=[first_group],
        threads=macros["THREADS"],
        guard=guard,
        label=describe(loops),
        values=loops,
    )


def describe(values: Sequence[Value]) -> str:
    """The operators that gave rise to some values."""
    names = (value.origin.operator if value.origin else "copy" for value in values)
    return ", ".join(dict.fromkeys(names))


def _write_elements(method: Method, loop: Loop) -> Index:
    """A thread owns a few consecutive elements. Returns how many threads that takes."""
    count = ix.product(loop.domain)
    lanes = lanes_for(count, loop.dtype)
    item = ix.variable("item", count // lanes)
    with method.block(f"if (item < {method.index(count // lanes)})"):
        places = [ix.unflatten(item * lanes + lane, loop.domain) for lane in range(lanes)]
        method.stores([loop.store(place) for place in places])
    return count // lanes


def _write_rows(method: Method, loop: Loop, macros: dict[str, Index], team: str) -> Index:
    """A team of threads owns a row: it computes the row's reductions, then stores the row."""
    variables = axes(loop.domain)
    reductions = reductions_in(loop.store(variables).scalars())
    shared = ix.variables_of(*(index for load in reductions for index in load.indices))
    is_outer = [bool(ix.variables_of(variable) & shared) for variable in variables]
    outer_shape = [size if outer else 1 for size, outer in zip(loop.domain, is_outer, strict=True)]
    inner_shape = [1 if outer else size for size, outer in zip(loop.domain, is_outer, strict=True)]
    rows, length = ix.product(outer_shape), ix.product(inner_shape)
    lanes = lanes_for(length, loop.dtype)
    row = ix.unflatten(ix.variable("row", rows), outer_shape)
    column = ix.variable("column", length // lanes)

    def place(lane: int) -> Indices:
        inner = ix.unflatten(column * lanes + lane, inner_shape)
        return tuple(a + b for a, b in zip(row, inner, strict=True))

    extents = [load.value.extent for load in reductions if isinstance(load.value, Reduce)]
    work = max(map(ix.high, [length, *extents]))
    macros[team] = per_device(lambda device: _team(device, ix.low(rows), work))

    # Threads past the last row repeat it, since every thread has to reach the barriers.
    method.line(f"const int member = item % {team};")
    method.line(f"const int row = min(item / {team}, {method.index(rows - 1)});")
    stores = [loop.store(place(lane)) for lane in range(lanes)]
    for load in reductions_in([scalar for store in stores for scalar in store.scalars()]):
        assert isinstance(load.value, Reduce)
        total = method.reduction(load, team, "member")
        combine = f"reduce_team<{load.value.combine}, {team}>"
        method.line(f"{total} = {combine}({total}, scratch, thread_index);")
        method.bind(load, total)
    with method.block(f"if (item / {team} == row)"):
        end = method.index(length // lanes)
        with method.block(f"for (int column = member; column < {end}; column += {team})"):
            method.stores(stores)
    return rows * macros[team]


def _team(device: Device, rows: int, work: int) -> int:
    """A SIMD group for each row, or more when there are too few rows to fill the GPU."""
    wanted = max(device.busy_threads // max(rows, 1), 32)
    return power_of_two_below(min(wanted, work // MIN_ELEMENTS_PER_MEMBER, device.widest_team))
