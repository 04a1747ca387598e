"""Error-compensating rounding: minimises `E H E.T` for each row's error E, given a Hessian H.

Three steps: search for each group's scale and offset; round column by column, moving each error
onto the columns still to come (GPTQ, by Frantar and others); and refit the scales and offsets to
the codes. torchao's GPTQ has integer zero points and fixed widths, so it does not serve here.

A scale that is a nibble has too few values to search or refit. There each group is rounded on
several grids side by side, and keeps the one that turned out best.
"""

from functools import partial

import torch
from torch import Tensor

from anodize.ir.formats import LowBit
from anodize.llm.quantization.device import for_rounding
from anodize.llm.quantization.rounding import (
    Storage,
    has_nibbles,
    inverse,
    nearest_codes,
    pack_rows,
    spanning,
)
from anodize.llm.weights import PackedWeight

# Added to H's diagonal, as a share of a typical entry: a few thousand tokens do not show every
# direction, and the fewer of them the wider the matrix.
_DAMPING_PER_COLUMN = 1 / 2500
_LEAST_DAMPING = 0.15
_MOST_DAMPING = 0.4
# And as a share of each entry itself, which keeps the outsized ones within float32's digits.
_OWN_DAMPING = 0.003
# How much of a group's range the grid may span, giving up outliers for finer steps.
_SPANS = (1.0, 0.93, 0.86, 0.78, 0.68, 0.55)
_COLUMNS_AT_ONCE = 64


def round_with_compensation(
    weight: Tensor, hessian: Tensor, format: LowBit, dtype: torch.dtype
) -> PackedWeight:
    """Overwrites `hessian`, which for a wide layer is the largest thing in memory."""
    weight, hessian = for_rounding(weight), for_rounding(hessian)
    diagonal = hessian.diagonal()
    # In many layers a few outsized channels make up most of the mean.
    typical = torch.maximum(diagonal.median(), diagonal.mean() / len(diagonal))
    hessian /= typical.clamp(min=torch.finfo().tiny)
    damping = min(max(len(diagonal) * _DAMPING_PER_COLUMN, _LEAST_DAMPING), _MOST_DAMPING)
    diagonal.mul_(1 + _OWN_DAMPING).add_(damping)
    order = _most_important_first(diagonal, format.group if has_nibbles(format) else 1)
    feedback = _feedback(hessian, order)
    importance = torch.empty_like(diagonal)
    importance[order] = feedback.diagonal().square()
    feedback /= feedback.diagonal().clone()
    in_order = partial(_round_in_order, feedback, importance, order, format)

    def round_rows(rows: Tensor) -> list[Tensor]:
        grid = _search_grid(rows, importance, format)
        storage = Storage.around(*grid, format, dtype)
        codes, scales, offsets = in_order(rows, *(x[None] for x in storage.nearest(*grid)))
        return [codes, *storage.parts(*_refit(rows, codes, scales, offsets, hessian, storage))]

    def round_rows_with_nibbles(rows: Tensor) -> list[Tensor]:
        groups = rows.unflatten(1, (-1, format.group))
        grid = spanning(groups.amin(-1), groups.amax(-1), format)
        storage = Storage.around(*grid, format, dtype)
        codes, *chosen = in_order(rows, *storage.neighbours(grid[0]))
        return [codes, *storage.parts(*chosen)]

    return pack_rows(weight, format, round_rows_with_nibbles if has_nibbles(format) else round_rows)


def _most_important_first(diagonal: Tensor, together: int) -> Tensor:
    """While the most others are left to take their error. Runs of `together` columns stay whole."""
    runs, within = diagonal.view(-1, together).sort(descending=True)
    order = runs[:, 0].argsort(descending=True)
    return (order[:, None] * together + within[order]).flatten()


def _feedback(hessian: Tensor, order: Tensor) -> Tensor:
    """The upper triangle U with `U U.T` equal to the reordered H.

    Column j of U says how the errors of the columns before j should shift j's target. This form
    needs no inverse of H.
    """
    backwards = order.flip(0)
    reordered = hessian[backwards[:, None], backwards]
    # H is symmetric, so its transpose is the column-major matrix that LAPACK factors in place.
    torch.linalg.cholesky(reordered.T, out=reordered.T)
    return reordered.T.flip(0, 1)


def _search_grid(rows: Tensor, importance: Tensor, format: LowBit) -> tuple[Tensor, Tensor]:
    """For each group, the scale and offset with the least weighted error under plain rounding."""
    groups = rows.unflatten(1, (-1, format.group))
    weights = importance.view(-1, format.group)
    widest, lowest = spanning(groups.amin(-1, True), groups.amax(-1, True), format)
    centre = torch.zeros_like(lowest) if format.is_symmetric else groups.mean(-1, keepdim=True)
    least_error = torch.full_like(centre, torch.inf)
    best_span = torch.ones_like(centre)
    for span in _SPANS:
        scales, offsets = widest * span, centre + (lowest - centre) * span
        errors = nearest_codes(groups, scales, offsets, format.bits).mul_(scales).add_(offsets)
        error = errors.sub_(groups).square_().mul_(weights).sum(-1, keepdim=True)
        best_span.masked_fill_(error < least_error, span)
        least_error = torch.minimum(error, least_error)
    return (widest * best_span)[..., 0], (centre + (lowest - centre) * best_span)[..., 0]


def _round_in_order(
    feedback: Tensor,
    importance: Tensor,
    order: Tensor,
    format: LowBit,
    rows: Tensor,
    scales: Tensor,
    offsets: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """From [grids, rows, groups], the codes and the grid that they are on.

    If there are several grids, `order` must keep each group's columns together.
    """
    is_choice = len(scales) > 1
    # Everything is transposed, so that a column is contiguous.
    weights = rows.T[order]
    scales, offsets = (x.permute(2, 0, 1).contiguous() for x in (scales, offsets))
    best = scales.new_zeros(len(scales), 1, len(rows), dtype=torch.int64)
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    width = format.group if is_choice else _COLUMNS_AT_ONCE
    for start in range(0, len(order), width):
        block = slice(start, start + width)
        groups = order[block][: 1 if is_choice else width] // format.group
        steps, originals = scales[groups], weights[block, None] - offsets[groups]
        targets = originals + (feedback[:start, block].T @ errors[:start])[:, None]
        tried = _round_block(originals, targets, steps, feedback[block, block], format.bits)
        if is_choice:
            misses = targets.addcmul_(tried, steps, value=-1).square_()
            losses = (importance[order[block]] @ misses.flatten(1)).view_as(steps)
            best[groups] = chosen = losses.min(1, keepdim=True).indices
            tried, originals = (
                x.gather(1, chosen.expand(width, 1, -1)) for x in (tried, originals)
            )
        codes[block], errors[block] = tried[:, 0], originals[:, 0]
    scales, offsets = (x.gather(1, best)[:, 0].T for x in (scales, offsets))
    return codes[order.argsort()].T.contiguous(), scales, offsets


def _round_block(
    originals: Tensor, targets: Tensor, steps: Tensor, feedback: Tensor, bits: int
) -> Tensor:
    """The codes of [columns, grids, rows]. Leaves the errors in `originals`.

    Each of `targets` is moved by the errors before it, and then rounded.
    """
    codes, errors = torch.empty_like(originals), originals.flatten(1)
    operands = (codes, targets, steps, inverse(steps), originals)
    columns = zip(*(x.flatten(1).expand_as(errors) for x in operands), strict=True)
    for column, (code, target, step, inverse_step, error) in enumerate(columns):
        target.addmv_(errors[:column].T, feedback[:column, column])
        torch.mul(target, inverse_step, out=code).round_().clamp_(0, 2**bits - 1)
        error.addcmul_(code, step, value=-1)
    return codes


def _refit(
    rows: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, hessian: Tensor, storage: Storage
) -> tuple[Tensor, Tensor]:
    """With the codes fixed the error is quadratic in a group's scale and offset: solves each."""
    format = storage.format
    grouped = codes.unflatten(1, (-1, format.group))
    errors = rows - (grouped * scales[..., None] + offsets[..., None]).flatten(1)
    scales, offsets = scales.clone(), offsets.clone()
    for index in range(scales.shape[1]):
        part = slice(index * format.group, (index + 1) * format.group)
        scale, offset = scales[:, index, None], offsets[:, index, None]
        pull = errors @ hessian[part].T
        own = hessian[part, part]
        # Moving the offset moves all the group's weights alike. Centring the codes against that
        # direction makes the two corrections independent.
        uniform = own.sum(0)
        centre: Tensor | int = 2 ** (format.bits - 1)
        if not format.is_symmetric:
            centre = (codes[:, part] @ uniform / uniform.sum())[:, None]
        centred = codes[:, part] - centre
        curvature = ((centred @ own) * centred).sum(1, keepdim=True) + _LEAST_DAMPING
        stretch = (pull * centred).sum(1, keepdim=True) / curvature
        shift = pull.sum(1, keepdim=True) / uniform.sum()
        wanted = storage.nearest(scale + stretch, offset + shift - stretch * centre)
        # What can be stored is not quite what was solved for, so it has to prove better.
        change = (wanted[0] - scale) * codes[:, part] + (wanted[1] - offset)
        is_better = ((2 * pull - change @ own) * change).sum(1, keepdim=True) > 0
        errors[:, part] -= change * is_better
        scale.copy_(wanted[0].where(is_better, scale))
        offset.copy_(wanted[1].where(is_better, offset))
    return scales, offsets
