"""Operands for the low-bit operators, and their result worked out in float64."""

from typing import NamedTuple

import numpy as np
import torch

import anodize  # noqa: F401  (defines the operators)

WIDTHS = range(1, 9)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# (M, K, N, group): the shapes that torchao tests its own kernels with.
TORCHAO_SHAPES = [
    *((1, k, 4, 32) for k in (8, 32)),
    *((1, k, 4, 64) for k in (32, 56, 64, 72, 1000)),
    *[(3, 64, 8, 64), (7, 64, 20, 64), (17, 120, 20, 128), (17, 128, 20, 128)],
    *[(41, 128, 20, 128), (41, 144, 20, 128), (81, 8, 4, 256), (19, 256, 28, 256)],
    *[(1, 1000, 28, 256), (19, 8, 36, 256), (1, 8, 3, 32), (1, 8, 10, 32), (1, 640, 8198, 32)],
]


def linear(bits):
    return getattr(torch.ops.torchao, f"_linear_fp_act_{bits}bit_weight")


def packer(bits):
    return getattr(torch.ops.torchao, f"_pack_weight_{bits}bit")


def packed(codes, bits):
    """Bit by bit, lowest first."""
    spread = np.unpackbits(codes.numpy()[..., None], axis=-1, count=bits, bitorder="little")
    stream = spread.reshape(len(codes), codes.shape[1] * bits)
    return torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little"))


class Case(NamedTuple):
    bits: int
    group: int
    a: torch.Tensor
    b: torch.Tensor
    s: torch.Tensor
    z: torch.Tensor
    weight: torch.Tensor  # float64

    @property
    def tensors(self):
        return self.a, self.b, self.s, self.z

    @property
    def arguments(self):
        return self.a, self.b, self.group, self.s, self.z

    @property
    def expected(self):
        return self.a.double() @ self.weight.T

    def call(self, a, b, s, z):
        return linear(self.bits)(a, b, self.group, s, z)

    def with_rows(self, rows):
        return self._replace(a=torch.randn(rows, self.a.shape[1]).to(self.a.dtype))


def case(bits, shape, dtype=torch.float32):
    rows, depth, columns, group = shape
    codes = torch.randint(2**bits, (columns, depth), dtype=torch.uint8)
    groups = (columns, -(-depth // group))
    s = ((torch.rand(groups) + 0.5) / 2**bits).to(dtype)
    z = (-torch.rand(groups)).to(dtype)
    scales, offsets = (x.double().repeat_interleave(group, 1)[:, :depth] for x in (s, z))
    a = torch.randn(rows, depth).to(dtype)
    return Case(bits, group, a, packed(codes, bits), s, z, scales * codes + offsets)


GOOD = case(4, (2, 64, 3, 32))
BAD_CALLS = {
    "A must have the dtype float32": GOOD._replace(a=GOOD.a.double()),
    "A must have 2 dimensions, not 3": GOOD._replace(a=GOOD.a[None]),
    "A must have a multiple of 8 columns, not 60": GOOD._replace(a=torch.ones(2, 60)),
    "B must have the dtype uint8": GOOD._replace(b=GOOD.b.char()),
    "B must have 32 bytes in a row, .* not 24": GOOD._replace(b=GOOD.b[:, :24].clone()),
    "group_size must be .*, not 48": GOOD._replace(group=48),
    "group_size must be .*, not 0": GOOD._replace(group=0),
    "S must have the dtype of A": GOOD._replace(a=GOOD.a.half()),
    r"S must have the shape \[3, 2\], not \[2, 2\]": GOOD._replace(s=GOOD.s[:2]),
    "Z must have the dtype of S": GOOD._replace(z=GOOD.z.half()),
    "Z must have 2 dimensions, not 1": GOOD._replace(z=GOOD.z.flatten()),
}
