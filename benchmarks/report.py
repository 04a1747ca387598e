"""Writes the tables and the plot of `docs/performance.md`. A figure that is missing is a dash."""

import math
import re
import statistics
from pathlib import Path

from benchmarks import catalog, formats, generation, routes
from benchmarks.cases import ModuleCase
from benchmarks.estimate_tables import Estimates
from benchmarks.results import Works
from benchmarks.tables import number, table
from benchmarks.work import Linear, Step, Work

PLOT = "performance.svg"

_SECTION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The work that each of these tables reads. The others read what `measure` gives.
_HOST_TABLES = {"host": "host", "interfaces": "host", "commands": "commands"}
_PEERS = {"mlx": "MLX", "tinygemm": "tinygemm", "cublas": "cuBLAS fp16", "floor": "Reading alone"}


def write_report(works: Works, page: Path) -> None:
    """Replaces what lies between the markers of the page, and of the README above its folder.

    The stages run on different machines, so the tables of one that has no results stay as they are.
    """
    report, estimates = _Report(works), Estimates(works)
    stages = {_HOST_TABLES.get(work, "measure") for work in works}

    def section(marked: re.Match) -> str:
        if _HOST_TABLES.get(marked[2], "measure") not in stages:
            return marked[0]
        write = getattr(report, marked[2], None) or getattr(estimates, marked[2])
        return f"{marked[1]}{write()}\n{marked[3]}"

    for file in filter(Path.exists, [page, page.parent.parent / "README.md"]):
        file.write_text(_SECTION.sub(section, file.read_text()))
    if "measure" in stages:
        report.plot(page.with_name(PLOT))


def _verdict(value: float, target: float) -> str:
    return "-" if math.isnan(value + target) else "yes" if value >= target else "no"


class _Report:
    def __init__(self, works: Works) -> None:
        self.works = works
        self.bandwidth = self.get("machine", "copy", "bytes_per_us")
        self.rate = self.get("machine", "arithmetic", "flops_per_us")

    def get(self, work: Work | str, side: str = "anodize", figure: str = "us") -> float:
        name = work if isinstance(work, str) else work.name
        return self.works.get(name, {}).get(side, {}).get(figure, math.nan)

    def speedup(self, *works: Work) -> float:
        """Over MLX, as a geometric mean."""
        return math.exp(statistics.fmean(math.log(self.get(w, "mlx") / self.get(w)) for w in works))

    def share_of_bandwidth(self, work: Work) -> float:
        return 100 * self.get(work, figure="bytes") / self.get(work) / self.bandwidth

    def goals(self) -> list[tuple[str, float, float]]:
        """Each target against MLX: its name, the target and the measured speedup."""
        rows = []
        for model in (*catalog.MODELS, *catalog.OTHER_MODELS):
            target = 1.5 if model in (catalog.MODELS[-1], catalog.MIXTURE) else 2
            rows += [
                (f"Decode, {model.name}, position {at}", target, self.speedup(Step(model, at)))
                for at in catalog.POSITIONS
            ]
        for bits in (2, 3, 4, 5, 6, 8):
            rows.append((f"Linear, 1 row, {bits} bits", 1.6, self.speedup(*catalog.linear(bits))))
        for count, target in {2: 2, 4: 2, 8: 1.2, 16: 1.2, catalog.PROMPT: 2}.items():
            rows.append((f"Linear, {count} rows", target, self.speedup(*catalog.linear(4, count))))
        tiled = catalog.attention(catalog.PROMPT, catalog.PROMPT)
        rows.append((f"Attention, {catalog.PROMPT} queries", 2, self.speedup(*tiled)))
        for model in catalog.MODELS:
            rows.append((f"Prefill, {model.name}", 2, self.speedup(Step(model, 0, catalog.PROMPT))))
        for model in catalog.OTHER_MODELS:
            prompt = Step(model, 0, catalog.PROMPT)
            rows.append((f"Prefill, {model.name}", 1.5, self.speedup(prompt)))
        for keys in catalog.LONG_CONTEXTS:
            rows.append((f"Attention, {keys} keys", 1.3, self.speedup(*catalog.attention(keys))))
        return rows

    def hardware(self) -> str:
        device, version = (self.get("machine", "mlx", name) for name in ("device", "version"))
        empty = number(self.get("machine", "mlx", "empty_us"), 2, " µs")
        ceilings = (
            number(self.bandwidth / 1e6, 2, " TB/s"),
            number(self.rate / 1e6, 0, " TFLOP/s"),
        )
        header = ["Device", "MLX", "Copy bandwidth", "fp16 matmul (cuBLAS)", "Empty dispatch"]
        return table(header, [[device, version, *ceilings, empty]])

    def targets(self) -> str:
        rows = [
            [name, f"{target}x MLX", number(value, 2, "x"), _verdict(value, target)]
            for name, target, value in self.goals()
        ]
        for position in catalog.POSITIONS:
            share = self.share_of_bandwidth(Step(catalog.MODELS[-1], position))
            name = f"Decode, {catalog.MODELS[-1].name}, position {position}"
            rows.append([name, "70% of copy bandwidth", number(share, 0, "%"), _verdict(share, 70)])
        for bits in (1, 7):
            pairs = zip(catalog.linear(bits + 1), catalog.linear(bits), strict=True)
            ratio = math.exp(
                statistics.fmean(math.log(self.get(a) / self.get(b)) for a, b in pairs)
            )
            target = f"1x the speed at {bits + 1}"
            name = f"Linear, 1 row, {bits} bit{'s' * (bits > 1)}"
            rows.append([name, target, number(ratio, 2, "x"), _verdict(ratio, 1)])
        return table(["Work", "Target", "Measured", "Met"], rows)

    def steps(self) -> str:
        calls = [*((position, 1) for position in catalog.POSITIONS), (0, catalog.PROMPT)]
        rows = [
            [
                step.name,
                *(number(self.get(step, side), 0) for side in ("anodize", "mlx")),
                number(self._floor(step.name), 0),
                *(number(self.get(step, side, "dispatches"), 0) for side in ("anodize", "mlx")),
                number(100 * self.get(step, figure="error"), 2, "%"),
            ]
            for model in (*catalog.MODELS, *catalog.OTHER_MODELS)
            for step in (Step(model, *call) for call in calls)
        ]
        return table(["µs", "Anodize", "MLX", "Floor", "Dispatches", "MLX's", "Error"], rows)

    def apple_tiles(self) -> str:
        calls = [*((position, 1) for position in catalog.POSITIONS), (0, catalog.PROMPT)]
        rows = []
        for model in catalog.MODELS:
            for step in (Step(model, *call) for call in calls):
                times = [self.get(step, side) for side in ("apple", "anodize")]
                speedups = (number(self.get(step, "mlx") / time, 2, "x") for time in times)
                if f"model/{model.name}" in catalog.WITH_APPLE_TILES:
                    rows.append([step.name, number(times[0], 0), *speedups])
        return table(["Work", "Apple's tiles, µs", "Times MLX", "With NVIDIA's tiles"], rows)

    def mix(self) -> str:
        case = catalog.MIXED
        rows = []
        for step in (Step(case.model, case.positions[0]), Step(case.model, 0, case.chunk)):
            time, dispatches = (
                self.get(case.name_of(step), figure=x) for x in ("us", "dispatches")
            )
            speedup = number(self.get(step, "mlx") / time, 2, "x")
            rows.append([step.name, number(time, 0), number(dispatches, 0), speedup])
        return table(["Work", "Default mix, µs", "Dispatches", "Times MLX"], rows)

    def verifying(self) -> str:
        rows = []
        for case in catalog.VERIFYING:
            one, *more = (self.get(case.name_of(catalog.PROMPT, n)) for n in generation.ROWS)
            rows.append([case.model.name, number(one, 0), *(number(t / one, 2, "x") for t in more)])
        return table(["Model", "1 row, µs", *(f"{n} rows" for n in generation.ROWS[1:])], rows)

    def sampling(self) -> str:
        case = catalog.VERIFYING[1]
        step = self.get(case.name_of(catalog.PROMPT, 1))
        rows = [
            [each.name, number(time := self.get(each.name)), number(100 * time / step, 1, "%")]
            for each in generation.sampler_cases(case.model.vocabulary)
        ]
        return table(["Sampler", "µs", f"Of a step of {case.model.name}"], rows)

    def formats(self) -> str:
        def cell(format: str, shape: tuple[int, int]) -> str:
            names = [formats.FormatCase(each, *shape, 0).name for each in (format, "plain")]
            own, plain = (self.get(name, figure="bytes") / self.get(name) for name in names)
            return f"{number(self.get(names[0]))} µs, {number(100 * own / plain, 0, '%')}"

        rows = [
            [name, *(cell(name, shape) for shape in formats.SHAPES)] for name in formats.FORMATS
        ]
        return table(["Format", *(f"{k}x{n}" for k, n in formats.SHAPES)], rows)

    def agreement(self) -> str:
        step = Step(catalog.SHORT_SMOLLM2, catalog.SHORT_PROMPT)
        difference = number(100 * self.get(step, figure="cpu_error"), 3, "%")
        return f"With two layers of SmolLM2, the two executors' logits differ by {difference}."

    def one_row(self) -> str:
        sides = {"anodize": "Anodize", **_PEERS}
        rows = [[n, *(number(self.get(w, s)) for w in catalog.linear(4))] for s, n in sides.items()]
        return table(["µs", *(f"{k}x{n}" for k, n in catalog.SHAPES)], rows)

    def linear(self) -> str:
        def cell(work: Linear) -> str:
            return f"{number(self.get(work))} / {number(self.get(work, 'mlx'))}"

        formats = [(bits, 1) for bits in range(1, 9) if bits != 4]
        formats += [(4, rows) for rows in catalog.ROW_COUNTS]
        rows = [[count, bits, *map(cell, catalog.linear(bits, count))] for bits, count in formats]
        return table(["Rows", "Bits", *(f"{k}x{n}" for k, n in catalog.SHAPES)], rows)

    def attention(self) -> str:
        works = [work for keys in catalog.LONG_CONTEXTS for work in catalog.attention(keys)]
        rows = [
            [
                f"{work.heads}, {work.key_heads}, {work.size}",
                work.queries,
                work.keys,
                *(number(self.get(work, side)) for side in ("anodize", "mlx", "floor")),
            ]
            for work in [*works, *catalog.attention(catalog.PROMPT, catalog.PROMPT)]
        ]
        header = ["Heads, key heads, size", "Queries", "Keys", "Anodize", "MLX", "Reading alone"]
        return table(header, rows)

    def modules(self) -> str:
        names = [case.name for case in catalog.select([], False) if isinstance(case, ModuleCase)]
        rows = [
            [
                name,
                number(self.get(name)),
                *(number(self.get(name, "pytorch", figure)) for figure in ("eager_us", "us")),
                number(self._floor(name)),
                number(100 * self._floor(name) / self.get(name), 0, "%"),
            ]
            for name in names
        ]
        return table(["µs", "Anodize", "PyTorch", "As a graph", "Floor", "Floor / Anodize"], rows)

    def routes(self) -> str:
        rows = [
            [work.name, *(number(self.get(f"{route}/{work.name}")) for route in routes.ROUTES)]
            for work in routes.WORKS
        ]
        return table(["µs", "Delegate", "Out variant"], rows)

    def interfaces(self) -> str:
        rows = [
            [name, number(value, 1, unit)]
            for side, unit in (("routes", " µs"), ("commands", " s"))
            for name, value in self.works.get("host", {}).get(side, {}).get("times", {}).items()
        ]
        return table(["Interface", "Host time"], rows)

    def commands(self) -> str:
        rows = []
        for name, times in self.works.get("commands", {}).items():
            stages = [times.get(stage, 0) for stage in ("load", "read", "model")]
            figures = [times["whole"], *stages, times["whole"] - sum(stages)]
            rows.append([name, times["input"], *(number(each, 2) for each in figures)])
        return table(["Seconds", "Input", "Whole", "Load", "Read", "Model", "The rest"], rows)

    def memory(self) -> str:
        rows = []
        for model in catalog.MODELS:
            step = Step(model, catalog.POSITIONS[0])
            parts = ("state", "arena", "live_peak")
            sizes = [self.get(step, figure=f"{part}_bytes") / 1e6 for part in parts]
            excess = number(100 * (sizes[1] / sizes[2] - 1), 1, "%")
            rows.append([model.name, *map(number, sizes), excess])
        return table(["MB", "Cache", "Arena", "Live peak", "Excess (at most 10%)"], rows)

    def host(self) -> str:
        def figure(side: str, name: str, digits: int = 0, scale: float = 1) -> str:
            return number(self.get("host", side, name) / scale, digits)

        depths = self.works.get("host", {}).get("depths", {}).get("our_seconds", {})
        by_depth = ", ".join(f"{seconds:.1f} s for {n}" for n, seconds in depths.items()) or "-"
        parts = (figure("memory", f"{n}_bytes", 1, 1e6) for n in ("weight", "state", "arena"))
        export = f"{figure('export', 'seconds')} s ({figure('export', 'cpu_seconds')} s of CPU)"
        device = f"{figure('memory', 'device_bytes', 1, 1e6)} MB; they are {' + '.join(parts)}"
        rows = [
            ["Host time in `execute`, one token", "50 µs", f"{figure('execute', 'host_us')} µs"],
            ["Device memory", "Weights + cache + arena", device],
            ["Export", "Under 59 s", export],
            [
                "Export's peak memory",
                "Under 1.7 GB",
                f"{figure('export', 'peak_bytes', 2, 1e9)} GB",
            ],
            ["Anodize's share of it", "Under 10 s", f"{figure('export', 'our_seconds', 1)} s"],
            ["That share, by layers", "Linear", by_depth],
            ["CPU executor", "30 tokens/s", f"{figure('generate', 'tokens_per_second', 1)}"],
            ["Compiled at a second start", "Nothing", figure("generate", "compiled_again")],
        ]
        cores, load = figure("export", "cores"), figure("export", "load", 1)
        figures = table(["Work", "Target", "Measured"], rows)
        return f"{figures}\n\nMeasured on {cores} cores, at a load average of {load}."

    def plot(self, path: Path) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        names, targets, values = zip(*self.goals(), strict=True)
        figure = Figure(figsize=(8, 0.26 * len(names) + 1), layout="constrained")
        axes = figure.subplots()
        axes.barh(range(len(names)), values, color="#4878a8", label="Measured")
        axes.scatter(targets, range(len(names)), 160, "black", marker="|", label="Target", zorder=3)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.set_xlabel(f"MLX's time / Anodize's, on {self.get('machine', 'mlx', 'device')}")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anodize"}):
            figure.savefig(path, metadata={"Date": None, "Creator": None})

    def _floor(self, name: str) -> float:
        """The longer of moving the bytes and doing the arithmetic."""
        flops = self.get(name, figure="flops") or self.get(name, "pytorch", "flops")
        return max(self.get(name, figure="bytes") / self.bandwidth, flops / self.rate)
