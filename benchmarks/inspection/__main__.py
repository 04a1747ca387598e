"""Compiles the kernels for Apple's GPU, prints what they take, and fails on a missed limit."""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

from anodize.kernels.devices import APPLE_ROWS
from benchmarks.inspection import subjects
from benchmarks.inspection.findings import Finding, allowed_share, inspect, unit

_FOLDER = Path(__file__).parents[2] / "build/inspect"
_COLUMNS = "{:<66} {:<18} {:>9} {:>6} {:>8} {:>7} {:>6} {:>6}"


def _show(finding: Finding, gpus: str, cycles: str = "", share: str = "") -> None:
    code = finding.code
    figures = (code.registers, code.spills, finding.resident, finding.threadgroup_bytes)
    print(_COLUMNS.format(f"  {finding.subject.name}"[:66], gpus, *figures, cycles, share))


def main() -> list[str]:
    """The limits that were missed."""
    parser = argparse.ArgumentParser("python -m benchmarks.inspection", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="CASE", help="such as 'linear/*'")
    parser.add_argument("--gpu", action="append", choices=APPLE_ROWS, help="by default, each")
    options = parser.parse_args()
    cases = [
        c for c in subjects.cases() if any(fnmatch(c.name, p) for p in options.patterns or "*")
    ]
    if not cases:
        parser.error(f"the cases are {', '.join(case.name for case in subjects.cases())}")

    ours: dict[str, dict[subjects.Subject, list[str]]] = {}
    partitions = subjects.partitions_in(_FOLDER)
    for case in cases:
        print(f"Planning {case.name}", flush=True)
        graph = subjects.graph_of(case, partitions)
        for gpu in options.gpu or APPLE_ROWS:
            for subject in subjects.ours(graph, APPLE_ROWS[gpu]):
                ours.setdefault(case.name, {}).setdefault(subject, []).append(gpu)
    works = {case.name: work for case in cases if (work := subjects.work_of(case))}
    theirs = {case.name: subjects.mlx(case) for case in cases}
    found = inspect([s for each in (*ours.values(), *theirs.values()) for s in each], _FOLDER)

    misses = []
    print(_COLUMNS.format("", "", "Registers", "Spills", "Resident", "Bytes", "Cycles", "Of MLX"))
    for case in cases:
        name, kernels, work = case.name, ours[case.name], works.get(case.name)
        print(f"{name} (cycles for each {unit(work)})" if work else name)
        peers = {subject: found[subject].cycles(work) for subject in theirs[name]}
        for subject, gpus in kernels.items():
            missed = list(found[subject].misses())
            if work and "(merge)" not in subject.name:
                cycles = found[subject].cycles(work)
                share = cycles / min(peers.values())
                _show(found[subject], ", ".join(gpus), f"{cycles:.1f}", f"{share:.2f}x")
                if share > (allowed := allowed_share(case)):
                    missed.append(f"it takes {share:.3f} of MLX's cycles, not {allowed}")
            else:
                _show(found[subject], ", ".join(gpus))
            misses += [f"{name}, {subject.name} ({', '.join(gpus)}): {miss}" for miss in missed]
        for subject, cycles in peers.items():
            _show(found[subject], "MLX", f"{cycles:.1f}")
    print(f"\n{len(found)} kernels, {len(misses)} limits missed", flush=True)
    return misses


if __name__ == "__main__":
    sys.exit("\n".join(main()) or None)
