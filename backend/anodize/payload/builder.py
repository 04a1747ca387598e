"""Writes a plan out as the schema's `Program`."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from anodize.ir import index as ix
from anodize.ir.graph import Argument
from anodize.ir.index import Index
from anodize.ir.values import Buffer, Region, Value
from anodize.kernels.launch import Binding, KernelSource, Launch
from anodize.kernels.plan import Plan
from anodize.payload import schema
from anodize.payload.container import FORMAT_VERSION
from anodize.payload.expressions import ExpressionTable
from anodize.payload.libraries import share_libraries
from anodize.payload.report import Report
from anodize.payload.weights import Blob
from anodize.schedule.arena import follow_sizes, plan_arena, stack_arena

MSL_VERSION = 3 << 16 | 1

_CONTEXT_OPERATIONS = (schema.Operation.Context, schema.Operation.Counter)

T = TypeVar("T")

_SPARSE = 64  # a table is this many times the bytes that its dispatch moves in the smallest call


def constant_buffers(plan: Plan) -> Iterator[Buffer]:
    """The weights, and the first values of states, that a plan needs stored."""
    for launch in plan.launches:
        yield from (buffer for buffer in launch.bindings if buffer.data is not None)


def sparse_buffers(plan: Plan) -> set[Buffer]:
    """The tables that loops only gather from, such as an embedding that no matmul shares."""
    dense = {
        buffer
        for launch in plan.launches
        for buffer in launch.bindings
        if launch.entry != "anodize_loops"
        or ix.high(buffer.length) < _SPARSE * ix.low(launch.traffic)
    }
    return {buffer for buffer in constant_buffers(plan) if buffer.region is Region.Weight} - dense


def build_program(
    plan: Plan, places: Mapping[Buffer, tuple[Blob, int]], is_bounded: bool = True
) -> schema.ProgramT:
    """Unless sizes have useful upper bounds, memory is reserved by each call instead of at load."""
    return _Builder(plan, places, is_bounded).program()


def _table(kind: type[T], /, **fields: Any) -> T:
    table = kind()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


def _number(numbers: dict[T, int], item: T) -> int:
    return numbers.setdefault(item, len(numbers))


class _Builder:
    def __init__(
        self, plan: Plan, places: Mapping[Buffer, tuple[Blob, int]], is_bounded: bool
    ) -> None:
        self.is_bounded = is_bounded
        self.plan = plan
        self.places = places
        self.texts: dict[str, int] = {}
        self.blobs: dict[Blob, int] = {}
        # An expression knows a counter by its place in the graph.
        self.states = {buffer: number for number, buffer in enumerate(plan.graph.counters)}
        self.kernels: dict[Hashable, int] = {}
        self.kernel_tables: list[schema.KernelT] = []
        self.kernel_sources: list[KernelSource] = []
        self.expressions = ExpressionTable(self.text)
        self.expression = self.expressions.add
        # A model with states is called for every token, and soon meets its largest sizes anyway.
        has_states = any(b.region is Region.State for x in plan.launches for b in x.bindings)
        arrange = plan_arena if has_states else follow_sizes
        self.arena_offsets, self.arena_length = (arrange if is_bounded else stack_arena)(
            [[b for b in launch.bindings if b.region is Region.Arena] for launch in plan.launches]
        )

    def text(self, text: str) -> int:
        return _number(self.texts, text)

    def program(self) -> schema.ProgramT:
        graph = self.plan.graph
        dispatches = [self.dispatch(launch) for launch in self.plan.launches]
        self.share_libraries(dispatches)
        states = [self.state(buffer) for buffer in self.states]
        program = _table(
            schema.ProgramT,
            version=FORMAT_VERSION,
            mslVersion=MSL_VERSION,
            mathMode=schema.MathMode.Safe,
            inputs=[self.argument(argument) for argument in graph.inputs],
            outputs=[self.argument(argument) for argument in graph.outputs],
            checks=[
                _table(
                    schema.CheckT,
                    condition=self.expression(check.condition),
                    message=check.message,
                    values=[self.expression(value) for value in check.values],
                )
                for check in graph.checks
            ],
            rangeChecks=[
                _table(
                    schema.RangeCheckT,
                    input=check.input,
                    minimum=self.expression(check.minimum),
                    maximum=self.expression(check.maximum),
                    message=check.message,
                )
                for check in dict.fromkeys(graph.range_checks)
            ],
            blobs=[
                _table(
                    schema.BlobT,
                    key=c.key,
                    length=len(c.data),
                    checksum=c.checksum,
                    isSparse=c.is_sparse,
                )
                for c in self.blobs
            ],
            states=states,
            arenaLength=self.expression(self.arena_length),
            faults=self.plan.faults,
            kernels=self.kernel_tables,
            dispatches=dispatches,
            report=self.report(),
            expressions=self.expressions.entries,
            texts=list(self.texts),
            checksOverflow=graph.checks_overflow,
        )
        if any(entry.operation in _CONTEXT_OPERATIONS for entry in program.expressions):
            program.features = ["context"]
        return program

    def report(self) -> np.ndarray | None:
        if self.plan.schedule is None:
            return None
        report = Report.of(self.plan.graph, self.plan.schedule, self.places)
        return np.frombuffer(report.encode(), np.uint8)

    def argument(self, argument: Argument) -> schema.ArgumentT:
        content = argument.content
        if not isinstance(content, Value):
            kind = schema.Kind.Boolean if argument.is_boolean else schema.Kind.Integer
            value = self.expression(content)
            return _table(schema.ArgumentT, name=argument.name, kind=kind, value=value)
        sizes = dict(zip(argument.dim_order, content.shape, strict=True))
        return _table(
            schema.ArgumentT,
            name=argument.name,
            kind=schema.Kind.Tensor,
            dtype=content.dtype.scalar_type,
            sizes=[self.expression(sizes[dimension]) for dimension in sorted(sizes)],
            dimOrder=list(argument.dim_order),
            capacity=ix.high(content.count) * content.dtype.size if self.is_bounded else 0,
        )

    def state(self, buffer: Buffer) -> schema.StateT:
        state = _table(schema.StateT, name=buffer.key, length=ix.high(buffer.length))
        if not isinstance(buffer.length, int):
            state.positionLength = ix.common_factor(buffer.length)
        if buffer in self.plan.graph.counters:
            state.next = self.expression(self.plan.graph.counters[buffer])
        if buffer.data is not None:
            blob, state.initialOffset = self.places[buffer]
            state.initialBlob = _number(self.blobs, blob)
        return state

    def kernel(self, launch: Launch) -> int:
        macros = tuple((name, self.expression(value)) for name, value in launch.macros.items())
        source = tuple(map(self.text, launch.source))
        number = _number(self.kernels, (launch.entry, source, macros))
        if number == len(self.kernel_tables):
            table = _table(
                schema.KernelT,
                entry=launch.entry,
                source=list(source),
                macros=[_table(schema.MacroT, name=name, value=value) for name, value in macros],
                replacement=self.replacement(launch),
                tiling=launch.tiling and launch.tiling.encode(),
            )
            self.kernel_tables.append(table)
            self.kernel_sources.append(launch.source)
        return number

    def share_libraries(self, dispatches: list[schema.DispatchT]) -> None:
        """A kernel whose macros depend on the call is compiled alone, for each of their values."""
        guards: list[set[int]] = [set() for _ in self.kernel_tables]
        for dispatch in dispatches:
            guards[dispatch.kernel].add(dispatch.guard)
        varying = self.expressions.varying()
        kernels = zip(self.kernel_tables, self.kernel_sources, map(frozenset, guards), strict=True)
        share_libraries([k for k in kernels if varying.isdisjoint(m.value for m in k[0].macros)])

    def replacement(self, launch: Launch) -> schema.ReplacementT | None:
        if (other := launch.replacement) is None:
            return None
        return _table(
            schema.ReplacementT,
            condition=self.expression(other.condition),
            mslVersion=other.msl_version,
            entry=other.entry,
            source=list(map(self.text, other.source)),
            probeEntry=other.probe_entry,
            probeSource=list(map(self.text, other.probe_source)),
            threads=self.expression(launch.threads),
        )

    def dispatch(self, launch: Launch) -> schema.DispatchT:
        handles = (origin.debug_handle for origin in launch.origins)
        return _table(
            schema.DispatchT,
            kernel=self.kernel(launch),
            guard=self.expression(launch.guard),
            bindings=[self.binding(buffer, use) for buffer, use in launch.bindings.items()],
            parameters=[self.expression(parameter) for parameter in launch.parameters],
            threadgroups=[self.expression(count) for count in launch.threadgroups],
            threads=self.expression(launch.threads),
            traffic=self.expression(launch.traffic),
            extents=[self.expression(extent) for extent in launch.extents] or None,
            label=self.text(launch.label),
            module=self.text(launch.origins[0].module if launch.origins else ""),
            debugHandles=sorted({handle for handle in handles if handle is not None}),
        )

    def binding(self, buffer: Buffer, use: Binding) -> schema.BindingT:
        offset: Index = self.arena_offsets.get(buffer, 0)
        index = buffer.key
        if buffer.region is Region.Weight:
            blob, offset = self.places[buffer]
            index = _number(self.blobs, blob)
        elif buffer.region is Region.State:
            index = _number(self.states, buffer)
        access = schema.Access.ReadWrite if use.reads else schema.Access.Write
        return _table(
            schema.BindingT,
            region=getattr(schema.Region, buffer.region.name),
            access=access if use.writes else schema.Access.Read,
            dtype=buffer.dtype.scalar_type,
            index=index,
            offset=self.expression(offset),
            length=self.expression(buffer.length),
        )
