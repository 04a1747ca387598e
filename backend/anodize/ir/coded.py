"""Low-bit codes whose levels are uneven, or whose scales are themselves quantized.

These are the forms of the default export, of GGUF's K and IQ4 types, of MXFP4, NVFP4 and MXFP8, and
of GPTQ. A weight is `S * level(q) + Z`. `Levels` says what a code q stands for, and `Scales` how S
and Z are stored.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from enum import StrEnum

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.formats import Field, LowBit
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar
from anodize.ir.values import Value


class Levels(StrEnum):
    EVEN = "even"  # as in `LowBit`
    SIGNS = "signs"  # -1 and 1
    IQ4 = "iq4"  # `IQ4_TABLE`
    FP4 = "fp4"
    E4M3 = "e4m3"
    E5M2 = "e5m2"


class Scales(StrEnum):
    FLOAT = "float"  # S
    ZERO_POINTS = "zero points"  # S, and in the third part a uint8 z, for Z = -S*z
    BYTES = "bytes"  # an int8 for S, and unless the codes are symmetric another for Z
    NIBBLES = "nibbles"  # a uint8, whose low half is for S and whose high half is for Z
    E1M2 = "e1m2"  # a nibble, the low one first: a sign bit above an index into `E1M2_SIZES`
    E8M0 = "e8m0"  # a uint8 e, for S = 2**(e - 127)
    E4M3 = "e4m3"  # a uint8, which is S as a positive 8-bit float


IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E1M2_SIZES = (2, 2.5, 3, 3.5, 4, 5, 6, 7)
# The bits of the exponent and of the mantissa, which lie below a sign bit.
SMALL_FLOATS = {Levels.FP4: (2, 1), Levels.E4M3: (4, 3), Levels.E5M2: (5, 2)}
_WIDTHS = {Levels.SIGNS: 1, Levels.IQ4: 4, Levels.FP4: 4, Levels.E4M3: 8, Levels.E5M2: 8}


@dataclass(frozen=True)
class Coded(LowBit):
    """The parts are the codes as in `LowBit`, the scales, and for some a third.

    With a `block`, the third part has float factors for each `block` weights of a row: one that
    multiplies S and, unless the codes are symmetric, one that multiplies Z.
    """

    scales: Scales = Scales.FLOAT
    block: int = 0
    levels: Levels = Levels.EVEN

    part_names = ("codes", "scales", "factors")

    def __post_init__(self) -> None:
        has_offsets = self.scales in (Scales.ZERO_POINTS, Scales.NIBBLES)
        is_valid = (
            1 <= self.bits <= 8
            and self.group >= 1
            and self.block >= 0
            and self.block % self.group == 0
            and (self.scales is Scales.BYTES or self.is_symmetric != has_offsets)
            and not (self.scales is Scales.ZERO_POINTS and self.block)
            and (self.levels is Levels.EVEN or self.is_symmetric)
            and _WIDTHS.get(self.levels, self.bits) == self.bits
        )
        if not is_valid:
            raise ValueError(f"there is no format {self.text}")

    @property
    def text(self) -> str:
        """The format as an operator's argument."""
        return json.dumps(astuple(self))

    @staticmethod
    def parse(text: str) -> Coded:
        bits, group, is_symmetric, scales, block, levels = json.loads(text)
        return Coded(bits, group, is_symmetric, Scales(scales), block, Levels(levels))

    @property
    def is_table(self) -> bool:
        return self.levels not in (Levels.EVEN, Levels.SIGNS)

    @property
    def source(self) -> str:  # type: ignore[override]
        return "table_chunk.metal" if self.is_table else LowBit.source

    def parameter_parts(self, columns: int) -> list[tuple[int, DType | None]]:
        sides, groups = 1 if self.is_symmetric else 2, self.groups(columns)
        parts: list[tuple[int, DType | None]]
        match self.scales:
            case Scales.FLOAT:
                parts = [(groups, None)]
            case Scales.ZERO_POINTS:
                parts = [(groups, None), (groups, DType.uint8)]
            case Scales.BYTES:
                parts = [(sides * groups, DType.int8)]
            case Scales.E1M2:
                parts = [(-(-groups // 2), DType.uint8)]
            case _:
                parts = [(groups, DType.uint8)]
        return [*parts, (sides * -(-columns // self.block), None)] if self.block else parts

    def label(self, dtype: DType) -> str:
        return self.levels.value if self.is_table else super().label(dtype)

    def element(self, parts: Sequence[Value], line: Indices, column: Index) -> Scalar:
        if not self.is_table:
            return super().element(parts, line, column)
        code = self._code(parts, line, column)
        level = _iq4(code) if self.levels is Levels.IQ4 else _small_float(code, self.levels)
        return self._parameters(parts, line, column)[0] * level

    def chunk_type(self, staged: DType) -> str:
        if not self.is_table:
            return super().chunk_type(staged)
        sizes = SMALL_FLOATS.get(self.levels)
        iq4 = f"Iq4Levels<{str(staged is DType.float32).lower()}>"
        table = "SmallFloats<{}, {}>".format(*sizes) if sizes else iq4
        return f"TableChunk<{table}, {self.run}>"

    def chunk(self, parts: Sequence[Value], line: Indices, chunk: Index) -> list[Field]:
        words, scales, offsets = super().chunk(parts, line, chunk)
        return [words, scales] if self.is_table else [words, scales, offsets]

    def _parameters(
        self, parts: Sequence[Value], line: Indices, column: Index
    ) -> tuple[Scalar, Scalar]:
        sides = 1 if self.is_symmetric else 2

        def read(part: int, span: int, count: int = 1) -> list[Scalar]:
            """The `count` numbers that a part has for each `span` weights."""
            first = count * ix.minimum(column // span, parts[part].shape[-1] // count - 1)
            return [parts[part].at((*line, first + side)) for side in range(count)]

        span = 2 * self.group if self.scales is Scales.E1M2 else self.group
        stored = read(1, span, sides if self.scales is Scales.BYTES else 1)
        match self.scales:
            case Scales.ZERO_POINTS:
                stored.append(-stored[0] * read(2, self.group)[0])
            case Scales.NIBBLES:
                stored = [sc.apply("&", stored[0], 15), sc.apply(">>", stored[0], 4)]
            case Scales.E1M2:
                stored = [_e1m2(stored[0], column // self.group % 2)]
            case Scales.E8M0:
                stored = [_as_float(sc.apply("<<", sc.convert(stored[0], DType.int32), 23))]
            case Scales.E4M3:
                stored = [_unsigned_float(stored[0], Levels.E4M3)]
        numbers = [sc.convert(number, DType.float32) for number in stored]
        if self.block:
            numbers = [a * b for a, b in zip(numbers, read(2, self.block, sides), strict=True)]
        scale = numbers[0]
        if self.levels is Levels.SIGNS:
            return scale * 2, -scale
        return scale, scale * -(2 ** (self.bits - 1)) if self.is_symmetric else numbers[1]


def _as_float(bits: Scalar) -> Scalar:
    return sc.Apply("as_type<float>", (bits,), DType.float32)


def _e1m2(byte: Scalar, nibble: Index) -> Scalar:
    """Its bits become a float's sign, the last of its exponent and the first of its mantissa."""
    placed = sc.apply("<<", sc.convert(byte, DType.uint32), sc.position(21 - 4 * nibble))
    sign = sc.apply("&", sc.apply("<<", placed, 7), 0x80000000)
    size = sc.apply("|", sc.apply("&", placed, 0x00E00000), 0x40000000)
    return _as_float(sc.apply("|", sign, size))


def _small_float(code: Scalar, kind: Levels) -> Scalar:
    sign = 2 ** sum(SMALL_FLOATS[kind])
    size = _unsigned_float(sc.apply("&", code, sign - 1), kind)
    return sc.where(sc.apply("<", code, sign), size, -size)


def _unsigned_float(code: Scalar, kind: Levels) -> Scalar:
    exponent_bits, mantissa_bits = SMALL_FLOATS[kind]
    bias = 2 ** (exponent_bits - 1) - 1
    normal = _as_float(sc.apply("<<", code, 23 - mantissa_bits) + ((127 - bias) << 23))
    # This takes away the implicit one. It is the smaller just where the number is subnormal.
    return sc.apply("fmin", normal, sc.apply("fma", normal, 2, -(2.0 ** (1 - bias))))


def _iq4(code: Scalar) -> Scalar:
    """The table is four words of four bytes."""
    table = bytes(level + 128 for level in IQ4_TABLE)
    words = [int.from_bytes(table[at : at + 4], "little") for at in range(0, 16, 4)]
    word = sc.literal(words[0], DType.uint32)
    for number in range(1, 4):
        word = sc.where(sc.apply("<", code, 4 * number), word, words[number])
    byte = sc.apply("&", sc.apply(">>", word, sc.apply("&", code, 3) * 8), 255)
    return sc.convert(byte, DType.float32) - 128
