"""One row times each weight format, beside plain 4-bit weights. The figure is the rate of bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks import noise
from benchmarks.cases import KERNEL_TOLERANCE, Call, Exported
from benchmarks.noise import Stretch, Weights
from benchmarks.references import DEVICE

_IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_E1M2 = [sign * size for sign in (1, -1) for size in (2, 2.5, 3, 3.5, 4, 5, 6, 7)]
_WHOLE_ROW = -1
# The fields of `anodize.ir.coded.Coded`.
FORMATS = {
    "plain": (4, 64, False, "float", 0, "even"),
    "nibbles-16": (4, 16, True, "e1m2", _WHOLE_ROW, "even"),
    "nibbles-32": (4, 32, True, "e1m2", _WHOLE_ROW, "even"),
    "bytes": (4, 32, True, "bytes", _WHOLE_ROW, "even"),
    "zero-points": (4, 128, False, "zero points", 0, "even"),
    "q2_k": (2, 16, False, "nibbles", 256, "even"),
    "q4_k": (4, 32, False, "bytes", 256, "even"),
    "q6_k": (6, 16, True, "bytes", 256, "even"),
    "iq4_nl": (4, 32, True, "float", 0, "iq4"),
    "iq4_xs": (4, 32, True, "bytes", 256, "iq4"),
    "mxfp4": (4, 32, True, "e8m0", 0, "fp4"),
    "nvfp4": (4, 16, True, "e4m3", 0, "fp4"),
    "mxfp8": (8, 32, True, "e8m0", 0, "e4m3"),
}
SHAPES = [(1024, 3072), (4096, 14336)]
_NOISE = {
    "bytes": "signed bytes",
    "nibbles": "codes",
    "e1m2": "codes",
    "e8m0": "exponents",
    "e4m3": "small floats",
}


@dataclass(frozen=True)
class FormatCase:
    format: str
    depth: int
    columns: int
    cold_bytes: int
    tolerance = KERNEL_TOLERANCE
    job = "formats"

    @property
    def name(self) -> str:
        return f"format/{self.format}/{self.depth}x{self.columns}"

    @property
    def fields(self) -> tuple[int, int, bool, str, int, str]:
        *first, block, levels = FORMATS[self.format]
        return *first, self.depth if block == _WHOLE_ROW else block, levels

    @property
    def weight_bytes(self) -> int:
        return sum(window.length for window in self.weights().values())

    @property
    def copies(self) -> int:
        return -(-self.cold_bytes // self.weight_bytes)

    def weights(self) -> dict[str, Stretch]:
        bits, group, is_symmetric, scales, block, levels = self.fields
        sides, groups = 1 if is_symmetric else 2, self.depth // group
        stored = {"bytes": groups * sides, "e1m2": groups // 2}.get(scales, groups)
        parts = {
            "codes": ("small floats" if levels == "e4m3" else "codes", self.depth * bits // 8),
            "scales": (_NOISE.get(scales, "scales"), stored),
        }
        if self.format == "plain":
            parts["offsets"] = ("scales", groups)
        elif block or scales == "zero points":
            parts["factors"] = (
                ("scales", sides * self.depth // block) if block else ("codes", groups)
            )
        return {name: Stretch(kind, (self.columns, size)) for name, (kind, size) in parts.items()}

    def export(self) -> Exported:
        program = torch.export.export(Product(self), tuple(self.calls()[0].inputs))
        return Exported(program, {f"weight.{name}": x for name, x in self.weights().items()})

    def calls(self) -> list[Call]:
        # Random bytes as scales give far larger weights than a model's.
        return [Call(self.name, [noise.values(1, self.depth) / 16])]

    def answers(self, weights: Weights) -> list[Tensor]:
        parts = [weights[f"weight.{name}"].tensor(DEVICE) for name in self.weights()]
        return [self.calls()[0].inputs[0].to(DEVICE).float() @ self.matrix(*parts).T]

    def matrix(self, codes: Tensor, stored: Tensor, third: Tensor | None = None) -> Tensor:
        """In plain PyTorch, which shares nothing with Anodize."""
        bits, _, is_symmetric, scales, block, levels = self.fields

        def spread(part: Tensor) -> Tensor:
            return part.float().repeat_interleave(self.depth // part.shape[1], 1)

        places = torch.arange(8, dtype=torch.uint8, device=codes.device)
        digits = (codes[..., None] >> places & 1).view(self.columns, self.depth, bits)
        numbers = sum(digits[..., place] << place for place in range(bits))
        if levels == "e4m3":
            values = numbers.view(torch.float8_e4m3fn).float()
        elif levels == "even":
            values = numbers.float() - is_symmetric * 2 ** (bits - 1)
        else:
            values = torch.tensor(_IQ4 if levels == "iq4" else _FP4).to(DEVICE)[numbers.int()]

        if scales == "zero points":
            return spread(stored) * (values - spread(third))
        if self.format == "plain":
            return spread(stored) * values + spread(third)
        if scales == "e1m2":
            nibbles = torch.stack([stored & 15, stored >> 4], dim=2).flatten(1)
            stored = torch.tensor(_E1M2).to(DEVICE)[nibbles.int()]
        if scales in ("e8m0", "e4m3"):
            is_power = scales == "e8m0"
            stored = 2 ** (stored.float() - 127) if is_power else stored.view(torch.float8_e4m3fn)
        if is_symmetric:
            return values * spread(stored) * (spread(third) if block else 1)
        pairs = (
            (stored & 15, stored >> 4) if scales == "nibbles" else (stored[:, ::2], stored[:, 1::2])
        )
        scale, offset = (spread(x) * spread(third[:, side::2]) for side, x in enumerate(pairs))
        return scale * values + offset


class Product(nn.Module):
    def __init__(self, case: FormatCase) -> None:
        from anodize.ir.coded import Coded, Levels, Scales
        from anodize.ir.formats import LowBit
        from anodize.llm.weights import PackedWeight

        super().__init__()
        *plain, scales, block, levels = case.fields
        is_plain = case.format == "plain"
        format = (
            LowBit(*plain) if is_plain else Coded(*plain, Scales(scales), block, Levels(levels))
        )
        parts = (window.hollow() for window in case.weights().values())
        self.weight = PackedWeight(format, *parts, columns=case.depth, dtype=torch.float16)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight())


def cases(cold_bytes: int) -> list[FormatCase]:
    return [FormatCase(format, *shape, cold_bytes) for format in FORMATS for shape in SHAPES]
