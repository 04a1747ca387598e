"""Compiles a family for each combination of its choices, and joins the results in one plan."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from anodize.ir import index as ix
from anodize.ir.dtypes import DType
from anodize.ir.graph import Argument, Check, Graph
from anodize.ir.index import Index
from anodize.ir.values import Buffer, Region, Source, Value
from anodize.kernels.launch import KernelSource, Launch
from anodize.kernels.plan import Plan, plan
from anodize.kernels.target import Target
from anodize.ops.family import NO_KERNEL, Call, Family


@dataclass(frozen=True, eq=False)
class Variant:
    choices: Mapping[Index, int]  # in the order in which they were made
    checks: Sequence[Check]
    result: Value
    launches: Sequence[Launch]

    @functools.cached_property
    def is_chosen(self) -> Index:
        """1 in a call that this variant serves, and 0 in any other."""
        result: Index = 1
        for index, option in self.choices.items():
            result = ix.select(result, ix.equal(index, option), 0)
        return result

    @property
    def scratch(self) -> list[Buffer]:
        buffers = dict.fromkeys(buffer for launch in self.launches for buffer in launch.bindings)
        return [buffer for buffer in buffers if buffer.region is Region.Arena]


def compile_variant(
    family: Family, target: Target, pick: Callable[[Index, Sequence[int]], int]
) -> Variant:
    call = Call(family, pick)
    family.check(call)
    result = family.build(call)
    call.graph.outputs.append(Argument("out", result, tuple(range(len(result.shape)))))
    compiled = plan(call.graph, target)
    assert not compiled.faults, "nothing reads the fault flag in eager mode"
    launches = [_specialized(launch, call.specialized) for launch in compiled.launches]
    return Variant(call.choices, call.graph.checks, result, launches)


def all_variants(family: Family, target: Target) -> Iterator[Variant]:
    """Each run takes the first option wherever it has a choice, and leaves the others for later."""
    pending: list[dict[Index, int]] = [{}]

    def pick(made: dict[Index, int], index: Index, options: Sequence[int]) -> int:
        if index not in made:
            pending.extend(made | {index: option} for option in reversed(options[1:]))
            made[index] = options[0]
        return made[index]

    while pending:
        yield compile_variant(family, target, functools.partial(pick, pending.pop()))


def _specialized(launch: Launch, constants: set[Index]) -> Launch:
    operands, macros = launch.source.operands, dict(launch.macros)
    for position, parameter in enumerate(launch.parameters):
        if parameter in constants:
            macros[f"PARAMETER{position}"] = parameter
            operands = operands.replace(f"parameters[{position}]", f"PARAMETER{position}")
    return replace(launch, source=replace(launch.source, operands=operands), macros=macros)


def join(variants: Sequence[Variant]) -> Plan:
    """Every variant's launches, each guarded by its choices. The graph has no inputs yet."""
    sizes = zip(*(variant.result.shape for variant in variants), strict=True)
    shape = [_select(dict(zip(variants, size, strict=True))) for size in sizes]
    result = Source(shape, Buffer(Region.Output, variants[0].result.dtype, ix.product(shape)))
    graph = Graph(outputs=[Argument("out", result, tuple(range(len(shape))))])
    is_served = sum(variant.is_chosen for variant in variants)
    graph.checks = [*_guarded_checks(variants), Check(is_served, NO_KERNEL)]
    scratch = _shared_scratch(variants)
    launches = [
        # A macro that depends on the call puts off compiling a kernel until its first use.
        _guarded(
            replace(x, macros={**x.macros, "IS_SERVED": is_served}, tiling=None, extents=()),
            v.is_chosen,
            scratch,
        )
        for v in variants
        for x in v.launches
    ]
    return Plan(graph, launches, faults=[])


def _select(indices: Mapping[Variant, Index]) -> Index:
    """The index of whichever variant is chosen."""
    chosen: dict[Index, Index] = defaultdict(int)
    for variant, index in indices.items():
        chosen[index] += variant.is_chosen
    *others, result = chosen
    for index in others:
        result = ix.select(chosen[index], index, result)
    return result


def _guarded_checks(variants: Sequence[Variant]) -> list[Check]:
    """Those that all variants make apply even when none is chosen, and then name the cause."""
    checks = []
    for check in dict.fromkeys(check for variant in variants for check in variant.checks):
        makers = [variant for variant in variants if check in variant.checks]
        applies = 1 if len(makers) == len(variants) else sum(v.is_chosen for v in makers)
        checks.append(replace(check, condition=ix.select(applies, check.condition, 1)))
    return checks


def _shared_scratch(variants: Sequence[Variant]) -> dict[Buffer, Buffer]:
    """Only one variant runs in a call, so the nth scratch buffers of all of them are one."""
    shared: dict[Buffer, Buffer] = {}
    for number in range(max(len(variant.scratch) for variant in variants)):
        own = {v: v.scratch[number] for v in variants if number < len(v.scratch)}
        length = _select({v: own[v].length if v in own else 0 for v in variants})
        shared |= dict.fromkeys(own.values(), Buffer(Region.Arena, DType.uint8, length))
    return shared


class _InParagraphs(KernelSource):
    """A payload stores each distinct text once, and variants differ in only a few paragraphs."""

    def __iter__(self) -> Iterator[str]:
        paragraphs = (f"{paragraph}\n\n" for paragraph in self.operands.split("\n\n"))
        return iter((*self.files, *paragraphs, self.entry_point))


def _guarded(launch: Launch, is_chosen: Index, scratch: Mapping[Buffer, Buffer]) -> Launch:
    return replace(
        launch,
        source=_InParagraphs(**vars(launch.source)),
        bindings={scratch.get(buffer, buffer): use for buffer, use in launch.bindings.items()},
        guard=ix.select(is_chosen, launch.guard, 0),
        label=launch.entry,
        traffic=0,
    )
