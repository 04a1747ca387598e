"""Chooses each matrix's format, to lose the least within a number of bytes."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anodize.ir.coded import E1M2_SIZES, Coded, Scales
from anodize.ir.formats import LowBit
from anodize.llm.memory import row_slices
from anodize.llm.quantization.device import for_rounding
from anodize.llm.quantization.rounding import Storage, has_nibbles, spanning
from anodize.llm.quantization.sensitivity import Sensitivity
from anodize.llm.weights import Matrix

# Whether the codes are symmetric, how the scales are stored, and the groups. Nibbles lose least for
# their size, but a row with outsized weights needs the range of bytes. An offset pays only for
# skewed weights, and then in a group that is large enough to bear it.
_KINDS = (
    (True, Scales.E1M2, (16,)),
    (True, Scales.BYTES, (32, 64, 128)),
    (False, Scales.BYTES, (64,)),
)
# The squared error with nibbles as scales, as a multiple of that with the scale that a group wants.
_COARSENESS = 1.11
# A device compiles kernels for each format of each shape. One must lower the loss by this share.
_WORTH_A_KERNEL = 0.005
# One bit keeps too little of a language model to be worth choosing unasked.
_WIDTHS = range(2, 9)
_USUAL_WIDTH = 4


@dataclass(frozen=True)
class _Choice:
    format: LowBit
    size: int
    loss: float


def smallest_format(matrix: Matrix, group: int | None) -> LowBit:
    return min(_kinds(matrix.columns, group), key=lambda kind: matrix.size(kind, torch.float16))


def allocate(
    sensitivities: dict[Matrix, Sensitivity], budget: int, group: int | None, dtype: torch.dtype
) -> dict[Matrix, LowBit]:
    # Siblings of one height keep one format, so that an epilogue can combine them. Queries are
    # taller than grouped keys and values, and need far fewer bits.
    families: dict[tuple[Matrix, int], list[Matrix]] = defaultdict(list)
    for matrix, sensitivity in sensitivities.items():
        families[sensitivity.sibling or matrix, matrix.rows].append(matrix)
    members = list(families.values())
    choices = [_choices(family, sensitivities, group, dtype) for family in members]
    shapes = [tuple((matrix.rows, matrix.columns) for matrix in family) for family in members]
    chosen = _with_fewer_formats(choices, shapes, budget)
    return {
        matrix: choice.format
        for family, choice in zip(members, chosen, strict=True)
        for matrix in family
    }


def _with_fewer_formats(
    choices: list[list[_Choice]], shapes: Sequence[Hashable], budget: int
) -> list[_Choice]:
    """Goes through the formats that each shape uses, rarest first, and tries to do without them."""
    chosen = _within(choices, budget)
    needed = set()
    while True:
        uses = Counter(zip(shapes, (choice.format for choice in chosen), strict=True))
        rarest = min((use for use in uses if use not in needed), key=uses.__getitem__, default=None)
        if rarest is None:
            return chosen
        others = uses.keys() - {rarest}
        fewer = [
            [choice for choice in options if (shape, choice.format) in others]
            for shape, options in zip(shapes, choices, strict=True)
        ]
        plan = _within(fewer, budget) if all(fewer) else None
        if plan and _size(plan) <= budget and _loss(plan) <= _loss(chosen) * (1 + _WORTH_A_KERNEL):
            chosen = plan
        else:
            needed.add(rarest)


def _within(choices: list[list[_Choice]], budget: int) -> list[_Choice]:
    """Starts from the smallest formats, and keeps taking the step that gains most for its bytes."""
    least = [min(options, key=lambda choice: (choice.size, choice.loss)) for options in choices]
    chosen = _filled(choices, least, budget)

    # The largest matrix's next step may have been passed over only because it came too late to fit.
    largest = max(range(len(chosen)), key=lambda index: chosen[index].size)
    spare = budget - _size(least) + least[largest].size - chosen[largest].size
    if step := _best_step(choices[largest], chosen[largest], spare):
        least[largest] = step[1]
        return min(chosen, _filled(choices, least, budget), key=_loss)
    return chosen


def _size(plan: list[_Choice]) -> int:
    return sum(choice.size for choice in plan)


def _loss(plan: list[_Choice]) -> float:
    return sum(choice.loss for choice in plan)


def _filled(choices: list[list[_Choice]], start: list[_Choice], budget: int) -> list[_Choice]:
    chosen = list(start)
    spare = budget - _size(chosen)
    steps = {index: _best_step(choices[index], now, spare) for index, now in enumerate(chosen)}
    while found := [(step, index) for index, step in steps.items() if step]:
        (_, choice), index = min(found, key=lambda each: each[0][0])
        if choice.size - chosen[index].size <= spare:
            spare -= choice.size - chosen[index].size
            chosen[index] = choice
        steps[index] = _best_step(choices[index], chosen[index], spare)
    return chosen


def _best_step(options: list[_Choice], now: _Choice, spare: int) -> tuple[float, _Choice] | None:
    """With its change in loss for each byte."""
    steps = [
        ((choice.loss - now.loss) / (choice.size - now.size), choice)
        for choice in options
        if choice.loss < now.loss and 0 < choice.size - now.size <= spare
    ]
    return min(steps, key=lambda step: step[0], default=None)


def _kinds(columns: int, only_group: int | None) -> list[LowBit]:
    """The formats at the least width."""
    bits = _WIDTHS[0]
    kinds: list[LowBit] = [
        Coded(bits, group, is_symmetric, scales, columns)
        for is_symmetric, scales, groups in _KINDS
        for group in ([only_group] if only_group else groups)
        if columns % group == 0
    ]
    return [*kinds, LowBit(bits, only_group or columns)]


def _choices(
    family: list[Matrix],
    sensitivities: dict[Matrix, Sensitivity],
    only_group: int | None,
    dtype: torch.dtype,
) -> list[_Choice]:
    kinds = _kinds(family[0].columns, only_group)
    losses: dict[LowBit, float] = defaultdict(float)
    for matrix in family:
        for part, rows in row_slices(matrix.weight):
            least = math.gcd(*(kind.group for kind in kinds))
            pieces = for_rounding(rows).float().unflatten(1, (-1, least))
            weights = sensitivities[matrix].rows[part].to(pieces.device)
            ends = pieces.amin(-1), pieces.amax(-1)
            for kind in kinds:
                lowest, highest = (x.unflatten(1, (-1, kind.group // least)) for x in ends)
                lowest, highest = lowest.amin(-1), highest.amax(-1)
                usual = replace(kind, bits=_USUAL_WIDTH)
                loss = float(weights @ _squared_steps(lowest, highest, usual))
                for bits in _WIDTHS:
                    finer = (2**bits - 1) / (2**_USUAL_WIDTH - 1)
                    losses[replace(kind, bits=bits)] += loss / finer**2
    return [
        _Choice(format, sum(matrix.size(format, dtype) for matrix in family), loss)
        for format, loss in losses.items()
    ]


def _squared_steps(lowest: Tensor, highest: Tensor, format: LowBit) -> Tensor:
    """For each row, the sum over its weights. Rounding's squared error goes with that."""
    grid = spanning(lowest, highest, format)
    steps = grid[0].abs()
    factors = Storage.around(*grid, format, torch.float32).factors
    # One outsized group leaves the scales of its row's others too coarse.
    if has_nibbles(format):
        steps = steps.clamp_(min=E1M2_SIZES[0] * factors[0]).mul_(_COARSENESS**0.5)
    elif factors:
        steps = steps.div_(factors[0]).ceil_().mul_(factors[0])
    return steps.square_().sum(1) * format.group
