"""What the scheduler returns. It changes nothing in the graph that it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from anodize.ir.attention import Attention
from anodize.ir.graph import SlowPath
from anodize.ir.templates import Matmul
from anodize.ir.values import Buffer, Source, Value
from anodize.schedule.attention_prologue import HeadLoop
from anodize.schedule.epilogue import Section
from anodize.schedule.first_row import FirstRow
from anodize.schedule.prologue import Normalization


@dataclass(frozen=True)
class Placement:
    """Where each value's elements come from."""

    inlined: frozenset[Value]  # the maps that their readers compute
    buffers: Mapping[Value, Buffer]  # of all other computed values

    def buffer(self, value: Value) -> Buffer:
        if value not in self.buffers and isinstance(value, Source):
            return value.buffer
        return self.buffers[value]


@dataclass(eq=False)
class Step:
    """Computes `values`: one template, or loops that do not depend on each other.

    A step with `hosts` is their prologue, or follows its host as a `FirstRow`. It runs only in a
    call that is too large for one of them to do that work itself.
    """

    values: list[Value]
    hosts: tuple["Step", ...] = ()

    @property
    def follows_host(self) -> bool:
        rows = (
            row for host in self.hosts if isinstance(host, MatmulStep) for row in host.first_rows
        )
        return any(row.loop in self.values for row in rows)


@dataclass(eq=False)
class MatmulStep(Step):
    """Matmuls with one left operand, and the loops that were fused around them."""

    sections: list[Section] = field(default_factory=list)
    normalization: Normalization | None = None
    first_rows: list[FirstRow] = field(default_factory=list)  # it runs them if it has one row

    @property
    def matmuls(self) -> list[Matmul]:
        return list(dict.fromkeys(m for section in self.sections for m in section.matmuls))

    @property
    def computed(self) -> list[Value]:
        """With the loops that it runs for one row."""
        return [*self.values, *(row.loop for row in self.first_rows)]

    @property
    def rearranges_weights(self) -> bool:
        return len(self.sections) > 1 or self.sections[0].reorders


@dataclass(eq=False)
class AttentionStep(Step):
    prologue: list[HeadLoop] = field(default_factory=list)

    @property
    def attention(self) -> Attention:
        assert isinstance(self.values[0], Attention)
        return self.values[0]


@dataclass(frozen=True)
class Refusal:
    """Why `value` was not fused by the rule named `fusion`."""

    fusion: str
    value: Value
    reason: str


@dataclass(frozen=True)
class Schedule:
    steps: list[Step]
    placement: Placement
    refusals: list[Refusal]
    slow: list[SlowPath]
