"""The tables of `estimate.py`. Anodize's dispatches are those that the benchmark counted."""

import math
from collections.abc import Iterator
from functools import partial

from benchmarks import estimate
from benchmarks.estimate import (
    CHIPS,
    DEFAULT_BITS,
    DRAFTED_TOKENS,
    EQUAL_QUALITY_BITS,
    LOOKUP,
    MLX_BITS,
    Chip,
    Constants,
)
from benchmarks.results import Works
from benchmarks.tables import number, table
from benchmarks.work import Model, Step


class Estimates:
    def __init__(self, works: Works) -> None:
        self.works = works
        self.constants = Constants.fitted()

    def headline(self) -> str:
        """For the README."""

        def cell(chip: Chip, model: Model, like: Model) -> str:
            theirs = self.constants.mlx(chip, model)
            ours = self.constants.ours(
                chip, model, self._dispatches(model, like), EQUAL_QUALITY_BITS
            )
            return f"{number(ours / theirs, 1, 'x')} ({number(ours, 0)} tokens/s)"

        rows = [
            [model.name, *(cell(chip, model, like) for chip in CHIPS)]
            for model, _, like in estimate.MODELS
        ]
        return table(["Estimated, times mlx-lm", *(chip.name for chip in CHIPS)], rows)

    def estimate(self) -> str:
        header = ["Estimate", "Chip", "mlx-lm, tokens/s", "Default export", "MLX's weights"]
        header += ["Equal quality"]
        header += [*(f"With lookup, {name}" for name in LOOKUP), "Goal"]
        return table(header, self._rows())

    def estimate_gap(self) -> str:
        """What would reach the goal, where plain decoding at equal quality does not."""
        fewer_bits = [tenths / 10 for tenths in range(round(10 * EQUAL_QUALITY_BITS), 0, -1)]
        more_tokens = [hundredths / 100 for hundredths in range(100, 100 * DRAFTED_TOKENS)]

        def cell(chip: Chip, model: Model, goal: float, like: Model) -> str:
            wanted = goal * self.constants.mlx(chip, model)
            speed = partial(self.constants.ours, chip, model, self._dispatches(model, like))
            if speed(EQUAL_QUALITY_BITS) >= wanted:
                return "met"
            bits = next((n for n in fewer_bits if speed(n) >= wanted), math.nan)
            tokens = (n for n in more_tokens if speed(EQUAL_QUALITY_BITS, n) >= wanted)
            return f"{number(bits, 1)} bits, or {number(next(tokens, math.nan), 2)} tokens a pass"

        rows = [[row[0].name, *(cell(chip, *row) for chip in CHIPS)] for row in estimate.MODELS]
        return table(["The goal would take", *(chip.name for chip in CHIPS)], rows)

    def estimate_check(self) -> str:
        rows = []
        for figure in (*estimate.FITTED, *estimate.HELD_OUT):
            chip, model, published, source, position, bits = figure
            estimated = self.constants.mlx(chip, model, bits, position)
            error = "fitted" if figure in estimate.FITTED else f"{estimated / published - 1:+.0%}"
            work = f"{model.name}, {math.floor(bits)} bits, position {position}"
            rows.append(
                [work, chip.name, number(published, 0), number(estimated, 0), error, source]
            )
        header = ["MLX, tokens/s", "Chip", "Published", "Estimated", "Error", "Source"]
        share, seconds = self.constants.share_of_peak, self.constants.dispatch_seconds
        fit = f"The fit gives {share:.0%} of peak bandwidth, and {seconds * 1e6:.1f} µs a dispatch."
        return f"{fit}\n\n{table(header, rows)}"

    def _rows(self) -> Iterator[list[str]]:
        settings = [(DEFAULT_BITS, 1), (MLX_BITS, 1)]
        settings += [*((EQUAL_QUALITY_BITS, n) for n in (1, *LOOKUP.values()))]
        for model, goal, like in estimate.MODELS:
            for chip in CHIPS:
                theirs, count = self.constants.mlx(chip, model), self._dispatches(model, like)
                ours = (self.constants.ours(chip, model, count, *each) for each in settings)
                ratios = (number(speed / theirs, 2, "x") for speed in ours)
                yield [model.name, chip.name, number(theirs, 0), *ratios, f"{goal}x"]

    def _dispatches(self, model: Model, like: Model) -> float:
        sides = self.works.get(Step(like, estimate.POSITION).name, {})
        counted = sides.get("apple", sides.get("anodize", {})).get("dispatches", math.nan)
        each, others = divmod(counted, like.layers)
        return each * model.layers + others
