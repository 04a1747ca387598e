"""With no command: prepares, measures and reports, on a machine that can do all three."""

import argparse
import shutil
import sys
from pathlib import Path

import torch

from benchmarks import bundle, catalog, listing, results
from benchmarks.estimate_tables import Estimates
from benchmarks.measure import measure
from benchmarks.report import write_report

_ROOT = Path(__file__).parent.parent
_BUILD = _ROOT / "build/benchmarks"
_COMMANDS = ["all", "list", "prepare", "measure", "host", "commands", "show", "report"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("command", nargs="?", default="all", choices=_COMMANDS)
    add("patterns", nargs="*", metavar="CASE", help="shell patterns, such as 'linear/1row/4bit/*'")
    add("--smoke", action="store_true", help="tiny sizes, on the CPU executor")
    add("--bundle", type=Path, default=_ROOT if (_ROOT / ".bundle").exists() else _BUILD / "bundle")
    add("--cache", type=Path, default=_BUILD / "cache", help="of partitions and kernels")
    add("--results", type=Path, action="append", help="show and report take several")
    add("--page", type=Path, default=_ROOT / "docs/performance.md", help="that report rewrites")
    add("--executor", choices=["nvidia", "cpu"], help="of the simulator")
    add("--sweep", action="append", default=[], help="tiles to try: 'TEAM=16,32 COLUMNS=2,4'")
    add("--profile", action="store_true", help="find what each kind of dispatch costs")
    add("--no-peers", action="store_true", help="measure only Anodize")
    return parser


def _executor(options: argparse.Namespace) -> str:
    return options.executor or ("cpu" if options.smoke else "nvidia")


def _prepare(options: argparse.Namespace) -> None:
    from benchmarks.prepare import prepare

    prepare(
        catalog.select(options.patterns, options.smoke),
        options.bundle,
        options.cache,
        smoke=options.smoke,
        executor=_executor(options),
        sweeps=options.sweep,
        profiles=options.profile,
    )


def _measure_host(path: Path) -> None:
    from benchmarks.host import measure_host

    measure_host(results.Results(path))


def _measure_commands(path: Path, cache: Path) -> None:
    from benchmarks.commands import measure_commands

    measure_commands(results.Results(path), cache / "exports")


def main() -> bool:
    """Whether anything failed."""
    options = _parser().parse_intermixed_args()
    command = options.command
    name = command if command in ("host", "commands") else "smoke" if options.smoke else "results"
    files = options.results or [_BUILD / f"{name}.jsonl"]
    is_whole = command == "all" and not (options.smoke or options.patterns or options.no_peers)
    if command == "list":
        print(*(c.name for c in catalog.select(options.patterns, options.smoke)), sep="\n")
        return False
    if command == "prepare":
        _prepare(options)
        return bool(bundle.load(options.bundle, bundle.MANIFEST).failures)
    if command == "all":
        if bundle.IS_SIMULATED and _executor(options) == "nvidia" and not torch.cuda.is_available():
            raise SystemExit(
                "PyTorch finds no NVIDIA GPU. `make bench-smoke` runs without one, and `prepare` "
                "writes a bundle for a machine that has one."
            )
        # A kept partition holds only while nothing but the compiler changes.
        options.cache /= "smoke" if options.smoke else ""
        shutil.rmtree(options.cache / "partitions", ignore_errors=True)
        _prepare(options)
    if command in ("all", "measure"):
        measure(options.bundle, files[0], options.patterns, not options.no_peers)
    if is_whole:
        files.append(files[0].with_name("host.jsonl"))
    if is_whole or command == "host":
        _measure_host(files[-1])
    if is_whole:
        shutil.rmtree(options.cache / "exports", ignore_errors=True)
        files.append(files[0].with_name("commands.jsonl"))
    if is_whole or command == "commands":
        _measure_commands(files[-1], options.cache)
    records = results.read(files)
    if is_whole or command == "report":
        write_report(results.by_work(records), options.page)
    listing.show(records)
    if is_whole or command == "report":
        print(f"\n{Estimates(results.by_work(records)).estimate()}")
    return any("failure" in record and results.is_reported(record) for record in records)


if __name__ == "__main__":
    sys.exit(main())
