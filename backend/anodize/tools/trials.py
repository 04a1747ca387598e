"""Runs a file with some of its kernels retiled, and times each kernel. `tune.py` drives it."""

import io
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.exir.schema import BackendDelegateInlineData
from executorch.runtime import Runtime

from anodize import native
from anodize.errors import InputError, blaming_input
from anodize.explain import expression_values
from anodize.payload import container, schema
from anodize.payload.retiling import retiled
from anodize.payload.weights import PAGE
from anodize.pte import check_is_program, find_weights, read_method
from anodize.tools.profile import example_input

# Dynamic sizes and positions that between them reach each kind of kernel: one row, a few, some and
# the most; then one row after ever longer contexts. The file may refuse some. At position 0 a row
# attends to one key, which says nothing of a tile's speed in a conversation, or of its answers.
_CALLS = [(1, 0), (3, 0), (16, 0), (2**30, 0), (1, 256), (1, 1000), (1, 4000)]
_TOKENS = 32  # integers that are not a position are drawn below this


class Slot(NamedTuple):
    """One kernel of a file."""

    payload: int
    kernel: int


Tiles = Mapping[Slot, Mapping[str, int]]


@dataclass(frozen=True)
class Call:
    method: str
    inputs: list[Any]
    running: list[tuple[int, Slot, dict[str, int]]]  # each dispatch's index, kernel and tile


@dataclass(frozen=True)
class Outcome:
    outputs: list[Any]
    seconds: dict[Slot, float]  # over all the calls


class Trials:
    def __init__(self, path: Path, gpu: str, repeats: int) -> None:
        check_is_program(path)
        self._gpu, self._repeats = gpu, repeats
        self._weights = find_weights(path) if find_weights(path).exists() else None
        self.data = data = path.read_bytes()
        with blaming_input(f"{path} is damaged"):
            self._file = deserialize_pte_binary(data)
        if named := self._file.named_data:
            # Reading a file forgets its alignments, and weights are used in place only on a page.
            for key, entry in named.pte_data.items():
                if len(named.buffers[entry.buffer_index]) >= PAGE:
                    named.pte_data[key] = replace(entry, alignment=PAGE)
        self.payloads: list[schema.ProgramT] = []
        self._stored: list[bytes] = []
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            plans = self._file.program.execution_plan
            names = [plan.name for plan in sorted(plans, key=lambda plan: len(plan.inputs))]
            wanted = [call for name in names for call in self._calls(data, name)]
        with blaming_input(f"cannot run {path}"):
            self.calls = self._accepted(data, wanted)

    def serialize(self, tiles: Tiles) -> bytes:
        changed = {}
        for number in {slot.payload for slot in tiles}:
            own = {slot.kernel: tile for slot, tile in tiles.items() if slot.payload == number}
            program = retiled(self.payloads[number], self._gpu, own)
            changed[self._stored[number]] = container.compress(container.encode(program))
        program = self._file.program
        data = [
            BackendDelegateInlineData(changed.get(bytes(entry.data), entry.data))
            for entry in program.backend_delegate_data
        ]
        file = replace(self._file, program=replace(program, backend_delegate_data=data))
        return bytes(serialize_pte_binary(file, extract_delegate_segments=True))

    def run(self, tiles: Tiles) -> Outcome:
        """On a fresh load, so that states go through the same values each time."""
        outputs = []
        with native.explained():
            program = self._load(self.serialize(tiles), enable_etdump=True)
            methods = {name: program.load_method(name) for name in {c.method for c in self.calls}}
            for call in self.calls:
                for _ in range(1 + self._repeats):
                    results = methods[call.method].execute(call.inputs)
                outputs += [x.clone() if isinstance(x, torch.Tensor) else x for x in results]
        times = iter(native.dispatch_times(program))
        seconds: dict[Slot, float] = defaultdict(float)
        for call in self.calls:
            _, *timed = (next(times) for _ in range(1 + self._repeats))
            running = iter(call.running)
            for samples in zip(*timed, strict=True):
                slot = next(slot for index, slot, _ in running if index == samples[0][0])
                seconds[slot] += statistics.median(time for _, time in samples)
        return Outcome(outputs, seconds)

    def _load(self, data: bytes, **options: Any) -> Any:
        return Runtime.get().load_program(data, data_path=self._weights, **options)

    def _calls(self, data: bytes, method: str) -> Iterator[Call]:
        """None if the method has no tiles, or only those of an earlier method."""
        (plan,) = (plan for plan in self._file.program.execution_plan if plan.name == method)
        stored = self._file.program.backend_delegate_data
        ours = [d for d in plan.delegates if d.id == native.BACKEND_ID]
        payloads = [bytes(stored[delegate.processed.index].data) for delegate in ours]
        if set(payloads) <= set(self._stored):
            return
        contents = read_method(data, method)
        for payload, program in zip(payloads, contents.partitions, strict=True):
            if payload not in self._stored:
                self._stored.append(payload)
                self.payloads.append(program)
        seen = []
        for size, position in _CALLS:
            numbers = [expression_values(p, size, position) for p in contents.partitions]
            running = [
                dispatch
                for payload, values in zip(payloads, numbers, strict=True)
                for dispatch in self._running(self._stored.index(payload), values)
            ]
            kernels = (self.payloads[slot.payload].kernels[slot.kernel] for _, slot, _ in running)
            # Any two sizes past the largest come to the same call.
            pairs = zip(contents.partitions, numbers, strict=True)
            work = [
                values[e]
                for program, values in pairs
                for d in program.dispatches
                for e in (d.guard, *d.threadgroups, *(() if d.parameters is None else d.parameters))
            ]
            if work not in seen and any(kernel.tiling for kernel in kernels):
                seen.append(work)
                count = len(contents.inputs)
                inputs = [example_input(contents, numbers, n, position) for n in range(count)]
                yield Call(method, inputs, running)

    def _running(self, payload: int, values: list[int]) -> Iterator[tuple[int, Slot, dict]]:
        program = self.payloads[payload]
        for index, dispatch in enumerate(program.dispatches):
            if all(values[e] for e in (dispatch.guard, *dispatch.threadgroups)):
                macros = program.kernels[dispatch.kernel].macros or ()
                tile = {macro.name.decode(): values[macro.value] for macro in macros}
                yield index, Slot(payload, dispatch.kernel), tile

    def _accepted(self, data: bytes, calls: list[Call]) -> list[Call]:
        """Tokens that differ show more mistakes than equal ones, if the file takes them.

        A model with a window or a recurrence can skip to a late position only before it has a text.
        """
        accepted: list[Call] = []
        refusal = None
        for call in calls:
            varied = replace(call, inputs=list(map(_varied, call.inputs)))
            for order in ([*accepted, varied], [*accepted, call], [varied, *accepted]):
                if (refusal := self._refusal(data, order)) is None:
                    accepted = order
                    break
        if refusal and not accepted:
            raise InputError(f"the file refuses the inputs that tuning makes up: {refusal}")
        return accepted

    def _refusal(self, data: bytes, calls: list[Call]) -> RuntimeError | None:
        """On a fresh load, since a call that fails may spoil the states."""
        program = self._load(data)
        with native.explained():
            methods = {name: program.load_method(name) for name in {c.method for c in calls}}
        try:
            # ExecuTorch would print each refusal as an error.
            with native.explained(), redirect_stderr(io.StringIO()):
                for call in calls:
                    for _ in range(1 + self._repeats):
                        methods[call.method].execute(call.inputs)
        except RuntimeError as error:
            return error
        return None


def _varied(value: Any) -> Any:
    is_integers = isinstance(value, torch.Tensor) and not value.is_floating_point()
    if not is_integers or value.numel() == 1:
        return value
    return torch.empty_like(value).random_(2 if value.dtype is torch.bool else _TOKENS)
