"""Lets kernels that differ only in some numbers be one, since each costs a compilation at load.

layer 11: v = sum * 0.03125f          both: v = sum * as_type<float>(parameters[1])
layer 28: v = sum * 0.0625f
"""

import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from anodize.kernels.launch import Launch

_LITERAL = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?(?:e[-+]\d+)?)f\b")
_MOST_DIFFERENCES = 8


def share_kernels(launches: Sequence[Launch]) -> list[Launch]:
    alike: dict[object, list[int]] = defaultdict(list)
    for position, launch in enumerate(launches):
        source = launch.source
        # Then the generated methods are all in one struct, which has the parameters.
        if launch.parameters and source.operands.count("struct ") == 1:
            code, _ = _split(source.operands)
            others = (source.files, source.entry_point, *launch.macros.items())
            alike[code, len(launch.parameters), others].append(position)
    result = list(launches)
    for positions in alike.values():
        numbers = {_split(launches[position].source.operands)[1] for position in positions}
        differing = [n for n, each in enumerate(zip(*numbers, strict=True)) if len(set(each)) > 1]
        if 0 < len(differing) <= _MOST_DIFFERENCES:
            for position in positions:
                result[position] = _with_parameters(launches[position], differing)
    return result


@lru_cache(maxsize=256)
def _split(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What lies between the literals, and the literals."""
    pieces = _LITERAL.split(text)
    return tuple(pieces[::2]), tuple(pieces[1::2])


def _with_parameters(launch: Launch, differing: Sequence[int]) -> Launch:
    code, numbers = _split(launch.source.operands)
    spelled = [f"{number}f" for number in numbers]
    for slot, n in enumerate(differing, len(launch.parameters)):
        spelled[n] = f"as_type<float>(parameters[{slot}])"
    text = "".join(a + b for a, b in zip(code, [*spelled, ""], strict=True))
    bits = (struct.unpack("<i", struct.pack("<f", float(numbers[n])))[0] for n in differing)
    other = launch.replacement
    return replace(
        launch,
        source=replace(launch.source, operands=text),
        parameters=(*launch.parameters, *bits),
        replacement=other and replace(other, source=replace(other.source, operands=text)),
    )
