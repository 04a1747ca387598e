"""Compiles subjects for an M1, and holds what comes out against the limits."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from anodize import native
from benchmarks.cases import Case, KernelCase
from benchmarks.inspection import front_end, mesa
from benchmarks.inspection.machine_code import MachineCode
from benchmarks.inspection.subjects import Subject
from benchmarks.work import Attention, Linear

# Xcode's Shader Validation doubles it, and a threadgroup may have 32 KB.
MOST_THREADGROUP_BYTES = 16 << 10
LEAST_RESIDENT = {"anodize_matmul": 640, "anodize_tiled_attention": 512}
FEW_ROWS_SHARE = 0.6  # of MLX's cycles, at 4 bits and up to 4 rows
_BATCH = 64  # kernels for each start of Mesa, which takes seconds


@dataclass(frozen=True)
class Finding:
    subject: Subject
    code: MachineCode
    threadgroup_bytes: int
    stack_arrays: list[str]

    @property
    def resident(self) -> int:
        return self.code.resident_threads(self.subject.thread_count, self.threadgroup_bytes)

    def misses(self) -> Iterator[str]:
        if self.code.spills:
            yield f"it spills {self.code.spills} times"
        if self.stack_arrays:
            yield f"it leaves {', '.join(self.stack_arrays)} on the stack"
        if self.threadgroup_bytes > MOST_THREADGROUP_BYTES:
            yield f"it has {self.threadgroup_bytes} bytes of threadgroup memory"
        if self.resident < (least := LEAST_RESIDENT.get(self.subject.kernel.entry, 0)):
            yield f"a core holds {self.resident} of its threads, and should hold {least}"

    def cycles(self, work: Linear | Attention) -> float:
        """Of a SIMD group, for what `unit` names."""
        loop, subject = self.code.main_loop(), self.subject
        cycles = loop.cycles + loop.enclosing_cycles / subject.trips
        if not subject.per_trip:
            blocks = 1 if _is_tiled(work) else -(-work.rows // 8) / 2
            return cycles / loop.products * blocks
        needed = subject.per_trip * (work.rows if isinstance(work, Linear) else work.size / 16)
        if not needed <= loop.multiplications <= 4 * needed * subject.trips:
            raise ValueError(f"the main loop of {subject.name} is not the one that was expected")
        is_unrolled = loop.multiplications >= subject.trips * needed
        return cycles / subject.per_trip / (subject.trips if is_unrolled else 1)


def unit(work: Linear | Attention) -> str:
    return "8x8 product" if _is_tiled(work) else "weight" if isinstance(work, Linear) else "key"


def allowed_share(case: Case) -> float:
    """Of MLX's cycles."""
    work = case.work if isinstance(case, KernelCase) else None
    return FEW_ROWS_SHARE if isinstance(work, Linear) and work.bits == 4 and work.rows <= 4 else 1


def _is_tiled(work: Linear | Attention) -> bool:
    return work.input_shape[-2] > 16


def inspect(subjects: Sequence[Subject], folder: Path) -> dict[Subject, Finding]:
    """`folder` keeps Mesa, and each kernel's listing."""
    root = mesa.set_up(folder)
    kept = folder.resolve() / "kernels"
    kept.mkdir(exist_ok=True)
    tools = [front_end.HEADER, Path(front_end.__file__), Path(mesa.__file__)]
    tools += sorted((native.DIRECTORY / "msl").iterdir())
    version = b"".join(path.read_bytes() for path in tools)

    def named(text: str, suffix: str) -> Path:
        return kept / f"{hashlib.sha256(version + text.encode()).hexdigest()[:16]}{suffix}"

    def record_of(subject: Subject) -> Path:
        return named(repr((subject.kernel, subject.threads)), ".json")

    def listing_of(subject: Subject) -> Path:
        return kept / json.loads(record_of(subject).read_text())["listing"]

    def translate(subject: Subject) -> Path:
        """An edit to a `.metal` file leaves most kernels' code as it was, and so their listings."""
        code = front_end.optimized(subject.kernel, subject.threads, kept)
        listing = named(f"{subject.threads}{code}", ".txt")
        if not _is_listed(listing):
            mesa.write_spirv(root, code, subject.threads, record_of(subject).with_suffix(".spv"))
            record_of(subject).with_suffix(".spv").replace(listing.with_suffix(".spv"))
        facts = [front_end.threadgroup_bytes(code), front_end.stack_arrays(code)]
        record_of(subject).write_text(json.dumps({"listing": listing.name, "facts": facts}))
        return listing

    each = {record_of(subject): subject for subject in subjects}.values()
    missing = [s for s in each if not (record_of(s).exists() and _is_listed(listing_of(s)))]
    workers = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))
    with ThreadPoolExecutor(workers) as pool:
        for first in range(0, len(missing), _BATCH * workers):
            print(f"Compiling kernel {first + 1} of {len(missing)}", flush=True)
            if first == 0:
                front_end.precompile(kept)
            listings = set(pool.map(translate, missing[first : first + _BATCH * workers]))
            paths = [path.with_suffix(".spv") for path in listings if not _is_listed(path)]
            shares = filter(None, (paths[worker::workers] for worker in range(workers)))
            list(pool.map(lambda share: mesa.build(root, share), shares))

    def read(subject: Subject) -> Finding:
        listing = listing_of(subject)
        if not _is_listed(listing):
            raise RuntimeError(f"Mesa did not compile {subject.name}: see {listing}")
        facts = json.loads(record_of(subject).read_text())["facts"]
        return Finding(subject, MachineCode.read(listing.read_text()), *facts)

    return {subject: read(subject) for subject in subjects}


def _is_listed(listing: Path) -> bool:
    return listing.exists() and listing.read_text().endswith(mesa.LISTING_END)
