"""Gives each stored value a buffer, and drops the copies that sharing one makes needless."""

from collections import defaultdict
from dataclasses import dataclass, replace

from anodize.ir import index as ix
from anodize.ir.graph import Graph
from anodize.ir.reading import Inlined, look_through, memory_loads
from anodize.ir.scalar import Load
from anodize.ir.values import Buffer, InPlace, Map, Region, Source, Value, axes, copy
from anodize.schedule.inlining import choose_stored
from anodize.schedule.limits import Limits


@dataclass
class Storage:
    stored: list[Value]  # operands first
    inlined: frozenset[Value]
    reasons: dict[Value, str]  # why a map is not inlined
    buffers: dict[Value, Buffer]  # of the stored values, and of the sources that they read
    reads: dict[Value, list[Value]]  # the stored values and sources that each one needs
    readers: dict[Value, list[Value]]
    aliases: set[Value]  # copies that share their original's buffer, and so need no kernel
    overwrites: dict[Value, Source]  # the values that replace a state's contents


def assign_buffers(graph: Graph, limits: Limits) -> Storage:
    outputs = {
        copy(output.content): number
        for number, output in enumerate(graph.outputs)
        if isinstance(output.content, Value)
    }
    overwrites: dict[Value, Source] = {copy(new): state for state, new in graph.updates.items()}
    inlining = choose_stored([*outputs, *overwrites], limits)
    stored, inlined = inlining.stored, inlining.inlined
    for value, state in list(overwrites.items()):
        if _reads_changing_state(value, state, graph, inlined):
            stored.append(copy(value))
            overwrites[stored[-1]] = overwrites.pop(value)

    buffers: dict[Value, Buffer] = {}
    readers: dict[Value, list[Value]] = defaultdict(list)
    storage = Storage(stored, inlined, inlining.reasons, buffers, {}, readers, set(), overwrites)
    for value in stored:
        storage.reads[value] = _reads(value, inlined)
        for operand in storage.reads[value]:
            readers[operand].append(value)
            if isinstance(operand, Source):
                is_scratch = operand.buffer.region is Region.Arena  # which may become an output
                buffers[operand] = replace(operand.buffer) if is_scratch else operand.buffer
    for value, state in list(overwrites.items()):
        if chain := _updates_in_place(value, state, storage):
            storage.aliases.update(chain)
            del overwrites[value]

    bases = {value.base for value in stored if isinstance(value, InPlace)}
    for value in stored:
        original = _original(value, inlined)
        is_spare = original is not None and buffers[original].region is Region.Arena
        if is_spare and original and value in outputs:
            buffers[original].region = Region.Output
            buffers[original].key = outputs[value]
            storage.aliases.add(value)
        if is_spare and original and value in bases and readers[original] == [value]:
            storage.aliases.add(value)

        if isinstance(value, InPlace):
            buffers[value] = buffers[value.base]
        elif original and value in storage.aliases:
            buffers[value] = buffers[original]
        elif value in outputs:
            buffers[value] = Buffer(Region.Output, value.dtype, value.count, outputs[value])
        elif value in overwrites:
            buffers[value] = overwrites[value].buffer
        else:
            buffers[value] = Buffer(Region.Arena, value.dtype, value.count)
    return storage


def _reads(value: Value, inlined: Inlined) -> list[Value]:
    loaded = [load.value for load in memory_loads(value.sample(), inlined)]
    return list(dict.fromkeys([value.base, *loaded] if isinstance(value, InPlace) else loaded))


def _is_same_place(load: Load, value: Value) -> bool:
    """Whether `load`, in the sample of `value`, reads at the offset that is being written."""
    return load.offset == ix.flatten(axes(value.shape), value.shape)


def _original(value: Value, inlined: Inlined) -> Value | None:
    """The stored value that `value` is a byte-for-byte copy of."""
    if not isinstance(value, Map) or not value.sample():
        return None
    load = look_through(value.sample()[0], inlined)
    if not isinstance(load, Load) or load.value.is_reduction or not _is_same_place(load, value):
        return None
    return load.value if (load.dtype, load.value.count) == (value.dtype, value.count) else None


def _reads_changing_state(value: Value, state: Source, graph: Graph, inlined: Inlined) -> bool:
    """Whether writing `value` straight into the state could race with a read of an old one."""
    return any(
        load.value in graph.updates and not (load.value is state and _is_same_place(load, value))
        for load in memory_loads(value.sample(), inlined)
    )


def _updates_in_place(final: Value, state: Source, storage: Storage) -> list[Value]:
    """The copies from a state through its updates and back, if nothing needs an older version."""
    copies = [final]
    version = _original(final, storage.inlined)
    while isinstance(version, InPlace):
        copies.append(version.base)
        version = _original(version.base, storage.inlined)
        if version is None or storage.readers[version] != [copies[-1]]:
            return []
    return copies if version is state else []
