"""Which steps must run before which, and an order that keeps to that."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence

from anodize.ir import index as ix
from anodize.ir.values import Loop, Region, Source, Value
from anodize.schedule.decisions import Step
from anodize.schedule.limits import Limits
from anodize.schedule.storage import Storage

MAX_BINDINGS = 29  # of Metal's 31 slots, one holds the parameters and one the fault flag


class Dependencies:
    def __init__(self, storage: Storage, limits: Limits) -> None:
        self.limits = limits
        self.storage = storage
        self.step_of = {value: Step([value]) for value in storage.stored}
        self._waits: dict[Value, list[Value]] = defaultdict(list)
        for value, state in storage.overwrites.items():
            self._waits[value] += storage.readers[state]

    def absorb(self, step: Step, values: Iterable[Value]) -> None:
        for value in values:
            step.values.append(value)
            self.step_of[value] = step

    def add_host(self, loop: Value, host: Step) -> None:
        """`host` may run `loop`, so whatever waits for the loop must wait for the host too."""
        self.step_of[loop].hosts += (host,)
        self.wait_for([value for value, waits in self._waits.items() if loop in waits], host)

    def wait_for(self, values: Iterable[Value], step: Step) -> None:
        for value in values:
            self._waits[value].append(step.values[0])

    def fit_one_kernel(self, values: Sequence[Value], unbound: Iterable[Value] = ()) -> bool:
        """`unbound` are those of them that the kernel keeps in registers."""
        reads = (read for value in values for read in self.storage.reads[value])
        touched = {*values, *reads}.difference(unbound)
        return len({self.storage.buffers[value] for value in touched}) <= MAX_BINDINGS

    def needs(self, value: Value) -> list[Value]:
        """What must run first: its operands, and the readers of a state that it overwrites."""
        needs = [*self.storage.reads[value], *self._waits.get(value, ())]
        return [need for need in needs if need is not value and not isinstance(need, Source)]

    def reaches(self, values: Sequence[Value], target: Step) -> bool:
        """Whether any of the values is computed by `target`, or has to wait for it."""
        pending = [self.step_of[value] for value in values]
        seen = set(pending)
        while pending and target not in seen:
            found = set(self._predecessors(pending.pop())) - seen
            seen |= found
            pending.extend(found)
        return target in seen

    def _predecessors(self, step: Step) -> list[Step]:
        steps = (self.step_of[need] for value in step.values for need in self.needs(value))
        return [other for other in dict.fromkeys(steps) if other is not step]

    def ordered(self) -> list[Step]:
        """Follows the graph's order, but lets small loops join an earlier dispatch."""
        steps = list(dict.fromkeys(self.step_of.values()))
        waiting = {step: set(self._predecessors(step)) for step in steps}
        successors: dict[Step, list[Step]] = defaultdict(list)
        for step in steps:
            for predecessor in waiting[step]:
                successors[predecessor].append(step)
        ready: list[tuple[int, Step]] = []

        def start(step: Step) -> None:
            if step.values[0] in self.storage.aliases or 0 in step.values[0].shape:
                finish(step)
            else:
                heapq.heappush(ready, (step.values[0].serial, step))

        def finish(step: Step) -> None:
            for successor in successors[step]:
                waiting[successor].remove(step)
                if not waiting[successor]:
                    start(successor)

        for step in [step for step in steps if not waiting[step]]:
            start(step)
        ordered = []
        while ready:
            queue = [step for _, step in sorted(ready)]
            first = self._overdue(queue) or queue[0]
            group = self._with_companions(first, [step for step in queue if step is not first])
            ready[:] = sorted(entry for entry in ready if entry[1] not in group)
            shared = Step([step.values[0] for step in group], first.hosts)
            ordered.append(shared if len(group) > 1 else first)
            for step in group:
                finish(step)
        assert not any(waiting.values()), "fusion made a cycle"
        return ordered

    def _overdue(self, ready: Sequence[Step]) -> Step | None:
        """A state's write waits for a dispatch to share, until its operands hold much memory."""
        writes = [step for step in ready if step.values[0] in self.storage.overwrites]
        reads = (read for step in writes for read in self.storage.reads[step.values[0]])
        held = {self.storage.buffers[read] for read in reads}
        length = sum(ix.high(buffer.length) for buffer in held if buffer.region is Region.Arena)
        return writes[0] if length > self.limits.held_bytes else None

    def _with_companions(self, first: Step, ready: Sequence[Step]) -> list[Step]:
        group = [first]
        for step in filter(self._is_small_loop, ready if self._is_small_loop(first) else []):
            values = [member.values[0] for member in (*group, step)]
            if step.hosts == first.hosts and self.fit_one_kernel(values):
                group.append(step)
        return group

    def _is_small_loop(self, step: Step) -> bool:
        value = step.values[0]
        if not isinstance(value, Loop):
            return False
        return ix.high(ix.product(value.domain)) * value.dtype.size <= self.limits.small_loop_bytes
