"""Decides which values are stored. All others are computed inside the kernels that read them."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.affine import Quantized
from anodize.ir.reading import CASTS, is_from_memory, look_through, memory_loads
from anodize.ir.scalar import Load, Scalar
from anodize.ir.templates import Matmul
from anodize.ir.values import (
    MAX_INDEX_COMPLEXITY,
    MAX_RECOMPUTE_COST,
    InPlace,
    Loop,
    Map,
    Source,
    Value,
    axes,
)
from anodize.schedule.limits import Limits

MAX_OPERANDS = 20  # Metal has 31 buffer slots, and merged kernels need some too

Readers = dict[Value, list[Load]]  # each stored value that reads a value, with its loads


@dataclass(frozen=True)
class Inlining:
    stored: list[Value]  # operands first
    inlined: frozenset[Value]
    reasons: dict[Value, str]  # why a map that has readers is stored


@dataclass
class _Body:
    """What has been inlined so far into the kernel of one stored value."""

    operands: set[Value] = field(default_factory=set)
    inlined: int = 0
    row: frozenset[ix.Variable] | None = None  # the variables that its reductions depend on
    branches: bool = False  # a load may then lie out of bounds, on a side that is not taken


def choose_stored(results: Sequence[Value], limits: Limits) -> Inlining:
    """Readers are visited before what they read, so every use of a value is known at its turn."""
    uses: dict[Value, Readers] = defaultdict(lambda: defaultdict(list))
    bodies: dict[Value, _Body] = {}
    inlined: set[Value] = set()
    reasons: dict[Value, str] = {}
    pending: list[tuple[int, Value]] = []
    queued: set[Value] = set()

    def queue(value: Value) -> None:
        if value not in queued and not isinstance(value, Source):
            queued.add(value)
            heapq.heappush(pending, (-value.serial, value))

    def note(reader: Value, scalars: Sequence[Scalar]) -> None:
        bodies[reader].branches |= any(isinstance(x, sc.Branch) for x in sc.walk(scalars))
        for load in sc.loads_in(scalars):
            if load.value.is_reduction:
                bodies[reader].row = ix.variables_of(*load.indices)
            elif load not in uses[load.value][reader]:
                uses[load.value][reader].append(load)
                bodies[reader].operands.add(load.value)
                queue(load.value)

    for result in results:
        queue(result)
    while pending:
        _, value = heapq.heappop(pending)
        readers = uses[value]
        reason = _why_stored(value, readers, bodies, limits) if isinstance(value, Map) else None
        if isinstance(value, Map) and reason is None:
            inlined.add(value)
            for reader, loads in readers.items():
                bodies[reader].operands.remove(value)
                bodies[reader].inlined += len(loads)
                note(reader, [value.definition(load.indices) for load in loads])
            continue
        if reason and readers:
            reasons[value] = reason
        bodies[value] = _Body()
        note(value, value.sample())
        if isinstance(value, InPlace):
            queue(value.base)
    for value in bodies:
        if _is_cast_of_stored(value, uses, inlined):
            inlined.add(value)
            reasons.pop(value, None)
    stored = [value for value in reversed(bodies) if value not in inlined]
    return Inlining(stored, frozenset(inlined), reasons)


def _is_cast_of_stored(value: Value, uses: dict[Value, Readers], inlined: set[Value]) -> bool:
    """Such a cast would be a dispatch of its own, where its readers can cast as they load."""
    if not isinstance(value, Map) or value.keep or not value.sample():
        return False
    cast = look_through(value.sample()[0], inlined)
    if not (isinstance(cast, sc.Convert) and cast.dtype.is_float):
        return False
    load = look_through(cast.operands[0], inlined)
    if not isinstance(load, Load) or not is_from_memory(load, inlined):
        return False
    is_epilogue = isinstance(load.value, Matmul) and len(uses[load.value]) == 1
    return not is_epilogue and not any(sc.lookups_in(load.indices))


def _why_stored(
    value: Map, readers: Readers, bodies: dict[Value, _Body], limits: Limits
) -> str | None:
    if isinstance(value, Quantized) and len(readers) == 1:
        if not _takes_its_reader_along(value, readers, bodies):
            return "its codes are the smallest thing to store"
    elif value.keep:
        return "its operator asks for it to be stored"
    elif value.keep is None and value.recompute_cost > MAX_RECOMPUTE_COST:
        # One loop can redo arithmetic for less than it costs to store the result and load it.
        (reader, loads), *others = readers.items()
        if others:
            return f"{len(readers)} kernels read it, and it is not cheap"
        if not isinstance(reader, Loop):
            return "a hand-written kernel would compute each element many times"
        if len(loads) > limits.most_repeats:
            return f"its reader would compute it {len(loads)} times"
    if _is_last_residual(value, readers, bodies):
        return "a matmul can store it, with the kernels that earlier layers have"
    misfits = (
        _misfit(value, reader, bodies[reader], loads, limits) for reader, loads in readers.items()
    )
    return next(filter(None, misfits), None)


def _is_last_residual(value: Map, readers: Readers, bodies: dict[Value, _Body]) -> bool:
    """Whether it adds a matmul's results to something, for a norm of only some of its rows."""
    if len(readers) != 1 or value.reduces:
        return False
    (reader,) = readers
    if bodies[reader].row is None or ix.high(reader.count) >= ix.high(value.count):
        return False
    total = look_through(value.definition(axes(value.shape)), CASTS, casts=True)
    if not (isinstance(total, sc.Apply) and total.function == "+"):
        return False
    terms = [load.value for load in memory_loads([total], CASTS) if load.value.count == value.count]
    return len(terms) == 2 and any(isinstance(term, Matmul) for term in terms)


def _takes_its_reader_along(value: Map, readers: Readers, bodies: dict[Value, _Body]) -> bool:
    """Whether the kernel that would store these codes can run their reader as well."""
    ((reader, loads),) = readers.items()
    body = bodies[reader]
    follows_another = any(isinstance(operand, Matmul) for operand in body.operands)
    is_elementwise = len(loads) == 1 and body.row is None and reader.count == value.count
    return isinstance(reader, Map) and is_elementwise and not follows_another


def _misfit(
    value: Map, reader: Value, body: _Body, loads: list[Load], limits: Limits
) -> str | None:
    if len(body.operands | {*value.operands}) > MAX_OPERANDS:
        return "its reader would need too many buffers"
    if body.inlined + len(loads) > limits.most_inlined:
        return "its reader's code would be too long"
    if any(ix.complexity(*load.indices) > MAX_INDEX_COMPLEXITY for load in loads):
        return "its reader's indices would be too long"
    if value.reduces and not all(_is_row(value, reader, body, load, limits) for load in loads):
        return "its reader could not compute each row's reduction just once"
    return None


def _is_row(value: Map, reader: Value, body: _Body, load: Load, limits: Limits) -> bool:
    """Whether the reader's kernel can compute each element of a reduction exactly once."""
    if not isinstance(reader, Loop):
        return False
    variables = ix.variables_of(*axes(reader.domain))
    row = ix.variables_of(*load.indices)
    rows = ix.product(variable.extent for variable in row)
    row_length = ix.product(variable.extent for variable in variables - row)
    # Reductions are computed ahead of any branch, so their rows have to exist.
    is_always_read = isinstance(reader, Map) and not body.branches
    sides = zip(load.indices, value.shape, strict=True)
    return (
        row <= variables
        and body.row in (None, row)
        and ix.high(rows) <= ix.high(value.count)
        and ix.high(row_length) <= limits.longest_row
        and not any(sc.lookups_in(load.indices))
        and (is_always_read or all(ix.within(index, 0, size) == 1 for index, size in sides))
    )
