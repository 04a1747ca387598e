"""What a kernel's machine code takes of an M1's core: registers, room and cycles.

The costs are those of Philip Turner's metal-benchmarks, but for a load or a store, which is assumed
to take one cycle. There is no latency in them.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

REGISTER_BYTES = 208 << 10  # of a core
THREADGROUP_BYTES = 64 << 10
MOST_THREADS = 3072

PRODUCT_CYCLES = 17
_SHUFFLE_CYCLES = 2
_REDUCTION_CYCLES = 14.5
_WIDE_ADDITION_CYCLES = 4
# These take two issue slots, and hold a pipe of their own for longer. So does a conversion.
_COMPLEX = """shr shl asr bfeil bfi extr imul imadd imsub exp2 log2 floor ceil trunc rint roundeven
    ffs popcount bitrev intl""".split()  # noqa: SIM905
_PIPE_CYCLES = dict.fromkeys(_COMPLEX, 4) | {"rcp": 6, "rsqrt": 8, "srsqrt": 8}
_FREE = {"wait", "stop", "jmp_any", "jmp_none"}


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str

    @property
    def is_half_a_product(self) -> bool:
        return self.name == "ffma" and ".abs" in self.operands

    @property
    def pipe_cycles(self) -> int:
        return _PIPE_CYCLES.get(self.name, 4 if "_to_" in self.name else 0)

    @property
    def issue_cycles(self) -> float:
        if self.is_half_a_product:
            return PRODUCT_CYCLES / 2
        if self.pipe_cycles:
            return 2
        if "shuffle" in self.name:
            return _SHUFFLE_CYCLES
        if "reduce" in self.name or self.name.startswith("simd"):
            return _REDUCTION_CYCLES
        if self.name == "iadd" and self.operands.startswith("dr"):
            return _WIDE_ADDITION_CYCLES
        return 0 if self.name in _FREE or "barrier" in self.name else 1


class MainLoop(NamedTuple):
    """One trip of the loop that has the most arithmetic."""

    cycles: float
    enclosing_cycles: float  # of the rest of the loop round it, if there is one
    products: float  # of 8x8 matrices
    multiplications: int  # of numbers


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spills: int
    instructions: list[Instruction]

    @staticmethod
    def read(printed: str) -> "MachineCode":
        """Mesa prints kernels of its own first. Ours is followed only by its preamble."""
        statistics = re.findall(r"CS shader: (.*)", printed)[-1]
        halves = int(re.search(r"(\d+) gprs", statistics)[1])
        spills = int(re.search(r"(\d+):\d+ spills:fills", statistics)[1])
        # The statistics are not buffered as the code is, so they can land inside one of its lines.
        code = re.sub(r"CS shader: .*\n", "", printed)
        listings = re.split(r"(?m)^(?= +0: [0-9a-f]+ )", code)
        lines = re.findall(
            r"(?m)^ *([0-9a-f]+): [0-9a-f]+ +(\S+) *(.*)", max(listings[-2:], key=len)
        )
        instructions = [Instruction(int(at, 16), name, rest) for at, name, rest in lines]
        return MachineCode(-(-halves // 2), spills, instructions)

    def resident_threads(self, threads: int, threadgroup_bytes: int) -> int:
        """In whole threadgroups. Registers are given out by fours, to pairs of SIMD groups."""
        by_registers = REGISTER_BYTES // (4 * -(-self.registers // 4) * 4 * 64) * 64
        groups = min(by_registers, MOST_THREADS) // max(threads, 32)
        return min(groups, THREADGROUP_BYTES // max(threadgroup_bytes, 1)) * threads

    def main_loop(self) -> MainLoop:
        ends = {
            line.address + int(line.operands): line.address
            for line in self.instructions
            if line.name == "jmp_any" and int(line.operands) < 0
        }
        loops = [{x for x in self.instructions if a <= x.address <= b} for a, b in ends.items()]

        def arithmetic(loop: set[Instruction]) -> float:
            own = loop.difference(*(other for other in loops if other < loop))
            return sum(line.issue_cycles for line in own if line.name == "ffma")

        main = max(loops, key=arithmetic)
        enclosing = min((loop for loop in loops if loop > main), key=len, default=main)
        halves = sum(line.is_half_a_product for line in main)
        multiplications = sum(line.name in ("ffma", "fmul") for line in main) - halves
        return MainLoop(_cycles(main), _cycles(enclosing - main), halves / 2, multiplications)


def _cycles(lines: set[Instruction]) -> float:
    return max(sum(x.issue_cycles for x in lines), sum(x.pipe_cycles for x in lines))
