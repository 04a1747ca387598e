"""Random quantized products, and their answers from integer arithmetic in numpy."""

import random
from dataclasses import dataclass

import numpy as np
import torch

import anodize  # noqa: F401  (defines the operators)

STORAGE = [torch.int8, torch.uint8, torch.int16, torch.int32]
EPSILON = 2.0**-23

decomposed = torch.ops.quantized_decomposed


def quantize(x, scale=1.0, zero=0, dtype=torch.int8):
    limits = torch.iinfo(dtype)
    return decomposed.quantize_per_tensor(x, scale, zero, limits.min, limits.max, dtype)


def dequantize(codes, scale=1.0, zero=0):
    limits = torch.iinfo(codes.dtype)
    return decomposed.dequantize_per_tensor(codes, scale, zero, limits.min, limits.max, codes.dtype)


def codes(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


@dataclass
class Side:
    """An operand or the result. Without a scale it is float."""

    shape: tuple
    dtype: torch.dtype = torch.float32
    scale: torch.Tensor | None = None
    zero: torch.Tensor | None = None

    @property
    def bounds(self):
        limits = torch.iinfo(torch.int8 if self.scale is None else self.dtype)
        return limits.min, limits.max

    @property
    def block(self):
        return [size // count for size, count in zip(self.shape, self.scale.shape, strict=True)]

    def spread(self, parameter):
        return np.kron(parameter.numpy(), np.ones(self.block, np.int64))


@dataclass
class Case:
    sides: list
    operands: list
    transposed: list  # whether each operand is stored with its last two axes swapped
    is_dyadic: bool  # every scale is a power of two

    def tensors(self):
        pairs = zip(self.operands, self.transposed, strict=True)
        stored = [x.mT.flatten().view(x.mT.shape) if swapped else x for x, swapped in pairs]
        return stored + [x for side in self.sides for x in (side.scale, side.zero)]

    def _operands(self, stored):
        return [x.mT if swapped else x for x, swapped in zip(stored, self.transposed, strict=True)]

    def arguments(self, a, b, *parameters):
        arguments = []
        dtypes = (torch.float32, torch.float32, self.sides[2].dtype)
        for number, side in enumerate(self.sides):
            arguments += [*parameters[2 * number : 2 * number + 2], dtypes[number], *side.bounds]
        return [*self._operands([a, b]), *arguments]

    def as_one_operator(self, *tensors):
        return torch.ops.fused_quant.bmm(*self.arguments(*tensors))

    def as_three_operators(self, a, b, *parameters):
        def applied(operator, x, number):
            side, (scale, zero) = self.sides[number], parameters[2 * number : 2 * number + 2]
            return x if scale is None else operator(x, side.block, scale, zero, side.dtype)

        torchao = torch.ops.torchao
        a, b = (
            applied(torchao.dequantize_affine, x, n) for n, x in enumerate(self._operands([a, b]))
        )
        return applied(torchao.quantize_affine, a @ b, 2)

    @property
    def has_integer_sum(self):
        sides = zip(self.sides, (2, 1), strict=False)
        return all(s.dtype.itemsize == 1 and s.scale.shape[depth] == 1 for s, depth in sides)

    def extremes(self):
        """The least and the most that each result may be. Only fp32 roundings part them."""
        centered, scales = [], []
        for x, side in zip(self.operands, self.sides, strict=False):
            is_float = side.scale is None
            centered.append(x.numpy() if is_float else x.numpy() - side.spread(side.zero))
            scales.append(np.ones(side.shape) if is_float else side.spread(side.scale.double()))
        if self.has_integer_sum:
            exact = (centered[0] @ centered[1]) * scales[0][:, :, :1] * scales[1][:, :1, :]
            slack = 0 if self.is_dyadic else 3 * EPSILON * abs(exact)
            exact = exact.astype(np.float32).astype(np.float64) if self.is_dyadic else exact
        else:
            a, b = (x * scale for x, scale in zip(centered, scales, strict=True))
            exact, slack = a @ b, 8 * EPSILON * (abs(a) @ abs(b))
        out = self.sides[2]
        if out.scale is None:
            return exact - slack, exact + slack
        steps = (
            np.rint(x / out.spread(out.scale.double())) for x in (exact - slack, exact + slack)
        )
        return [np.clip(x + out.spread(out.zero), *out.bounds) for x in steps]

    def check(self, result):
        assert (result.dtype, result.shape) == (self.sides[2].dtype, self.sides[2].shape)
        least, most = self.extremes()
        values = result.double().numpy()
        assert ((least <= values) & (values <= most)).all(), self


def random_case(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    batch = chance.choice([1, 2, 3])
    rows = chance.choice([1, 2, 8, 9, 33, 70])
    depth = chance.choice([1, 2, 7, 16, 64, 197, 258, 600, 1030])
    columns = chance.choice([1, 4, 7, 33, 66])
    batches = chance.choice([(batch, batch), (batch, batch), (1, batch), (batch, 1)])
    is_dyadic = chance.random() < 0.6

    def side(shape, step):
        dtype = chance.choices([*STORAGE, torch.float32], weights=[6, 4, 1, 1, 1])[0]
        if dtype is torch.float32:
            return Side(shape)
        counts = [1, 1, 1]
        granularity = chance.choice(["tensor", "channel", "channel", "block"])
        if granularity == "channel":
            axis = chance.randrange(3)
            counts[axis] = shape[axis]
        if granularity == "block":
            counts = [chance.choice([n for n in range(1, 9) if size % n == 0]) for size in shape]
        exponents = torch.rand(counts) * 3 + np.log2(step) - 8 * dtype.itemsize + 8
        scale = 2 ** (exponents.round() if is_dyadic else exponents)
        return Side(shape, dtype, scale, codes(*counts, dtype=dtype).long())

    sides = [
        side((batches[0], rows, depth), 2**-8),
        side((batches[1], depth, columns), 2**-8),
        side((batch, rows, columns), depth / 128),
    ]
    operands = [
        torch.randn(s.shape) if s.scale is None else codes(*s.shape, dtype=s.dtype)
        for s in sides[:2]
    ]
    return Case(sides, operands, [chance.random() < 0.4 for _ in range(2)], is_dyadic)
