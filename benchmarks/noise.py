"""Seeded noise that stands in for weights, so that only its description has to travel.

Each kind of noise is one endless sequence, and a tensor is a stretch of it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

# A prime, so that no two rows of a tensor are the same.
_PERIOD = 1_000_003

DTYPES = {
    "codes": torch.uint8,
    "scales": torch.float16,
    "values": torch.float16,
    "signed bytes": torch.int8,
    "exponents": torch.uint8,
    "small floats": torch.uint8,
    "states": torch.float32,
    "decays": torch.float32,
    "strengths": torch.float32,
    **{f"{bits}-bit factors": torch.float16 for bits in range(1, 9)},
    **{f"{bits}-bit factors of nibbles": torch.float16 for bits in range(1, 9)},
}
# With these scales and offsets a 4-bit weight is about 0.02, as in a trained model.
_BOUNDS = {
    "codes": (0, 256),
    "scales": (-1 / 256, 1 / 256),
    "values": (-2, 2),
    "signed bytes": (-127, 127),
    "exponents": (118, 124),
    "small floats": (0, 64),
    "states": (-1 / 64, 1 / 64),
    "decays": (0.9, 1),
    "strengths": (0, 1 / 256),  # the delta rule is then stable on keys that are 128 "values"
    # Of "signed bytes" as scales.
    **{f"{bits}-bit factors": (0, 2.0 ** -(bits + 9)) for bits in range(1, 9)},
    **{f"{bits}-bit factors of nibbles": (0, 2.0 ** -(bits + 5)) for bits in range(1, 9)},
}


@cache
def _period(kind: str, device: str) -> torch.Tensor:
    generator = np.random.default_rng(list(DTYPES).index(kind))
    return torch.from_numpy(generator.uniform(*_BOUNDS[kind], _PERIOD)).to(DTYPES[kind]).to(device)


@dataclass(frozen=True)
class Stretch:
    kind: str
    shape: tuple[int, ...]
    offset: int = 0  # in bytes

    @property
    def length(self) -> int:
        return math.prod(self.shape) * DTYPES[self.kind].itemsize

    def tensor(self, device: str = "cpu") -> torch.Tensor:
        period = _period(self.kind, device).roll(-(self.offset // DTYPES[self.kind].itemsize))
        return repeated(period, self.shape)

    def hollow(self) -> torch.Tensor:
        """A stand-in for export. Its pages are never written, so it takes no memory."""
        pages = torch.from_numpy(np.zeros(self.length, np.uint8))
        return pages.view(DTYPES[self.kind]).view(self.shape)


@dataclass(frozen=True)
class Rows:
    """A matrix whose rows lie among those of another."""

    source: Stretch
    indices: bytes  # of int32

    def tensor(self, device: str = "cpu") -> torch.Tensor:
        indices = torch.frombuffer(bytearray(self.indices), dtype=torch.int32)
        return self.source.tensor(device)[..., indices.to(device), :]


Weights = Mapping[str, Stretch | Rows]


def repeated(period: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    count = math.prod(shape)
    return period.repeat(-(-count // len(period)))[:count].view(shape)


def values(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """Activations between -2 and 2."""
    return Stretch("values", shape, offset=2 * (_PERIOD // 3)).tensor().to(dtype)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
