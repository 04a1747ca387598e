"""Turns a model's matrices into packed low-bit weights, in place."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anodize.errors import InputError
from anodize.ir.formats import LowBit
from anodize.llm.experts import using_experts
from anodize.llm.progress import Progress, silent
from anodize.llm.quantization import allocation, calibration, sensitivity, sweep
from anodize.llm.quantization.device import Place
from anodize.llm.quantization.rounding import round_to_nearest
from anodize.llm.quantization.workload import Workload
from anodize.llm.weights import Matrix, cast_parameters, matrices, use_plain_linear

_GROUPS = (16, 32, 64, 128, 256)
_DEFAULT_FORMAT = LowBit(bits=4, group=32)
# Scales and offsets included.
_DEFAULT_BITS_PER_WEIGHT = 4.5
# A backward pass costs twice a forward one, and a thousand tokens rank the matrices well.
_MEASURED_EVERY = 4


@dataclass(frozen=True)
class Quantization:
    """With neither `bits` nor `size`, mixed widths in about the room of four-bit weights."""

    # One width for every matrix.
    bits: int | None = None
    # Weights that share a scale and an offset: 32 with `bits`, or else chosen for each matrix.
    group: int | None = None
    # The most bytes that the result may take. Widths are chosen to fill them.
    size: int | None = None
    # False gives plain rounding to the nearest level, at four bits unless `bits` or `size` says.
    calibrated: bool = True
    # Text like the model's real input. The model writes whatever more is needed.
    text: str | None = None
    # Where calibration runs, such as "cpu". By default on a GPU, if there is one with room.
    device: str | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and not 1 <= self.bits <= 8:
            raise InputError(f"bits must be from 1 to 8, not {self.bits}")
        if self.group is not None and self.group < 1:
            raise InputError(f"a group must hold at least one weight, not {self.group}")
        if self.bits is not None and self.size is not None:
            raise InputError("give either bits or a size: a size is met by choosing the bits")
        if self.text is not None and not self.calibrated and self.size is None:
            raise InputError("plain rounding has no use for calibration text")

    @property
    def uniform_format(self) -> LowBit | None:
        """The format of every matrix, or None if each gets its own."""
        if self.bits is None and (self.calibrated or self.size is not None):
            return None
        return LowBit(self.bits or _DEFAULT_FORMAT.bits, self.group or _DEFAULT_FORMAT.group)


def quantize(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    settings: Quantization | None = None,
    *,
    dtype: torch.dtype = torch.float16,
    progress: Progress = silent,
    reserved: int = 0,
    workload: Workload | None = None,
) -> dict[str, LowBit]:
    """Leaves `model` computing in `dtype`, and returns the format of each matrix by name.

    `reserved` bytes of `settings.size` are kept for whatever is stored beside the parameters.
    A model that does not continue texts needs a `workload`.
    """
    settings = settings or Quantization()
    model.eval().requires_grad_(False)
    use_plain_linear(model)
    if not matrices(model):
        raise InputError("the model has no float matrices: it is already quantized")
    found = packable(model, settings)
    uniform = settings.uniform_format

    if uniform:
        formats = {matrix: _fitted(uniform, matrix) for matrix in found}
    if settings.calibrated or not uniform:
        budget = _budget(model, found, settings, dtype, reserved, workload)
        # A workload may run modules beside the model, which would not move with it.
        with Place("cpu" if workload else settings.device, model) as place, using_experts(model):
            place.rehearse(lambda: sensitivity.rehearsal(model, found))
            if workload:
                # Its passages differ in length, so none can stand for another.
                tokens, step = workload.passages(settings.text), 1
            else:
                tokens = place.run(
                    lambda: calibration.gather(model, tokenizer, settings.text, progress)
                )
                step = _MEASURED_EVERY
            measured = (tokens[::step], settings.calibrated, progress, workload)
            sensitivities = place.run(lambda: sensitivity.measure(model, found, *measured))
            for each in sensitivities.values():
                sensitivity.extend(each, len(tokens), step)
            if not uniform:
                formats = place.run(
                    lambda: allocation.allocate(sensitivities, budget, settings.group, dtype)
                )
            if settings.calibrated:
                plan = (sensitivities, formats, dtype, progress, workload)
                place.run(lambda: sweep.round_model(model, tokens, *plan))

    if not settings.calibrated:
        for done, (matrix, format) in enumerate(formats.items(), 1):
            matrix.replace(round_to_nearest(matrix.weight, format, dtype))
            progress("Rounding", done, len(formats))
    cast_parameters(model, dtype)
    return {matrix.name: formats[matrix] for matrix in found}


def packable(model: PreTrainedModel, settings: Quantization) -> list[Matrix]:
    """The matrices that will be packed. One that is too narrow for a group stays float."""
    group = settings.group or _DEFAULT_FORMAT.group
    found = [matrix for matrix in matrices(model) if matrix.columns >= group]
    if not found:
        raise InputError(f"none of the model's matrices is wide enough for a group of {group}")
    if settings.group is not None:
        _check_group(found, settings.group)
    return found


def smallest_size(model: PreTrainedModel, settings: Quantization, dtype: torch.dtype) -> int:
    """The fewest bytes that `quantize` can bring the parameters to, when it is given a size."""
    found = packable(model, settings)
    formats = {matrix: allocation.smallest_format(matrix, settings.group) for matrix in found}
    packed = sum(matrix.size(format, dtype) for matrix, format in formats.items())
    return packed + _float_bytes(model, found, dtype)


def _fitted(format: LowBit, matrix: Matrix) -> LowBit:
    """Where the default group does not divide a row, the smallest group or else the whole row."""
    groups = (format.group, _GROUPS[0], matrix.columns)
    return LowBit(format.bits, next(group for group in groups if matrix.columns % group == 0))


def _check_group(found: list[Matrix], group: int) -> None:
    for matrix in found:
        if matrix.columns % group:
            fitting = ", ".join(
                str(size) for size in _GROUPS if all(each.columns % size == 0 for each in found)
            )
            raise InputError(
                f"a group of {group} does not divide the {matrix.columns} columns of {matrix.name}"
                + (f"; groups that fit this model: {fitting}" if fitting else "")
            )
    if group not in _GROUPS:
        raise InputError(f"the group must be a power of two from 16 to 256, not {group}")


def _budget(
    model: PreTrainedModel,
    found: list[Matrix],
    settings: Quantization,
    dtype: torch.dtype,
    reserved: int,
    workload: Workload | None,
) -> int:
    """The bytes that the matrices may take."""
    if settings.size is None:
        bits = workload.bits_per_weight if workload else _DEFAULT_BITS_PER_WEIGHT
        return int(_count(found) * bits / 8)
    smallest = reserved + smallest_size(model, settings, dtype)
    if settings.size < smallest:
        raise InputError(
            f"this model does not fit in {settings.size:,} bytes; it needs at least {smallest:,}"
        )
    return settings.size - reserved - _float_bytes(model, found, dtype)


def _float_bytes(model: PreTrainedModel, found: list[Matrix], dtype: torch.dtype) -> int:
    return (model.num_parameters() - _count(found)) * dtype.itemsize


def _count(found: list[Matrix]) -> int:
    return sum(matrix.rows * matrix.columns for matrix in found)
