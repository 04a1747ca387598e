"""Compiles cases into the methods of one `.pte`, whose large weights are only described."""

import copy
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace

import numpy as np
from executorch.exir import schema as executorch
from executorch.exir._serialize._named_data_store import NamedDataStoreOutput
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir._serialize.data_serializer import DataEntry

from anodize.ir import index as ix
from anodize.ir.values import Buffer, Region
from anodize.kernels.plan import Plan, plan
from anodize.payload import container, schema
from anodize.payload.builder import build_program, constant_buffers
from anodize.payload.expressions import evaluate
from anodize.payload.source import library_source
from anodize.payload.weights import PAGE, pack_weights
from anodize.schedule.arena import aligned
from benchmarks import noise, tiles
from benchmarks.cases import Call, Case, ModuleCase, as_exported
from benchmarks.hollow import HollowWeights
from benchmarks.jobs import Job, Method
from benchmarks.metal import Kernel
from benchmarks.noise import Stretch, Weights
from benchmarks.partitions import Partition

_MOST_KERNELS_AT_LOAD = 10  # with more, the runtime needs only those that a call runs


@dataclass(frozen=True, eq=False)
class Blob:
    """Stands in for the compiler's. If it has a `window`, its data is a placeholder."""

    key: str
    data: bytes
    checksum: int
    window: Stretch | None = None
    is_sparse = False


class JobBuilder:
    """The methods share their blobs of noise, so many cases need no more memory than one."""

    def __init__(self, device: str, blob_bytes: int) -> None:
        self.device = device.encode()
        self.blob_bytes = blob_bytes
        self.methods: list[Method] = []
        self.kernels: set[Kernel] = set()
        self._seen: set[tuple] = set()
        self._plans: list[executorch.ExecutionPlan] = []
        self._payloads: list[executorch.BackendDelegateInlineData] = []
        self._blobs = {"anodize": Blob("anodize", b"\0", 0)}

    def add(
        self, case: Case, partition: Partition, settings: Mapping[str, int], profiles: bool
    ) -> None:
        hollow = HollowWeights(partition)
        lowering = case.lowering if isinstance(case, ModuleCase) else as_exported
        compiled = plan(lowering(partition.program), tiles.target_with(settings))
        program, weights = self._build(compiled, hollow, case.copies)
        method = Method("", case.name, tiles.describe(settings), weights, _memory(compiled))
        method.answer = partition.answer
        calls = [(call, self._evaluate(program, call)) for call in case.calls()]
        numbers = calls[-1][1]
        method.facts["arena_bytes"] = numbers[program.arenaLength]
        running = [dispatch for dispatch in program.dispatches if numbers[dispatch.guard]]
        if len(running) <= 2 * case.copies:
            macros = program.kernels[running[0].kernel].macros
            method.facts["tile"] = tiles.describe({m.name: numbers[m.value] for m in macros})
        used = {d.kernel for _, numbers in calls for d in program.dispatches if numbers[d.guard]}
        needed = used if len(used) > _MOST_KERNELS_AT_LOAD else range(len(program.kernels))
        kernels = {
            _kernel(program, program.kernels[k], values) for _, values in calls for k in needed
        }
        grids = [numbers[e] for d in program.dispatches for e in (d.guard, *d.threadgroups)]
        # Many settings of a sweep come to the same thing.
        if (identity := (case.name, frozenset(kernels), *grids)) in self._seen:
            return
        self._seen.add(identity)
        self.kernels |= kernels
        self._append(method, partition, program)
        for call, numbers in calls:
            if profiles and (call.work or isinstance(case, ModuleCase)):
                self._add_profile(replace(method, only_call=call.name), partition, program, numbers)

    def finish(self) -> Job:
        # The simulator copies each blob, so equal ones can share a place in the file. On a Mac
        # they would share cache lines too.
        is_copied = sys.platform != "darwin"
        segments: dict[object, int] = {}
        buffers, entries = [], {}
        for key, blob in self._blobs.items():
            index = segments.setdefault(id(blob.data) if is_copied else key, len(buffers))
            buffers[index : index + 1] = [blob.data]
            entries[key] = DataEntry(index, PAGE, None)
        offsets = executorch.SubsegmentOffsets(0, [0])
        constants = [executorch.Buffer(b"")]
        program = executorch.Program(0, self._plans, constants, self._payloads, [], offsets)
        file = PTEFile(program, named_data=NamedDataStoreOutput(buffers, entries, {}))
        pieces: list[bytes] = []
        cord = serialize_pte_binary(file, extract_delegate_segments=True)
        cord.write_to_file(SimpleNamespace(write=pieces.append))
        windows = {id(c.data): c.window for c in self._blobs.values() if c.window}
        return Job([windows.get(id(piece), piece) for piece in pieces], self.methods)

    def _build(
        self, compiled: Plan, hollow: HollowWeights, copies: int
    ) -> tuple[schema.ProgramT, Weights]:
        """The plan, `copies` times in a row, and the noise that the last copy reads."""
        constants = dict.fromkeys(constant_buffers(compiled))
        names = {buffer: name for buffer in constants if (name := hollow.name_of(buffer))}
        real = pack_weights({"": [buffer for buffer in constants if buffer not in names]})
        allocator = _NoiseAllocator(self.blob_bytes)
        launches, places = [], {}
        for number in range(copies):
            placed = {
                name: allocator.place(hollow.windows[name])
                for name in dict.fromkeys(names.values())
            }
            fresh = {b: copy.copy(b) if b.region is Region.Weight else b for b in constants}
            for buffer, name in names.items():
                blob, window = placed[name]
                places[fresh[buffer]] = self._blobs.setdefault(blob.key, blob), window.offset
            for buffer, (packed, offset) in real.items():
                blob = Blob(f"{packed.key}_{number}", packed.data, packed.checksum)
                places[fresh[buffer]] = self._blobs.setdefault(blob.key, blob), offset
            launches += [
                replace(launch, bindings={fresh.get(b, b): u for b, u in launch.bindings.items()})
                for launch in compiled.launches
            ]
        program = build_program(replace(compiled, launches=launches), places)
        return program, hollow.originals({name: window for name, (_, window) in placed.items()})

    def _evaluate(self, program: schema.ProgramT, call: Call) -> list[int]:
        # The delegate's inputs may be in another order than the method's, but ranks tell them apart
        # wherever a size or an element matters.
        by_rank = {tensor.dim(): tensor for tensor in call.inputs}
        tensors = [by_rank.get(len(argument.sizes or ())) for argument in program.inputs]

        def fact(operation: str, subject: int, part: int) -> int:
            if operation == "DeviceNamed":
                return int(program.texts[subject].encode() in self.device)
            if operation == "InputSize":
                return tensors[subject].shape[part]
            return int(tensors[subject].flatten()[0]) if operation == "InputElement" else 0

        return evaluate(program.expressions, fact)

    def _add_profile(
        self, method: Method, partition: Partition, program: schema.ProgramT, numbers: list[int]
    ) -> None:
        """What a kind of dispatch costs is how much faster the call is without it."""
        running = [dispatch for dispatch in program.dispatches if numbers[dispatch.guard]]
        for label in dict.fromkeys(dispatch.label for dispatch in running):
            others = copy.copy(program)
            others.dispatches = [dispatch for dispatch in running if dispatch.label != label]
            if others.dispatches:
                self._append(replace(method, omitted=program.texts[label]), partition, others)

    def _append(self, method: Method, partition: Partition, program: schema.ProgramT) -> None:
        method.name = f"method{len(self.methods)}"
        self.methods.append(method)
        place = executorch.BackendDelegateDataReference(
            executorch.DataLocation.INLINE, len(self._payloads)
        )
        delegate = replace(partition.method.delegates[0], processed=place)
        self._plans.append(replace(partition.method, name=method.name, delegates=[delegate]))
        self._payloads.append(executorch.BackendDelegateInlineData(container.encode(program)))


class _NoiseAllocator:
    def __init__(self, blob_bytes: int) -> None:
        self.blob_bytes = blob_bytes
        self.counts: Counter[str] = Counter()
        self.open: dict[str, tuple[Blob, int]] = {}

    def place(self, window: Stretch) -> tuple[Blob, Stretch]:
        blob, offset = self.open.get(window.kind, (None, 0))
        if blob is None or offset + window.length > len(blob.data):
            self.counts[window.kind] += 1
            # All blobs of a kind hold the same noise, and tensors should differ.
            offset = aligned(1) * self.counts[window.kind]
            length = -(-(offset + window.length) // self.blob_bytes) * self.blob_bytes
            key = f"{window.kind}_{self.counts[window.kind]}_{length}"
            blob = replace(_noise_blob(window.kind, length), key=key)
        self.open[window.kind] = blob, offset + aligned(window.length)
        return blob, replace(window, offset=offset)


@cache
def _noise_blob(kind: str, length: int) -> Blob:
    window = Stretch(kind, (length // noise.DTYPES[kind].itemsize,))
    return Blob(kind, bytes(length), container.checksum(noise.bytes_of(window.tensor())), window)


def _kernel(program: schema.ProgramT, kernel: schema.KernelT, numbers: list[int]) -> Kernel:
    """As the runtime will hand it to Metal."""
    source, entry = library_source(program, kernel, numbers)
    return Kernel(source, entry, fast_math=program.mathMode == schema.MathMode.Fast)


def _memory(compiled: Plan) -> dict[str, object]:
    """The bytes of each region at the largest sizes, and the most that the arena holds at once."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, launch in enumerate(compiled.launches):
        for buffer in launch.bindings:
            lives[buffer] = lives.get(buffer, (time,))[0], time
    regions: Counter[str] = Counter()
    live = np.zeros(len(compiled.launches), np.int64)
    for buffer, (first, last) in lives.items():
        if buffer.region is Region.Arena:
            live[first : last + 1] += ix.high(buffer.length)
        else:
            regions[f"{buffer.region.name.lower()}_bytes"] += ix.high(buffer.length)
    return {**regions, "live_peak_bytes": int(live.max())}
