"""Where calibration runs."""

import logging
from collections.abc import Callable
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from anodize.errors import InputError, blaming_input

logger = logging.getLogger("anodize")

T = TypeVar("T")

_CPU = torch.device("cpu")
# Calibration needs the weights, and beside them activations, a Hessian and a matrix's temporaries.
_ROOM_FOR_WEIGHTS = 1.5
_ROOM_BESIDE = 4 << 30
# MPS has given wrong results in silence, so its own are compared with the CPU's first.
_DOUBTED = ("mps",)
# Of a result's norm. bfloat16's rounding stays well below this, even in squared gradients.
_DISAGREEMENT = 0.5


class Place:
    """Runs the steps of calibration with the model on a device, and leaves it on the CPU.

    The device is the one that is named, or else a GPU with room for the model. If that GPU fails,
    as it may on an operator, on a float64 or for want of memory, the CPU takes over.
    """

    def __init__(self, name: str | None, model: nn.Module) -> None:
        self._model = model
        self._is_named = name is not None
        self._device = _roomy_device(model) if name is None else _named_device(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._model.to(_CPU)

    def run(self, step: Callable[[], T]) -> T:
        """`step` must be fit to run again after it has failed."""
        if self._device != _CPU:
            try:
                self._model.to(self._device)
                return step()
            except InputError:
                raise
            except Exception as error:
                if self._is_named:
                    with blaming_input(f"cannot calibrate on {self._device}, so use --device cpu"):
                        raise
                cause = str(error).strip().partition("\n")[0]
                logger.warning("Calibration goes on without %s: %s", self._device, cause)
            self._device = _CPU
        self._model.to(_CPU)
        return step()

    def rehearse(self, step: Callable[[], list[Tensor]]) -> None:
        """Counts it as a failure of a doubted device if `step` gives other results there."""
        if self._device.type not in _DOUBTED:
            return
        self._model.to(_CPU)
        expected = step()

        def compare() -> None:
            if self._device == _CPU:
                return
            for actual, wanted in zip(step(), expected, strict=True):
                if not (actual - wanted).norm() <= _DISAGREEMENT * wanted.norm():
                    raise ArithmeticError("its results differ from the CPU's")

        self.run(compare)


def for_rounding(tensor: Tensor) -> Tensor:
    """Rounding writes in place through strided views and multiplies empty matrices, which MPS has
    got wrong in silence. A Mac's processor shares the memory, and has LAPACK.
    """
    return tensor.cpu() if tensor.is_mps else tensor


def _named_device(name: str) -> torch.device:
    with blaming_input(f"cannot calibrate on the device {name}"):
        torch.ones(1, device=name).item()
    return torch.device(name)


def _roomy_device(model: nn.Module) -> torch.device:
    needed = _ROOM_FOR_WEIGHTS * sum(weight.nbytes for weight in model.parameters()) + _ROOM_BESIDE
    if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed:
        return torch.device("cuda")
    if torch.backends.mps.is_available() and torch.mps.recommended_max_memory() > needed:
        return torch.device("mps")
    return _CPU
