"""With no command: prepares, measures and reports, on a machine that can do all three."""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks import bundle, catalog, listing
from benchmarks.measure import measure

_ROOT = Path(__file__).parent.parent
_BUILD = _ROOT / "build/benchmarks"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("command", nargs="?", default="all", choices=["all", "list", "prepare", "measure", "show"])
    add("patterns", nargs="*", metavar="CASE", help="shell patterns, such as 'linear/1row/4bit/*'")
    add("--smoke", action="store_true", help="tiny sizes, on the CPU executor")
    add("--bundle", type=Path, default=_ROOT if (_ROOT / ".bundle").exists() else _BUILD / "bundle")
    add("--results", type=Path, default=_BUILD / "results.jsonl")
    add("--cache", type=Path, default=_BUILD / "cache", help="of partitions and kernels")
    add("--executor", choices=["nvidia", "cpu"], help="of the simulator")
    add("--sweep", action="append", default=[], help="tiles to try: 'TEAM=16,32 COLUMNS=2,4'")
    add("--profile", action="store_true", help="find what each kind of dispatch costs")
    add("--no-peers", action="store_true", help="measure only Anodize")
    return parser


def main() -> int:
    options = _parser().parse_intermixed_args()
    command = options.command
    cases = catalog.select(options.patterns, options.smoke) if command != "measure" else []
    if command == "list":
        print(*(case.name for case in cases), sep="\n")
    if command == "all":
        # Only whoever changes kernels alone knows that the partitions still hold.
        shutil.rmtree(options.cache / "partitions", ignore_errors=True)
    if command in ("all", "prepare"):
        from benchmarks import tiles
        from benchmarks.prepare import prepare

        prepare(
            cases,
            options.bundle,
            options.cache,
            smoke=options.smoke,
            executor=options.executor or ("cpu" if options.smoke else "nvidia"),
            variants=[settings for sweep in options.sweep for settings in tiles.expand(sweep)],
            profiles=options.profile,
        )
        if bundle.load(options.bundle, bundle.MANIFEST).failures and command == "prepare":
            return 1
    if command in ("all", "measure"):
        measure(options.bundle, options.results, options.patterns, not options.no_peers)
    if command in ("all", "measure", "show"):
        records = listing.read(options.results)
        listing.show(records)
        return any("failure" in record for record in records)
    return 0


sys.exit(main())
