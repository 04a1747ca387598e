"""One dispatch, and the source of its kernel."""

import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar

from anodize.ir import index as ix
from anodize.ir.dtypes import DType
from anodize.ir.index import Index
from anodize.ir.values import Buffer, Origin, Region, Value
from anodize.kernels.target import Target
from anodize.kernels.tiling import Tiling
from anodize.schedule.decisions import Placement, Step

MAX_BUFFERS = 30  # of Metal's 31 slots, one holds the parameters

_INCLUDE = re.compile(r'^#include "(\w+\.metal)"\n', re.MULTILINE)
_COMMENT = re.compile(r" *//.*")


@dataclass(frozen=True)
class Planning:
    """What all the launches of one program share."""

    target: Target
    placement: Placement
    kept_apart: Container[Step] = ()  # steps that must read their weights as they are stored
    faults: list[str] = field(default_factory=list)  # what its kernels may report
    shared: dict[Hashable, Any] = field(default_factory=dict)  # what a launch left for later ones


@dataclass
class Binding:
    slot: int
    reads: bool = False
    writes: bool = False


@dataclass(frozen=True)
class KernelSource:
    """Iterating gives the parts in order, which a payload stores once each."""

    files: tuple[str, ...]  # of `metal/`; they use no macro of a launch
    operands: str  # the generated struct
    entry_point: str

    OWN_NAMES: ClassVar = ("Operands", "Template")  # what those two declare, beside the entry

    def __iter__(self) -> Iterator[str]:
        return iter((*self.files, self.operands, self.entry_point))


@dataclass(frozen=True)
class Replacement:
    """A kernel that runs instead of a launch's own, on the terms that the schema gives."""

    condition: Index
    msl_version: int
    entry: str
    source: KernelSource
    probe_entry: str
    probe_source: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    entry: str
    source: KernelSource
    macros: Mapping[str, Index]
    bindings: Mapping[Buffer, Binding]
    parameters: tuple[Index, ...]
    threadgroups: tuple[Index, Index, Index]
    threads: Index
    guard: Index
    label: str
    origins: tuple[Origin, ...]
    traffic: Index  # about how many bytes it moves
    tiling: Tiling | None = None
    extents: tuple[Index, ...] = ()  # that the tiles cover
    replacement: Replacement | None = None


class KernelBuilder:
    """Collects what generated code refers to, and wraps that code in an entry point.

    The code consists of methods of a struct `Operands`, whose fields are the bound buffers. A
    template is a struct of a `.metal` file, with a type `Shared` for its threadgroup memory and a
    function `run`.
    """

    def __init__(self, planning: Planning, headers: Sequence[str] = ()) -> None:
        self._headers = headers  # the files of `metal/` that a template's arguments come from
        self.target = planning.target
        self.placement = planning.placement
        self.methods: list[str] = []
        self._bindings: dict[Buffer, Binding] = {}
        self._parameters: dict[Index, int] = {}
        self._faults = planning.faults
        self._fault_flag = Buffer(Region.Fault, DType.uint32, 1)

    def pointer(self, buffer: Buffer, writes: bool = False) -> str:
        binding = self._bindings.setdefault(buffer, Binding(len(self._bindings)))
        binding.writes |= writes
        binding.reads |= not writes
        return f"buffer{binding.slot}"

    def parameter(self, index: Index) -> str:
        return f"parameters[{self._parameters.setdefault(index, len(self._parameters))}]"

    def fault(self, message: str) -> str:
        """A statement that fails the call. Only the message's number reaches the source."""
        if message not in self._faults:
            self._faults.append(message)
        code = self._faults.index(message) + 1
        return f"{self.pointer(self._fault_flag, writes=True)}[0] = {code}u;"

    def view(self, method: str, name: str, body: str) -> str:
        """Members that give other methods a struct of their own, over all that is bound so far."""
        fields = self._fields()
        declarations = "".join(f"  {field};\n" for field in fields)
        names = ", ".join(field.split()[-1] for field in fields)
        getter = f"INLINE {name} {method}() const thread {{ return {name}{{{names}}}; }}"
        return f"\n  struct {name} {{\n{declarations}{body}  }};\n\n  {getter}\n"

    def launch(
        self,
        family: str,
        template: str,
        *,
        macros: Mapping[str, Index],
        threadgroups: Sequence[Index],
        threads: Index,
        label: str,
        values: Iterable[Value],
        guard: Index = 1,
        touched: Callable[[Buffer, Binding], Index] = lambda buffer, _: buffer.count,
        tiling: Tiling | None = None,
        extents: tuple[Index, ...] = (),
    ) -> Launch:
        """Runs `template` of the file `metal/<family>.metal` on the generated methods.

        `touched` estimates how many of a buffer's elements it reads or writes.
        """
        across, down, deep = (*threadgroups, 1, 1)[:3]
        assert all(map(ix.on_host, (across, down, deep, threads, guard)))
        return Launch(
            f"anodize_{family}",
            self.source(family, template),
            macros,
            self._bindings,
            tuple(self._parameters),
            (across, down, deep),
            threads,
            guard,
            label,
            tuple(value.origin for value in values if value.origin),
            sum(touched(buffer, use) * buffer.dtype.size for buffer, use in self._bindings.items()),
            tiling,
            extents,
        )

    def source(self, family: str, template: str) -> KernelSource:
        names = (f"{family}.metal", *self._headers, "functions.metal")
        written = dict.fromkeys(text for name in names for text in library(name))
        entry_point = self._entry_point(f"anodize_{family}", template)
        return KernelSource(tuple(written), self._operands(), entry_point)

    def _fields(self) -> list[str]:
        fields = [
            f"device {'' if use.writes else 'const '}{buffer.dtype.msl}* buffer{use.slot}"
            for buffer, use in self._bindings.items()
        ]
        return [*fields, "constant int* parameters"] if self._parameters else fields

    def _operands(self) -> str:
        fields = "".join(f"  {field};\n" for field in self._fields())
        return f"\nstruct Operands {{\n{fields}{''.join(self.methods)}}};\n"

    def _entry_point(self, entry: str, template: str) -> str:
        fields = self._fields()
        arguments = "".join(f"    {f} [[buffer({slot})]],\n" for slot, f in enumerate(fields))
        names = ", ".join(field.split()[-1] for field in fields)
        return f"""
typedef {template} Template;

[[kernel]] void {entry}(
{arguments}    uint3 group [[threadgroup_position_in_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {{
  threadgroup Template::Shared shared;
  const Operands operands = {{{names}}};
  Template::run(operands, shared, int3(group), int(thread_index));
}}
"""


@cache
def library(name: str) -> tuple[str, ...]:
    """The text of a `.metal` file after those it includes, since a device has no files."""
    text = files("anodize").joinpath("metal", name).read_text()
    included = [part for header in _INCLUDE.findall(text) for part in library(header)]
    return tuple(dict.fromkeys([*included, _COMMENT.sub("", _INCLUDE.sub("", text))]))
