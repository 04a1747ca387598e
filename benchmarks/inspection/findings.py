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
    """Of MLX's cycles. A coded format is held to MLX's plain one of the same width."""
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

    def path_of(subject: Subject) -> Path:
        identity = repr((subject.kernel, subject.threads)).encode()
        return kept / f"{hashlib.sha256(version + identity).hexdigest()[:16]}.spv"

    def translate(path: Path, subject: Subject) -> None:
        if path.with_suffix(".json").exists():
            return
        code = front_end.optimized(subject.kernel, subject.threads, kept)
        facts = [front_end.threadgroup_bytes(code), front_end.stack_arrays(code)]
        mesa.write_spirv(root, code, subject.threads, path)
        path.with_suffix(".json").write_text(json.dumps(facts))

    paths = {subject: path_of(subject) for subject in subjects}
    missing = {path: subject for subject, path in paths.items() if not _is_listed(path)}
    if missing:
        print(f"Compiling {len(missing)} kernels", flush=True)
        front_end.precompile(kept)
        workers = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))
        shares = filter(None, (list(missing)[first::workers] for first in range(workers)))
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(translate, missing, missing.values()))
            list(pool.map(lambda share: mesa.build(root, share), shares))

    def read(subject: Subject, path: Path) -> Finding:
        listing = path.with_suffix(".txt")
        if not _is_listed(path):
            raise RuntimeError(f"Mesa did not compile {subject.name}: see {listing}")
        facts = json.loads(path.with_suffix(".json").read_text())
        return Finding(subject, MachineCode.read(listing.read_text()), *facts)

    return {subject: read(subject, path) for subject, path in paths.items()}


def _is_listed(path: Path) -> bool:
    listing = path.with_suffix(".txt")
    return listing.exists() and listing.read_text().endswith(mesa.LISTING_END)
