"""Groups the stored values into steps, each one dispatch as a rule."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from anodize.ir import index as ix
from anodize.ir.attention import Attention
from anodize.ir.experts import ExpertMatmul
from anodize.ir.graph import Graph
from anodize.ir.reading import Inlined, memory_loads
from anodize.ir.templates import Matmul, sample_of
from anodize.ir.values import InPlace, Loop, Map, Region, Source, Value, axes
from anodize.schedule.attention_prologue import HeadLoop, head_loop
from anodize.schedule.decisions import (
    AttentionStep,
    MatmulStep,
    Placement,
    Refusal,
    Schedule,
    Step,
)
from anodize.schedule.dependencies import MAX_BINDINGS, Dependencies
from anodize.schedule.epilogue import Section, fused_section, remaining_section
from anodize.schedule.first_row import first_row
from anodize.schedule.limits import Limits
from anodize.schedule.prologue import is_gate, is_norm, normalization, stored_operand
from anodize.schedule.slow_paths import slow_paths
from anodize.schedule.storage import Storage, assign_buffers

MAX_MERGED = MAX_BINDINGS // 6  # each may bring a result and a bias, beside its epilogue's needs
MAX_SHARED_READS = 4  # of a map that every threadgroup of a matvec computes again

_TOO_MANY_BUFFERS = "the kernel would need too many buffers"


def schedule(graph: Graph, limits: Limits) -> Schedule:
    storage = assign_buffers(graph, limits)
    fuser = _Fuser(storage, limits)
    steps = fuser.run()
    placement = Placement(storage.inlined, storage.buffers)
    return Schedule(steps, placement, fuser.refusals, [*graph.slow, *slow_paths(storage)])


class _Fuser:
    def __init__(self, storage: Storage, limits: Limits) -> None:
        self.limits = limits
        self.storage = storage
        self.order = Dependencies(storage, limits)
        self.refusals: list[Refusal] = []

    def run(self) -> list[Step]:
        siblings = self._sibling_matmuls()
        steps = [MatmulStep([]) for _ in siblings]
        for step, matmuls in zip(steps, siblings, strict=True):
            self.order.absorb(step, matmuls)
        for step, matmuls in zip(steps, siblings, strict=True):
            self._fuse_epilogues(step, matmuls)
        self._fuse_prologues(steps, is_norm)
        for value in self.storage.stored:
            if isinstance(value, Attention):
                self._fuse_head_loops(value)
        for step in steps:
            self._fuse_first_rows(step)
        # Last, since an epilogue computes each element only once.
        self._fuse_prologues(steps, is_gate)
        for value, reason in self.storage.reasons.items():
            if self._is_alone(value):
                self.refusals.append(Refusal("inlining", value, reason))
        self.refusals.sort(key=lambda refusal: refusal.value.serial)
        return self.order.ordered()

    def _is_alone(self, value: Value) -> bool:
        """Whether the value needs a kernel of its own, and may move into another one."""
        if value in self.storage.aliases or value in self.storage.overwrites:
            return False
        step = self.order.step_of[value]
        return not isinstance(step, MatmulStep) and not step.hosts

    def _sibling_matmuls(self) -> list[list[Matmul]]:
        """Those that become one matmul, with their weights end to end."""
        by_left: dict[object, list[list[Matmul]]] = defaultdict(list)
        for value in self.storage.stored:
            if isinstance(value, Matmul):
                groups = by_left[value.left.shape, value.left.at(axes(value.left.shape))]
                reasons = [_why_apart(value, group) for group in groups]
                if None in reasons:
                    groups[reasons.index(None)].append(value)
                    continue
                groups.append([value])
                self.refusals += [Refusal("merging", value, why) for why in reasons[:1] if why]
        return [group for groups in by_left.values() for group in groups]

    def _fuse_epilogues(self, step: MatmulStep, matmuls: list[Matmul]) -> None:
        readers = self.storage.readers
        feeding: dict[Value, list[Matmul]] = defaultdict(list)
        for matmul in matmuls:
            for reader in readers[matmul]:
                feeding[reader].append(matmul)
        fused: dict[Value, Section] = {}
        for loop in sorted(feeding, key=lambda loop: (-len(feeding[loop]), loop.serial)):
            if isinstance(loop, Loop) and loop not in self.storage.aliases:
                outcome = self._epilogue(step, feeding[loop], loop, fused)
                if isinstance(outcome, str):
                    self.refusals.append(Refusal("epilogue", loop, outcome))
                else:
                    fused[loop] = outcome

        while (sections := self._with_plain_stores(matmuls, fused)) is None:
            loop, _ = fused.popitem()
            self.refusals.append(Refusal("epilogue", loop, "the other columns would lie unevenly"))
        step.sections = sections
        self.order.absorb(step, fused)

    def _epilogue(
        self, step: MatmulStep, matmuls: list[Matmul], loop: Loop, fused: dict[Value, Section]
    ) -> Section | str:
        if loop in self.storage.overwrites:
            return "it replaces a state, so it waits for that state's readers"
        if not self._is_alone(loop):
            return "it is another matmul's epilogue"
        if not self.order.fit_one_kernel([*step.values, *fused, loop]):
            return _TOO_MANY_BUFFERS
        if self.order.reaches([x for x in self.order.needs(loop) if x not in matmuls], step):
            return "another of its operands needs this matmul first"
        section = fused_section(matmuls, loop, self.storage.inlined)
        if isinstance(section, str):
            return section
        for other in fused.values():
            if set(other.matmuls) & set(matmuls) and _overlap(section, other):
                return "another epilogue has those columns"
        return section

    def _with_plain_stores(
        self, matmuls: list[Matmul], fused: dict[Value, Section]
    ) -> list[Section] | None:
        """A matmul that has other readers is also stored as it is."""
        wanted = [m for m in matmuls if not set(self.storage.readers[m]) <= fused.keys()]
        sections = [section.also_storing(wanted) for section in fused.values()]
        for matmul in wanted:
            if (rest := remaining_section(matmul, list(fused.values()))) is None:
                return None
            sections += rest
        return sorted(sections, key=lambda section: matmuls.index(section.matmuls[0]))

    def _fuse_prologues(
        self, steps: Sequence[MatmulStep], suits: Callable[[Map, Inlined], bool]
    ) -> None:
        inlined = self.storage.inlined
        hosts: dict[Map, list[MatmulStep]] = defaultdict(list)
        for step in steps:
            if (operand := stored_operand(step.matmuls[0], inlined)) and suits(operand, inlined):
                hosts[operand].append(step)
        for operand, readers in hosts.items():
            if not self._is_alone(operand):
                continue
            for shared in self._shared_maps(operand, readers):
                if (reason := self._fuse_prologue(operand, shared, readers)) is None:
                    break
                self.refusals.append(Refusal("prologue", shared or operand, reason))

    def _shared_maps(self, operand: Map, steps: list[MatmulStep]) -> list[Map | None]:
        """What the prologue might have to store for other readers, the best choice first."""
        if not set(self.storage.readers[operand]) <= {m for step in steps for m in step.matmuls}:
            return [operand]
        maps = [x for x in self.storage.reads[operand] if isinstance(x, Map) and self._is_alone(x)]
        return [*(x for x in maps if is_norm(x, self.storage.inlined)), None]

    def _fuse_prologue(
        self, operand: Map, shared: Map | None, steps: list[MatmulStep]
    ) -> str | None:
        storage, values = self.storage, list(dict.fromkeys([shared or operand, operand]))
        matmuls = [matmul for step in steps for matmul in step.matmuls]
        if any(storage.buffers[value].region is not Region.Arena for value in values):
            return "it is an output too"
        if not all(self.order.fit_one_kernel([*step.computed, *values]) for step in steps):
            return _TOO_MANY_BUFFERS
        if any(_reads_beyond_left(m, value, storage) for m in matmuls for value in values):
            return "it is also a bias"
        if reason := self._why_not_redone(operand, shared, matmuls):
            return reason
        own = matmuls if shared is operand else [operand]
        others = [x for x in storage.readers[shared] if x not in own] if shared else []
        others += [host.values[0] for x in others for host in self.order.step_of[x].hosts]
        if any(self.order.reaches(matmuls, self.order.step_of[other]) for other in others):
            return "another of its readers cannot wait for the matmul"
        found = [normalization(s.matmuls[0], operand, shared, storage.inlined) for s in steps]
        if reasons := [reason for reason in found if isinstance(reason, str)]:
            return reasons[0]
        for step, prologue in zip(steps, found, strict=True):
            assert not isinstance(prologue, str)
            step.normalization = replace(prologue, stores_shared=bool(shared) and step is steps[0])
            for value in values:
                self.order.add_host(value, step)
        self.order.wait_for(others, steps[0])
        return None

    def _why_not_redone(
        self, operand: Map, shared: Map | None, matmuls: list[Matmul]
    ) -> str | None:
        """A norm that only these matmuls read is always worth it. The rest saves less."""
        inlined = self.storage.inlined
        if shared is None and is_norm(operand, inlined):
            return None
        if any(isinstance(m, ExpertMatmul) or ix.low(m.tokens) > 1 for m in matmuls):
            return "the matmul has experts, or never a single row"
        if ix.high(sum(m.depth * m.columns for m in matmuls)) > self.limits.redoing_weights:
            return "so many threadgroups would compute it that a dispatch costs less"
        if shared and not is_norm(shared, inlined):
            return "something other than a matmul reads it too"
        if shared and len(self.storage.reads[shared]) > MAX_SHARED_READS:
            return "it reads too much for every threadgroup to compute it"
        return None

    def _fuse_first_rows(self, step: MatmulStep) -> None:
        for source in step.values if isinstance(step.sections[0].columns, int) else ():
            for loop in self.storage.readers[source]:
                if (
                    isinstance(source, Matmul | Map)
                    and isinstance(loop, Map)
                    and self._is_alone(loop)
                ):
                    self._fuse_first_row(step, source, loop)

    def _fuse_first_row(self, step: MatmulStep, source: Matmul | Map, loop: Map) -> None:
        found = first_row(source, step.sections, loop, self.storage.inlined)
        others = [x for x in self.order.needs(loop) if x is not source]
        before = step.normalization.values if step.normalization else []
        if found is None or set(before) & set(others) or self.order.reaches(others, step):
            return
        stored = {store.target for section in step.sections for store in section.stores}
        private = [x for x in before if step.normalization and x is not step.normalization.shared]
        unbound = [*private, *(set(step.matmuls) - stored)]
        if self.order.fit_one_kernel([*before, *step.computed, loop], unbound):
            step.first_rows.append(found)
            self.order.add_host(loop, step)
            for other in others:
                self.order.wait_for([source], self.order.step_of[other])

    def _fuse_head_loops(self, attention: Attention) -> None:
        step = AttentionStep([])
        self.order.absorb(step, [attention])
        for loop in self.storage.reads[attention] if 0 not in attention.shape else ():
            if isinstance(loop, Loop) and self._is_alone(loop) and 0 not in loop.domain:
                others = [x for x in self.storage.readers[loop] if x is not attention]
                outcome = self._head_loop(step, attention, loop, others)
                if isinstance(outcome, str):
                    self.refusals.append(Refusal("attention's prologue", loop, outcome))
                else:
                    step.prologue.append(outcome)
                    self.order.add_host(loop, step)
                    self.order.wait_for(others, step)

    def _head_loop(
        self, step: AttentionStep, attention: Attention, loop: Loop, others: list[Value]
    ) -> HeadLoop | str:
        storage = self.storage
        if not self.order.fit_one_kernel([attention, loop, *(x.loop for x in step.prologue)]):
            return _TOO_MANY_BUFFERS
        if any(self.order.reaches([attention], self.order.step_of[other]) for other in others):
            return "another of its readers runs before the attention"
        reads = [
            x for x in storage.reads[loop] if not (isinstance(loop, InPlace) and x is loop.base)
        ]
        if storage.buffers[loop] in {storage.buffers[read] for read in reads}:
            return "it reads what it overwrites, so it cannot run once for each head"
        found = head_loop(attention, loop, storage.inlined, self.limits.prologue_terms)
        most = self.limits.prologue_elements  # even in the smallest call
        if not isinstance(found, str) and ix.low(ix.product(found.domain)) > most:
            return "it is too much work for one threadgroup"
        return found


def _why_apart(matmul: Matmul, group: list[Matmul]) -> str | None:
    """Why a matmul cannot join others that have its left operand."""
    first = group[0]
    for member in (first, matmul):
        bias = member.bias
        operands = getattr(bias, "operands", [] if bias is None else [bias])
        if member.weight_format is None or not all(isinstance(x, Source) for x in operands):
            return "weights or a bias are not constant"
        if member.columns % 2 != 0:
            return "a matmul has an odd number of columns"
    if matmul.weight_format != first.weight_format:
        return "their weights have different formats"
    if len({(m.dtype, m.staged_type, m.total_type) for m in (first, matmul)}) > 1:
        return "they have different types"
    return _TOO_MANY_BUFFERS if len(group) == MAX_MERGED else None


def _overlap(first: Section, second: Section) -> bool:
    if not (first.reorders and second.reorders):
        return True
    matmuls = list(dict.fromkeys([*first.matmuls, *second.matmuls]))
    return len(np.intersect1d(first.weight_rows(matmuls), second.weight_rows(matmuls))) > 0


def _reads_beyond_left(matmul: Matmul, operand: Value, storage: Storage) -> bool:
    return any(x.value is operand for x in memory_loads(sample_of([matmul.bias]), storage.inlined))
