"""Compiles a family for each combination of its choices, and merges the results into one plan.

Variants differ in a few paragraphs of generated source. The merged kernel holds each distinct
paragraph once, under an `#if` on macros that the runtime defines at first use.
"""

import functools
import graphlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anodize.ir import index as ix
from anodize.ir.dtypes import DType
from anodize.ir.graph import Argument, Check, Graph
from anodize.ir.index import Index
from anodize.ir.values import Buffer, Region, Source, Value
from anodize.kernels.launch import Launch
from anodize.kernels.plan import Plan, plan
from anodize.ops.family import Call, Family


@dataclass(frozen=True, eq=False)
class Variant:
    choices: Mapping[Index, int]  # in the order in which they were made
    checks: Sequence[Check]
    result: Value
    launches: Sequence[Launch]


def compile_variant(family: Family, pick: Callable[[Index, Sequence[int]], int]) -> Variant:
    call = Call(family, pick)
    family.check(call)
    result = family.build(call)
    call.graph.outputs.append(Argument("out", result, tuple(range(len(result.shape)))))
    compiled = plan(call.graph)
    assert not compiled.faults, "nothing reads the fault flag in eager mode"
    launches = [_specialized(launch, call.specialized) for launch in compiled.launches]
    return Variant(call.choices, call.graph.checks, result, launches)


def all_variants(family: Family) -> Iterator[Variant]:
    """Each run takes the first option wherever it has a choice, and leaves the others for later."""
    pending: list[dict[Index, int]] = [{}]

    def pick(made: dict[Index, int], index: Index, options: Sequence[int]) -> int:
        if index not in made:
            pending.extend(made | {index: option} for option in reversed(options[1:]))
            made[index] = options[0]
        return made[index]

    while pending:
        yield compile_variant(family, functools.partial(pick, pending.pop()))


def _specialized(launch: Launch, constants: set[Index]) -> Launch:
    *library, generated = launch.source
    macros = dict(launch.macros)
    for position, parameter in enumerate(launch.parameters):
        if parameter in constants:
            macros[f"PARAMETER{position}"] = parameter
            generated = generated.replace(f"parameters[{position}]", f"PARAMETER{position}")
    return replace(launch, source=(*library, generated), macros=macros)


def merge(variants: Sequence[Variant]) -> Plan:
    """The plan's graph has checks and the result's sizes, and no inputs yet."""
    sizes = zip(*(variant.result.shape for variant in variants), strict=True)
    shape = [_select(dict(zip(variants, size, strict=True))) for size in sizes]
    result = Source(shape, Buffer(Region.Output, variants[0].result.dtype, ix.product(shape)))
    graph = Graph(outputs=[Argument("out", result, tuple(range(len(shape))))])
    graph.checks = _merge_checks(variants)

    alike: dict[Hashable, dict[Variant, Launch]] = defaultdict(dict)
    lengths: dict[Hashable, dict[Variant, Index]] = defaultdict(dict)
    order: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for variant in variants:
        roles = _roles(variant)
        kinds = _numbered([_kind(launch, roles) for launch in variant.launches])
        for position, kind in enumerate(kinds):
            alike[kind][variant] = variant.launches[position]
            order.add(kind, *kinds[:position])
        for buffer, role in roles.items():
            lengths[role][variant] = buffer.length
    buffers = {
        role: Buffer(role[0], DType.uint8, _select(lengths[role]), role[1])  # type: ignore[index]
        for role in lengths
    }
    launches = [_merge_launches(alike[kind], buffers, variants) for kind in order.static_order()]
    return Plan(graph, launches, faults=[])


def _numbered(items: Sequence[Hashable]) -> list[Hashable]:
    """Tells equal items apart by their order."""
    return [(item, Counter(items[:position])[item]) for position, item in enumerate(items)]


def _roles(variant: Variant) -> dict[Buffer, Hashable]:
    """What each buffer is for, in terms that are the same for all variants."""
    buffers = dict.fromkeys(buffer for launch in variant.launches for buffer in launch.bindings)
    numbered: list[Any] = _numbered([(buffer.region, buffer.key) for buffer in buffers])
    return {
        buffer: (*place, count) for buffer, (place, count) in zip(buffers, numbered, strict=True)
    }


def _kind(launch: Launch, roles: Mapping[Buffer, Hashable]) -> Hashable:
    """Launches of one kind can share a dispatch."""
    bindings = tuple((roles[b], use.reads, use.writes) for b, use in launch.bindings.items())
    outline = (launch.source[:-1], len(_paragraphs(launch)), bool(launch.parameters))
    return (launch.entry, outline, bindings)


def _paragraphs(launch: Launch) -> list[str]:
    return [f"{paragraph}\n" for paragraph in launch.source[-1].split("\n\n")]


def _merge_checks(variants: Sequence[Variant]) -> list[Check]:
    alike: dict[Hashable, dict[Variant, Check]] = defaultdict(dict)
    for variant in variants:
        keys = _numbered([check.message for check in variant.checks])
        for key, check in zip(keys, variant.checks, strict=True):
            alike[key][variant] = check
    return [
        Check(
            _select({v: checks[v].condition if v in checks else 1 for v in variants}),
            next(iter(checks.values())).message,
            _select_each({variant: check.values for variant, check in checks.items()}),
        )
        for checks in alike.values()
    ]


def _merge_launches(
    launches: Mapping[Variant, Launch], buffers: Mapping[Hashable, Buffer], every: Sequence[Variant]
) -> Launch:
    def by_variant(part: Callable[[Launch], Any]) -> dict[Variant, Any]:
        return {variant: part(launch) for variant, launch in launches.items()}

    variant, first = next(iter(launches.items()))
    roles = _roles(variant)
    indices = dict.fromkeys(index for variant in every for index in variant.choices)
    choices = {index: f"CHOICE{number}" for number, index in enumerate(indices)}
    paragraphs = zip(*by_variant(_paragraphs).values(), strict=True)
    source = [
        _merge_texts(dict(zip(launches, texts, strict=True)), choices) for texts in paragraphs
    ]
    macros = {name: index for index, name in choices.items() if name in "".join(source)}
    for name in dict.fromkeys(name for launch in launches.values() for name in launch.macros):
        macros[name] = _select({v: x.macros[name] for v, x in launches.items() if name in x.macros})
    across, down, deep = _select_each(by_variant(lambda launch: launch.threadgroups))
    return replace(
        first,
        source=(*first.source[:-1], *source),
        macros=macros,
        bindings={buffers[roles[buffer]]: use for buffer, use in first.bindings.items()},
        parameters=_select_each(by_variant(lambda launch: launch.parameters)),
        threadgroups=(across, down, deep),
        threads=_select(by_variant(lambda launch: launch.threads)),
        guard=_select({v: launches[v].guard if v in launches else 0 for v in every}),
        label=first.entry,
        traffic=0,
    )


class _Decision(NamedTuple):
    """Each branch is the options of `index` that lead to it, and an outcome or another decision."""

    choice: Index
    branches: tuple[tuple[tuple[int, ...], Any], ...]


def _decide(outcomes: Mapping[Variant, Hashable], depth: int = 0) -> Any:
    """A decision tree that asks only about the choices that matter."""
    if len(set(outcomes.values())) == 1:
        return next(iter(outcomes.values()))
    choice = list(next(iter(outcomes)).choices)[depth]
    by_option: dict[int, dict[Variant, Hashable]] = defaultdict(dict)
    for variant, outcome in outcomes.items():
        by_option[variant.choices[choice]][variant] = outcome
    options: dict[Hashable, tuple[int, ...]] = defaultdict(tuple)
    for option, part in by_option.items():
        options[_decide(part, depth + 1)] += (option,)
    if len(options) == 1:
        return next(iter(options))
    return _Decision(choice, tuple((leading, tree) for tree, leading in options.items()))


def _select(indices: Mapping[Variant, Index]) -> Index:
    """The index of whichever variant a call is."""

    def expression(tree: Any) -> Index:
        if not isinstance(tree, _Decision):
            return tree
        *branches, (_, last) = tree.branches
        result = expression(last)
        for options, branch in branches:
            is_taken = sum(ix.equal(tree.choice, option) for option in options)
            result = ix.select(is_taken, expression(branch), result)
        return result

    return expression(_decide(indices))


def _select_each(lists: Mapping[Variant, Sequence[Index]]) -> tuple[Index, ...]:
    return tuple(
        _select({v: items[position] for v, items in lists.items() if position < len(items)})
        for position in range(max(map(len, lists.values())))
    )


def _merge_texts(texts: Mapping[Variant, str], macros: Mapping[Index, str]) -> str:
    """Texts of one length often differ only in a type here and there, so lines are merged too."""
    by_length: dict[int, dict[Variant, str]] = defaultdict(dict)
    for variant, text in texts.items():
        by_length[text.count("\n")][variant] = text
    merged: dict[Variant, str] = {}
    for alike in by_length.values():
        lines = zip(*(text.splitlines(keepends=True) for text in alike.values()), strict=True)
        by_line = "".join(_conditional(dict(zip(alike, x, strict=True)), macros) for x in lines)
        merged |= dict.fromkeys(alike, by_line)
    return min(_conditional(texts, macros), _conditional(merged, macros), key=len)


def _conditional(texts: Mapping[Variant, str], macros: Mapping[Index, str]) -> str:
    """The text of whichever variant the macros describe."""
    conditions: dict[str, list[str]] = defaultdict(list)

    def visit(tree: Any, path: Sequence[str]) -> None:
        if not isinstance(tree, _Decision):
            conditions[tree].append(" && ".join(path))
            return
        for options, branch in tree.branches:
            tests = " || ".join(f"{macros[tree.choice]} == {option}" for option in options)
            visit(branch, [*path, f"({tests})"])

    visit(_decide(texts), [])
    if len(conditions) == 1:
        return next(iter(conditions))
    return "".join(
        f"#if {' || '.join(paths)}\n{text}#endif\n" for text, paths in conditions.items()
    )
