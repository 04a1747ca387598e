"""The kernels to inspect: all those of the benchmark's models, and ours beside MLX's."""

import hashlib
import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from torch import nn

import anodize
from anodize.ir import index as ix
from anodize.ir.graph import Graph
from anodize.kernels.devices import SIMD_WIDTH, Device
from anodize.kernels.launch import Launch
from anodize.kernels.plan import plan
from anodize.kernels.target import Target
from benchmarks import catalog, formats, mix, modules
from benchmarks.cases import Case, DecoderCase, KernelCase, as_exported
from benchmarks.families import Gemma4, Hybrid
from benchmarks.metal import Address, Kernel
from benchmarks.mlx import launches, sources
from benchmarks.noise import Stretch
from benchmarks.partitions import partition_of
from benchmarks.work import GROUP, Attention, Linear, Model

_AFTER_PARTITIONING = ("schedule", "kernels", "payload", "tools")
_SIDE = 4096
_HEAD_SIZES = (64, 128, 256)
_MLX_PREFETCHED_KEYS = 4
# Outside these, a kernel reads the weights several times over, or is mostly padding.
_MLX_ROWS = {"qmv_fast": (1, 1), "qmv_wide": (2, 4), "qmm_t": (32, math.inf)}
# The benchmark's two favours to MLX on NVIDIA's GPUs. Apple's has `simd_sum`, and takes floats.
_FOR_NVIDIA = re.compile(r"#define simd_sum .*|#define simdgroup_multiply_accumulate.*\n.*")

WORKS = [
    *(Linear(_SIDE, _SIDE, bits) for bits in (2, 3, 4, 5, 6, 8)),
    Linear(_SIDE, _SIDE, 8, catalog.PROMPT),
    *(Linear(_SIDE, _SIDE, 4, rows) for rows in (2, 3, 4, 8, 16, catalog.PROMPT)),
    *(
        Attention(32, 8, size, keys, queries)
        for keys, queries in ((512, 1), (8192, 1), (catalog.PROMPT, catalog.PROMPT))
        for size in _HEAD_SIZES
    ),
]


@dataclass(frozen=True)
class Subject:
    name: str
    kernel: Kernel
    threads: tuple[int, int, int]
    # What a trip of the main loop does, unless that is told by its matrix products: the weights of
    # a lane, or the keys of a SIMD group times their query heads.
    per_trip: int = 0
    trips: int = 1  # for each of the enclosing loop's

    @property
    def thread_count(self) -> int:
        return math.prod(self.threads)


class EveryFormat(mix.MixedCase):
    """As few layers as give each kind of matrix every format that it has in the default mix."""

    @staticmethod
    def of(model: Model) -> "EveryFormat":
        layers = max(len(_one_of_each_format(name)) for name in mix.recorded())
        return EveryFormat(replace(model, layers=layers), catalog.MIXED.positions, catalog.PROMPT)

    def _packed(self, name: str, depth: int, columns: int) -> tuple[nn.Module, dict[str, Stretch]]:
        names, layer = _one_of_each_format(name), re.search(r"\d+", name)
        return super()._packed(names[int(layer[0]) % len(names) if layer else 0], depth, columns)


def _one_of_each_format(name: str) -> list[str]:
    """Among the matrices that differ from `name` only in their layer."""
    kind = re.sub(r"\d+", "", name)
    alike = {form: x for x, form in mix.recorded().items() if re.sub(r"\d+", "", x) == kind}
    return list(alike.values())


def cases() -> list[Case]:
    decoders = map(_shortened, (*catalog.MODELS, *catalog.OTHER_MODELS))
    return [
        *(KernelCase(work, 1) for work in WORKS),
        *(formats.FormatCase(name, _SIDE, _SIDE, 1) for name in formats.FORMATS),
        *(DecoderCase(model, catalog.POSITIONS, catalog.PROMPT) for model in decoders),
        EveryFormat.of(catalog.MIXED.model),
        *(case for case in modules.CASES if case.name.startswith("whole/")),
    ]


def _shortened(model: Model) -> Model:
    """To as few layers as have each kind of layer that it has."""
    if isinstance(model, Gemma4):
        return replace(model, layers=4, attending=(1, 3), first_shared=2)
    return replace(model, layers=2, **{"attending": (1,)} if isinstance(model, Hybrid) else {})


def work_of(case: Case) -> Linear | Attention | None:
    """That of a case which is a single kernel."""
    if isinstance(case, formats.FormatCase):
        return Linear(case.depth, case.columns, case.fields[0])
    return case.work if isinstance(case, KernelCase) else None


def partitions_in(folder: Path) -> Path:
    """Where to keep them. They are dropped when any code changes that runs before the compiler."""
    sources = [
        *Path(anodize.__file__).parent.rglob("*.py"),
        *Path(catalog.__file__).parent.glob("*.py"),
    ]
    earlier = sorted(path for path in sources if path.parent.name not in _AFTER_PARTITIONING)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in earlier)).hexdigest()
    current = folder / f"partitions-{digest[:8]}"
    for outdated in set(folder.glob("partitions*")) - {current}:
        shutil.rmtree(outdated)
    return current


def graph_of(case: Case, folder: Path) -> Graph:
    return as_exported(partition_of(case, folder).program)


def ours(graph: Graph, device: Device) -> list[Subject]:
    """Each distinct kernel that can run."""
    subjects = [subject_of(launch) for launch in plan(graph, target_of(device)).launches]
    return list({subject.kernel: subject for subject in subjects[::-1]}.values())[::-1]


def target_of(device: Device) -> Target:
    """An M1 has no tensor operations."""
    return Target(replace(device, tensor_tile=None))


def subject_of(launch: Launch) -> Subject:
    """A tile that is chosen at each call is taken at its largest."""
    tile = {name: ix.high(number) for name, number in launch.macros.items()}
    macros = "".join(f"#define {name} {number}\n" for name, number in tile.items())
    kernel = Kernel(macros + "".join(launch.source), launch.entry)
    subject = Subject(launch.label, kernel, (ix.high(launch.threads), 1, 1))
    if launch.entry == "anodize_matvec":
        return replace(subject, per_trip=32 * tile["COLUMNS"], trips=tile["TURNS"])
    if heads := re.search(r"typedef Attention<\d+, \d+, (\d+)", kernel.source):
        return replace(subject, per_trip=tile["KEYS"] * SIMD_WIDTH // tile["TEAM"] * int(heads[1]))
    return subject


def mlx(case: Case) -> list[Subject]:
    """For a weight format, its kernel for the narrowest format of its own with the same levels."""
    if (work := work_of(case)) is None:
        return []
    if isinstance(case, formats.FormatCase):
        bits, group, *_, levels = case.fields
        if levels in ("fp4", "e4m3"):
            template = f"fp_qmv_fast<half, {group}, {bits}, false, false>"
            kernel = launches.instantiated(_mlx_sources()["floats"], template)
            return [Subject("fp_qmv_fast", kernel, (32, 2, 1), 4 * 64 // bits)]
        if levels == "iq4":  # they are 16 of the values of a byte
            work = replace(work, bits=8)
    return list(_mlx_candidates(work))


def _mlx_candidates(work: Linear | Attention) -> Iterator[Subject]:
    """The first kernel of each way to do the work. A second only merges."""
    nowhere = launches.Operands([], Address(0), Address(0), [])
    seen = set()
    for name, (launch, *_) in launches.candidates(work, _mlx_sources(), nowhere):
        family = re.match(r"\w+", name)[0]
        least, most = _MLX_ROWS.get(family, (0, math.inf))
        if least <= work.input_shape[-2] <= most and (family == "qmv_mma" or family not in seen):
            seen.add(family)
            yield Subject(name, launch.kernel, launch.threads, _mlx_per_trip(family, work))


def _mlx_per_trip(family: str, work: Linear | Attention) -> int:
    if family == "qmv_fast":  # four columns, of one or two packs
        return 4 * {2: 16, 3: 16, 4: 16, 5: 16, 6: 8, 8: 8}[work.bits]
    if family == "qmv_wide":
        return GROUP
    return {"sdpa_vector": 1, "sdpa_vector_2pass": _MLX_PREFETCHED_KEYS}.get(family, 0)


@cache
def _mlx_sources() -> dict[str, str]:
    return {family: _FOR_NVIDIA.sub("", text) for family, text in sources.read().items()}
