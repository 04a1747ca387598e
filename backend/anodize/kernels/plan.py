"""From a graph to its launches."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from anodize.ir import index as ix
from anodize.ir.experts import ExpertMatmul
from anodize.ir.graph import Graph
from anodize.ir.index import Index
from anodize.ir.recurrence import Recurrence
from anodize.ir.sampling import BlockSummaries, Choices
from anodize.ir.scans import Accumulation, Scan
from anodize.ir.values import Loop
from anodize.ir.verify import verify
from anodize.kernels import attention, matmul
from anodize.kernels.chains import launch_chain
from anodize.kernels.choices import all_of
from anodize.kernels.devices import Device
from anodize.kernels.experts import launch_experts
from anodize.kernels.launch import Launch, Planning
from anodize.kernels.literals import share_kernels
from anodize.kernels.loops import launch_loops
from anodize.kernels.recurrence import launch_recurrence
from anodize.kernels.sampling import launch_choices, launch_summaries
from anodize.kernels.scans import launch_accumulation, launch_scan
from anodize.kernels.side_by_side import share_dispatches
from anodize.kernels.target import PORTABLE, Target
from anodize.schedule.decisions import AttentionStep, MatmulStep, Schedule, Step
from anodize.schedule.shared_weights import steps_to_keep_apart
from anodize.schedule.steps import schedule


@dataclass(frozen=True)
class Plan:
    graph: Graph
    launches: list[Launch]
    faults: list[str]  # what a kernel may report
    schedule: Schedule | None = None


def plan(graph: Graph, target: Target = PORTABLE) -> Plan:
    return plan_together([(graph, target)])[0]


def plan_together(graphs: Sequence[tuple[Graph, Target]]) -> list[Plan]:
    """The graphs of one file, which stores each of their weights once."""
    for graph, _ in graphs:
        verify(graph)
    schedules = [schedule(graph, target.device) for graph, target in graphs]
    kept_apart = steps_to_keep_apart(schedules)
    pairs = zip(graphs, schedules, strict=True)
    return [_plan(graph, target, decided, kept_apart) for (graph, target), decided in pairs]


def _plan(graph: Graph, target: Target, decided: Schedule, kept_apart: Container[Step]) -> Plan:
    planning = Planning(target, decided.placement, kept_apart)
    launches: list[Launch] = []
    one_row: dict[int, MatmulStep] = {}
    runs = [list(run) for _, run in groupby(decided.steps, key=_may_be_chained)]
    for run, following in zip_longest(runs, runs[1:]):
        is_routing = following and _may_be_chained(run[0]) and _has_experts(following[0])
        if is_routing:
            launches += launch_chain([_loops(step) for step in run if not step.hosts], planning)
            run = [step for step in run if step.hosts]  # only later steps wait for these
        for step in run:
            if isinstance(step, MatmulStep) and not _has_experts(step) and _has_one_row(step):
                one_row[len(launches)] = step
            launches += _launches(step, planning)
    launches = share_kernels(share_dispatches(launches, one_row, planning))
    return Plan(graph, launches, planning.faults, decided)


def _loops(step: Step) -> list[Loop]:
    """What a step computes, if that is only loops."""
    values = [] if isinstance(step, MatmulStep) else step.values
    return [value for value in values if isinstance(value, Loop) and 0 not in value.domain]


def _may_be_chained(step: Step) -> bool:
    return bool(_loops(step)) and not step.follows_host


def _has_experts(step: Step) -> bool:
    return isinstance(step.values[0], ExpertMatmul)


def _has_one_row(step: MatmulStep) -> bool:
    """Whether it may have. Its first launch is then the matvec for one row."""
    return ix.at_most(step.matmuls[0].rows, 1) != 0


def _launches(step: Step, planning: Planning) -> Iterator[Launch]:
    first = step.values[0]
    if isinstance(step, MatmulStep):
        yield from (launch_experts if _has_experts(step) else matmul.launch_matmul)(step, planning)
    elif isinstance(step, AttentionStep):
        yield from attention.launch_attention(step, planning)
    elif isinstance(first, Recurrence):
        yield launch_recurrence(first, planning)
    elif isinstance(first, BlockSummaries):
        yield launch_summaries(first, planning)
    elif isinstance(first, Choices):
        yield launch_choices(first, planning)
    elif isinstance(first, Scan):
        yield launch_scan(first, planning)
    elif isinstance(first, Accumulation) and 0 not in first.domain:
        yield launch_accumulation(first, planning)
    elif loops := _loops(step):
        guard = planning.target.choose(lambda device: _is_left_to_itself(step, device))
        if guard != 0:
            yield launch_loops(loops, planning, guard)


def _is_left_to_itself(step: Step, device: Device) -> Index:
    """Whether a step has to run, since it has no host or one that cannot run it in this call."""

    def runs_prologue(host: Step) -> Index:
        if isinstance(host, MatmulStep) and step.follows_host:
            return ix.at_most(host.matmuls[0].rows, 1)
        if isinstance(host, MatmulStep):
            return matmul.runs_prologue(host, device)
        assert isinstance(host, AttentionStep)
        return attention.runs_prologue(host, device)

    return ix.negated(all_of(*map(runs_prologue, step.hosts))) if step.hosts else 1
