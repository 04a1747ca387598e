"""Every tuning number, by device. None of them affects what a kernel computes.

A program carries the choice as an expression, which the runtime resolves from the GPU's name.
Apple's row is reasoned from its published limits, and is the default.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from anodize.ir import index as ix
from anodize.ir.index import Index


@dataclass(frozen=True)
class Device:
    name: str  # part of the GPU's name
    busy_threads: int  # how many threads it takes to fill the GPU
    widest_team: int  # threads that may share a reduction; 1 where exchanging values is slow
    loop_threads: int
    few_rows: int  # up to this many rows, a matmul streams its weights instead of tiling
    matvec_threads: int
    matvec_columns: int  # for each team, when the matrix is large enough to fill the GPU
    matvec_rows: int  # for each team, when there is more than one
    matmul_tile: tuple[int, int]  # rows and columns of a threadgroup
    matmul_simd_groups: tuple[int, int]  # down and across that tile
    attention_threads: int
    attention_keys: int  # that a team has in flight
    keys_per_split: int  # a longer stretch of keys is shared among threadgroups


APPLE = Device(
    name="Apple",
    busy_threads=16384,
    widest_team=256,
    loop_threads=256,
    few_rows=8,
    matvec_threads=128,
    matvec_columns=4,
    matvec_rows=4,
    matmul_tile=(64, 64),
    matmul_simd_groups=(2, 2),
    attention_threads=256,
    attention_keys=2,
    keys_per_split=512,
)
NVIDIA = Device(
    name="NVIDIA",
    busy_threads=65536,
    widest_team=256,
    loop_threads=256,
    few_rows=8,
    matvec_threads=128,
    matvec_columns=4,
    matvec_rows=4,
    matmul_tile=(64, 64),
    matmul_simd_groups=(2, 2),
    attention_threads=256,
    attention_keys=4,
    keys_per_split=256,
)
CPU = Device(
    name="CPU",
    busy_threads=8,
    widest_team=1,
    loop_threads=256,
    few_rows=8,
    matvec_threads=4,
    matvec_columns=8,
    matvec_rows=4,
    matmul_tile=(64, 64),
    matmul_simd_groups=(1, 1),
    attention_threads=1,
    attention_keys=1,
    keys_per_split=1 << 20,
)


def per_device(choose: Callable[[Device], Index]) -> Index:
    choice = choose(APPLE)
    for device in (NVIDIA, CPU):
        is_present = ix.from_atom(ix.Fact("DeviceNamed", device.name, 0, 0, 1))
        choice = ix.select(is_present, choose(device), choice)
    return choice


def tile_per_device(choose: Callable[[Device], Mapping[str, int]]) -> dict[str, Index]:
    """A kernel's macros."""
    return {name: per_device(lambda d, n=name: choose(d)[n]) for name in choose(APPLE)}  # type: ignore[misc]


def power_of_two_below(number: int) -> int:
    """The largest that is at most `number`, and at least 1."""
    return 1 << (max(number, 1).bit_length() - 1)


def power_of_two_above(number: int) -> int:
    """The smallest that is at least `number`."""
    return 1 << (max(number, 1) - 1).bit_length()
